description: The baseline on SQuAD 2.0 dev
extends: ../common/esp_paper.yaml
settings: {model_name_or_path: google-bert/bert-base-uncased, head: span}
stages: [{name: squad2}]
published: {raw: [72.6, 74.6]}
