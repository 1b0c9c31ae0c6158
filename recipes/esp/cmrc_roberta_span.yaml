description: The baseline on CMRC dev
extends: ../common/esp_paper.yaml
settings: {model_name_or_path: hfl/chinese-roberta-wwm-ext, head: span}
stages: [{name: cmrc}]
published: {raw: [67.4, 87.2]}
