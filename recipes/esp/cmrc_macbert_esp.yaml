description: ESPReader on CMRC dev
extends: ../common/esp_paper.yaml
settings: {model_name_or_path: hfl/chinese-macbert-base, head: esp}
stages: [{name: cmrc}]
published: {raw: [68.7, 88.1], linear: [71.8, 88.7]}
