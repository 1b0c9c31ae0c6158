description: "ESP on ERNIE 3.0 XBase, the best published encoder on CMRC dev: CJRC → DRCD → CMRC 2018. It is not tuned"
needs_gpu: true

settings:
  model_name_or_path: nghuyong/ernie-3.0-xbase-zh
  head: esp
  learning_rate: 2.0e-5
  weight_decay: 0.01
  batch_size: 32
  per_device_train_batch_size: 16

# From the set that is least like CMRC, court judgments, to Wikipedia in traditional and then in simplified characters.
stages:
  - name: cjrc
    train_file: ${MRC_DATA}/cjrc/big_train_data.json
    validation_file: ${MRC_DATA}/cjrc/dev_ground_truth.json
    num_train_epochs: 1
  - name: drcd
    can_abstain: false  # from here on, every answer is a span
    can_say_yes_or_no: false
    train_file: ${MRC_DATA}/drcd/DRCD_training.json
    validation_file: ${MRC_DATA}/drcd/DRCD_dev.json
  - name: cmrc
    train_file: ${MRC_DATA}/cmrc2018/cmrc2018_train.json
    validation_file: ${MRC_DATA}/cmrc2018/cmrc2018_dev.json

prepare:
  - download: [cjrc, drcd, cmrc2018]
