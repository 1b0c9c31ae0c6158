description: ESPReader on Japanese SQuAD, zero-shot from CMRC
extends: ../common/esp_paper.yaml
settings: {model_name_or_path: hfl/chinese-macbert-base, head: esp}
stages: [{name: japanese}]
published: {linear: [19.6, 36.2]}
