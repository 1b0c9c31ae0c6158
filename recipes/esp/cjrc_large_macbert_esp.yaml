description: ESPReader on CJRC test
extends: ../common/esp_paper.yaml
settings: {model_name_or_path: hfl/chinese-macbert-large, head: esp, batch_size: 64, per_device_train_batch_size: 16}
stages: [{name: cjrc}]
published: {linear: [71.1, 80.1]}
