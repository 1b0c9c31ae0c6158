description: "XLRC in three stages: SQuAD 1.1 → DRCD → CMRC 2018"
extends: common/xlrc_sets.yaml

settings:
  xlrc_form: stable
  learning_rate: 2.0e-5
  weight_decay: 0.01
  num_train_epochs: 2
  max_seq_length: 512
  doc_stride: 128
  max_answer_length: 64
  source_dropout: 0.1
  scoring: linear
  per_device_train_batch_size: 6

stages:
  - {name: squad, batch_size: 12, max_seq_length: 384, per_device_train_batch_size: 12}
  - {name: drcd, batch_size: 6}
  - {name: cmrc, batch_size: 12}
