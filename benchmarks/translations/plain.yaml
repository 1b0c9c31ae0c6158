description: "The span head with no translations. XQuAD stands in for more of SQuAD, and DRCD's dev set for its training set"

settings:
  model_name_or_path: google-bert/bert-base-multilingual-cased
  head: span
  learning_rate: 4.0e-5
  batch_size: 8
  max_seq_length: 128
  doc_stride: 32
  answer_windows_only: true
  max_answer_length: 30

stages:
  - {name: squad, train_file: "${MRC_DATA}/squad.jsonl", max_steps: 200, learning_rate: 7.0e-5}
  - {name: xquad, train_file: "${MRC_DATA}/train.en.jsonl", max_steps: 50}
  - {name: drcd, train_file: "${MRC_DATA}/drcd.jsonl", max_steps: 20}
  - {name: cmrc, train_file: "${MRC_DATA}/cmrc.jsonl", max_steps: 20}
