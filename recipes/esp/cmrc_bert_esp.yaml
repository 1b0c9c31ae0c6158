description: ESPReader on CMRC dev
extends: ../common/esp_paper.yaml
settings: {model_name_or_path: google-bert/bert-base-chinese, head: esp}
stages: [{name: cmrc}]
published: {raw: [65.8, 85.6], linear: [68.7, 86.3]}
