description: The baseline on CMRC dev
extends: ../common/esp_paper.yaml
settings: {model_name_or_path: hfl/chinese-macbert-large, head: span, batch_size: 64, per_device_train_batch_size: 16}
stages: [{name: cmrc}]
published: {raw: [70.7, 88.9]}
