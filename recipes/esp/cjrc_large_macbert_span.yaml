description: The baseline on CJRC test
extends: ../common/esp_paper.yaml
settings: {model_name_or_path: hfl/chinese-macbert-large, head: span, batch_size: 64, per_device_train_batch_size: 16}
stages: [{name: cjrc}]
published: {raw: [70.2, 79.4]}
