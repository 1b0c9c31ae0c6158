description: ESPReader on French SQuAD, zero-shot from SQuAD 1.1
extends: ../common/esp_paper.yaml
settings: {model_name_or_path: google/electra-base-discriminator, head: esp}
stages: [{name: french}]
published: {linear: [29.7, 45.2]}
