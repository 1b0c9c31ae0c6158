description: ESPReader on DRCD test
extends: ../common/esp_paper.yaml
settings: {model_name_or_path: hfl/chinese-macbert-large, head: esp, batch_size: 64, per_device_train_batch_size: 16}
stages: [{name: drcd}]
published: {linear: [90.3, 95.1]}
