description: The baseline on DRCD test
extends: ../common/esp_paper.yaml
settings: {model_name_or_path: hfl/chinese-macbert-large, head: span, batch_size: 64, per_device_train_batch_size: 16}
stages: [{name: drcd}]
published: {raw: [89.8, 94.9]}
