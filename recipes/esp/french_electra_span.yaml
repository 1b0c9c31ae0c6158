description: The baseline on French SQuAD, zero-shot from SQuAD 1.1
extends: ../common/esp_paper.yaml
settings: {model_name_or_path: google/electra-base-discriminator, head: span}
stages: [{name: french}]
published: {raw: [25.9, 45.5]}
