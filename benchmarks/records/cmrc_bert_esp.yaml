description: "ESP on CMRC 2018 in two hours of a CPU: twice through the questions in short excerpts, and then some in long ones"

settings:
  model_name_or_path: google-bert/bert-base-chinese
  head: esp
  esp_spe: false  # it lies below the frozen layers
  train_file: "${MRC_DATA}/cmrc2018/cmrc2018_train.json"
  techniques: benchmarks.records.excerpts:Excerpts,benchmarks.records.lower_layers:FrozenLowerLayers
  frozen_layers: 4
  dropout: 0.0  # each pass sees other excerpts, and two passes leave little to overfit
  batch_size: 16
  per_device_eval_batch_size: 8
  logging_steps: 1
  save_minutes: 20

stages:
  - name: first
    answer_windows_only: true
    excerpt_tokens: 56
    num_train_epochs: 1
    learning_rate: 6.0e-5
    head_learning_rate: 2.0e-4
    lr_scheduler_type: constant_with_warmup
    warmup_steps: 40
    seed: 1
  - name: second
    answer_windows_only: true
    excerpt_tokens: 80
    max_steps: 560
    learning_rate: 5.0e-5
    warmup_steps: 20
    seed: 2
  - name: long  # with the windows that lack their answer, so that those of one passage can be compared
    excerpt_tokens: 224
    max_steps: 180
    learning_rate: 2.5e-5
    warmup_steps: 15
    seed: 3
