description: SQuAD 1.1 → SQuAD 2.0 → DRCD → CMRC
extends: ../common/xlrc_stages.yaml
published: {raw: [67.82, 86.71]}

# The other rows take their stages from this one.
settings: {xlrc_form: published}

stages:
  - name: squad
  - name: squad2
    train_file: ${MRC_DATA}/squad/train-v2.0.json
    validation_file: ${MRC_DATA}/squad/dev-v2.0.json
    batch_size: 12
    max_seq_length: 300
  - name: drcd
  - name: cmrc
