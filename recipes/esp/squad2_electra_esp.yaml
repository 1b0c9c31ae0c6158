description: ESPReader on SQuAD 2.0 dev
extends: ../common/esp_paper.yaml
settings: {model_name_or_path: google/electra-base-discriminator, head: esp}
stages: [{name: squad2}]
published: {linear: [82.5, 85.4]}
