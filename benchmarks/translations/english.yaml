description: "The span head on English SQuAD alone"

settings:
  model_name_or_path: google-bert/bert-base-multilingual-cased
  head: span
  learning_rate: 7.0e-5
  batch_size: 8
  max_steps: 200
  max_seq_length: 128
  doc_stride: 32
  answer_windows_only: true
  max_answer_length: 30
  save_minutes: 10

stages:
  - {name: english, train_file: "${MRC_DATA}/squad.jsonl"}
