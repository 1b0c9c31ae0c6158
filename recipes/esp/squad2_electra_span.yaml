description: The baseline on SQuAD 2.0 dev
extends: ../common/esp_paper.yaml
settings: {model_name_or_path: google/electra-base-discriminator, head: span}
stages: [{name: squad2}]
published: {raw: [80.9, 83.8]}
