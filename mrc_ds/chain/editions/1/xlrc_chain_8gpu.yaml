description: "The three XLRC stages with batches for eight GPUs, in the stable form. Not the paper's settings, and not tuned"
extends: common/xlrc_stages.yaml

settings: {learning_rate: 5.0e-5, doc_stride: 128, max_answer_length: 64, source_dropout: 0.1}

stages:
  - {name: squad, batch_size: 96, max_seq_length: 384}
  - {name: drcd, batch_size: 64, max_seq_length: 512}
  - {name: cmrc, batch_size: 64, max_seq_length: 512}
