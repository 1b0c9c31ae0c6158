description: "XLRC in four stages, the paper's best: SQuAD 1.1 → SQuAD 2.0 → DRCD → CMRC 2018"
extends: xlrc_chain.yaml
published: {raw: [67.82, 86.71]}

stages:
  - name: squad
  - name: squad2
    train_file: ${MRC_DATA}/squad/train-v2.0.json
    validation_file: ${MRC_DATA}/squad/dev-v2.0.json
    batch_size: 12
    max_seq_length: 300
  - name: drcd
  - name: cmrc
