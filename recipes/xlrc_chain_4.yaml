description: "XLRC in four stages, the order that did best in the paper: SQuAD 1.1 → SQuAD 2.0 → DRCD → CMRC 2018"
extends: xlrc_chain.yaml
paper: xlrc/8_four_stages

stages:
  - name: squad
  - name: squad2
    train_file: ${MRC_DATA}/squad/train-v2.0.json
    validation_file: ${MRC_DATA}/squad/dev-v2.0.json
    batch_size: 12
    max_seq_length: 384
    per_device_train_batch_size: 12
  - name: drcd
  - name: cmrc
