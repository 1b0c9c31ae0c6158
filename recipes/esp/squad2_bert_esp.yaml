description: ESPReader on SQuAD 2.0 dev
extends: ../common/esp_paper.yaml
settings: {model_name_or_path: google-bert/bert-base-uncased, head: esp}
stages: [{name: squad2}]
published: {linear: [74.6, 76.2]}
