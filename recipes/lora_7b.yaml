description: "ESP on Qwen2.5-7B, read in both directions and trained with LoRA on CMRC 2018. It is not tuned"
needs_gpu: true

settings:
  model_name_or_path: Qwen/Qwen2.5-7B
  head: esp
  lora_rank: 16
  # The wider a model is, the lower the rate that it bears. The head trains in full, so it gets a lower one still.
  learning_rate: 2.0e-4
  head_learning_rate: 5.0e-5
  batch_size: 32
  # These three are sized for one card of 24 GB, which `mrc-ds prove` checks. They do not change the training.
  gradient_checkpointing: true
  per_device_train_batch_size: 4
  per_device_eval_batch_size: 16

stages:
  - name: cmrc
    train_file: ${MRC_DATA}/cmrc2018/cmrc2018_train.json
    validation_file: ${MRC_DATA}/cmrc2018/cmrc2018_dev.json

prepare:
  - download: cmrc2018
