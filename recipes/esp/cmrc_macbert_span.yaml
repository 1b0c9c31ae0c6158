description: The baseline on CMRC dev
extends: ../common/esp_paper.yaml
settings: {model_name_or_path: hfl/chinese-macbert-base, head: span}
stages: [{name: cmrc}]
published: {raw: [68.5, 87.9]}
