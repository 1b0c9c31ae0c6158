description: ESPReader on CMRC dev
extends: ../common/esp_paper.yaml
settings: {model_name_or_path: hfl/chinese-roberta-wwm-ext, head: esp}
stages: [{name: cmrc}]
published: {linear: [70.7, 88.3]}
