# wandb sweep sweeps/esp.yaml, then the `wandb agent` command that it prints, in the folder that holds data/.
# `mrc-ds download cmrc2018` fetches the data. Each trial writes to runs/sweep/ITS_RUN_ID.
program: mrc_ds.train
project: mrc-ds
method: bayes
run_cap: 20
metric: {name: eval/f1, goal: maximize}
command: ["${env}", "${interpreter}", -m, "${program}", "${args}"]
parameters:
  model_name_or_path: {value: google-bert/bert-base-chinese}
  train_file: {value: data/cmrc2018/cmrc2018_train.json}
  validation_file: {value: data/cmrc2018/cmrc2018_trial.json}  # so that dev stays untouched for reporting
  output_dir: {value: "runs/sweep/${WANDB_RUN_ID}"}
  learning_rate: {distribution: log_uniform_values, min: 1.0e-5, max: 8.0e-5}
  batch_size: {values: [16, 24, 32]}
  esp_alpha: {min: 0.3, max: 0.7}
  esp_beta: {min: 0.6, max: 0.95}
