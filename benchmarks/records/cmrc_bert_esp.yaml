description: "ESP on CMRC 2018 in three hours of a CPU: once through the questions in short windows, and once in windows of 512"

settings:
  model_name_or_path: google-bert/bert-base-chinese
  head: esp
  train_file: "${MRC_DATA}/cmrc2018/cmrc2018_train.json"
  dropout: 0.0  # a CPU's fused attention has none, and two passes leave little to overfit
  per_device_eval_batch_size: 8
  logging_steps: 1
  save_minutes: 20

stages:
  - name: short
    answer_windows_only: true
    max_seq_length: 128
    doc_stride: 32
    batch_size: 24
    num_train_epochs: 1
    learning_rate: 6.0e-5
    lr_scheduler_type: constant_with_warmup
    warmup_steps: 40
    seed: 1
  - name: long  # with the windows that lack their answer, so that those of one passage can be compared
    validation_file: "${MRC_DATA}/cmrc2018/cmrc2018_dev.json"
    batch_size: 16
    per_device_train_batch_size: 8
    num_train_epochs: 1
    learning_rate: 4.0e-5
    warmup_steps: 30
    seed: 2
