description: "ESP on CMRC 2018 in two hours of a CPU: many questions in short windows, and then fewer in windows of 512"

settings:
  model_name_or_path: google-bert/bert-base-chinese
  head: esp
  train_file: "${MRC_DATA}/cmrc2018/cmrc2018_train.json"
  answer_windows_only: true
  dropout: 0.0  # less than one epoch leaves nothing to overfit
  per_device_eval_batch_size: 8
  logging_steps: 1
  save_minutes: 15

stages:
  - name: short
    max_seq_length: 128
    doc_stride: 32
    batch_size: 16
    max_steps: 400
    learning_rate: 7.0e-5
    lr_scheduler_type: constant_with_warmup
    seed: 1
  - name: long
    validation_file: "${MRC_DATA}/cmrc2018/cmrc2018_dev.json"
    batch_size: 8
    max_steps: 130
    learning_rate: 4.0e-5
    seed: 2
