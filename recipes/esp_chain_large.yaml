description: "ESP on XLM-R large: SQuAD 1.1 → DRCD → CMRC 2018. Neither paper ran this, and it is not tuned"
needs_gpu: true

settings:
  model_name_or_path: FacebookAI/xlm-roberta-large
  head: esp
  learning_rate: 2.0e-5
  batch_size: 64
  per_device_train_batch_size: 16

stages:
  - name: squad
    train_file: ${MRC_DATA}/squad/train-v1.1.json
    validation_file: ${MRC_DATA}/squad/dev-v1.1.json
  - name: drcd
    train_file: ${MRC_DATA}/drcd/DRCD_training.json
    validation_file: ${MRC_DATA}/drcd/DRCD_dev.json
  - name: cmrc
    train_file: ${MRC_DATA}/cmrc2018/cmrc2018_train.json
    validation_file: ${MRC_DATA}/cmrc2018/cmrc2018_dev.json

prepare:
  - download: [squad, drcd, cmrc2018]
