description: ESPReader on CMRC dev
extends: ../common/esp_paper.yaml
settings: {model_name_or_path: hfl/chinese-roberta-wwm-ext-large, head: esp, batch_size: 64, per_device_train_batch_size: 16}
stages: [{name: cmrc}]
published: {linear: [72.3, 89.4]}
