description: The baseline on Japanese SQuAD, zero-shot from CMRC
extends: ../common/esp_paper.yaml
settings: {model_name_or_path: hfl/chinese-macbert-base, head: span}
stages: [{name: japanese}]
published: {raw: [9.9, 29.8]}
