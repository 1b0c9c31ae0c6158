description: "The settings of the XLRC paper's three stages, for the recipes in xlrc/"
extends: xlrc_sets.yaml

settings:
  learning_rate: 2.0e-5
  num_train_epochs: 2
  source_dropout: 0
  # The paper gives no more. These are the defaults of BERT's run_squad.py, which its authors modified.
  doc_step: 128
  warmup_ratio: 0.1
  weight_decay: 0.01
  max_answer_length: 30

stages:
  - {name: squad, batch_size: 12, max_seq_length: 300}
  - {name: drcd, batch_size: 6, max_seq_length: 256}
  - {name: cmrc, batch_size: 12, max_seq_length: 160}
