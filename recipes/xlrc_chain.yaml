description: "XLRC in three stages: SQuAD 1.1 → DRCD → CMRC 2018"
extends: common/xlrc_sets.yaml
paper: xlrc/7_three_stages

# The stages, batches and learning rate are the paper's. Its other settings, which put many answers out of reach, are
# those of `mrc-ds reproduce xlrc`. Carried labels, the loss on translations and the gate are ours: see docs/xlrc.md.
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
  # A window is read with two translations, so such a pass has up to 18 × 512 tokens. It is sized for a card of 16 GB.
  per_device_train_batch_size: 6

stages:
  - {name: squad, batch_size: 12, max_seq_length: 384, per_device_train_batch_size: 12}
  - name: drcd
    batch_size: 6
    xlrc_carry: true
    train_translations:
      en: ${MRC_DATA}/drcd/DRCD_training.en.labelled.json
      ja: ${MRC_DATA}/drcd/DRCD_training.ja.labelled.json
  - name: cmrc
    batch_size: 12
    xlrc_carry: true
    train_translations:
      en: ${MRC_DATA}/cmrc2018/cmrc2018_train.en.labelled.json
      ja: ${MRC_DATA}/cmrc2018/cmrc2018_train.ja.labelled.json
