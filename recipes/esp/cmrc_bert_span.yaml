description: The baseline on CMRC dev
extends: ../common/esp_paper.yaml
settings: {model_name_or_path: google-bert/bert-base-chinese, head: span}
stages: [{name: cmrc}]
published: {raw: [65.5, 84.5]}
