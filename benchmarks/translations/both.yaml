description: "XLRC on SQuAD's machine translation into Chinese, beside the English original"

settings:
  model_name_or_path: google-bert/bert-base-multilingual-cased
  head: xlrc
  xlrc_carry: true
  learning_rate: 7.0e-5
  batch_size: 8
  per_device_train_batch_size: 4
  max_steps: 180
  max_seq_length: 192
  doc_stride: 48
  answer_windows_only: true
  max_answer_length: 30
  save_minutes: 10

stages:
  - {name: both, train_file: "${MRC_DATA}/train.zh.jsonl", train_translations: {en: "${MRC_DATA}/train.en.jsonl"}}
