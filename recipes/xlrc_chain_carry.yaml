description: "XLRC that also trains on SQuAD in Chinese: SQuAD in English, then in Chinese → DRCD → CMRC 2018. Not tuned"
extends: common/xlrc_sets.yaml
paper: xlrc/7_three_stages

settings:
  xlrc_carry: true
  learning_rate: 3.0e-5
  weight_decay: 0.01
  doc_stride: 128
  max_answer_length: 64
  source_dropout: 0.1
  scoring: linear
  per_device_train_batch_size: 6  # as in xlrc_chain

stages:
  - {name: squad, batch_size: 24, max_seq_length: 384}
  # The English original is read beside each passage, and its own labels add a loss.
  - name: squad_zh
    train_file: ${MRC_DATA}/squad/train-v1.1.zh.labelled.json
    train_translations:
      en: ${MRC_DATA}/squad/train-v1.1.json
    num_train_epochs: 1
    batch_size: 24
    max_seq_length: 384
  - name: drcd
    train_translations:
      en: ${MRC_DATA}/drcd/DRCD_training.en.labelled.json
    validation_translations:
      en: ${MRC_DATA}/drcd/DRCD_dev.en.json
    batch_size: 24
    max_seq_length: 512
  - name: cmrc
    train_translations:
      en: ${MRC_DATA}/cmrc2018/cmrc2018_train.en.labelled.json
    validation_translations:
      en: ${MRC_DATA}/cmrc2018/cmrc2018_dev.en.json
    batch_size: 24
    max_seq_length: 512

prepare:
  - translate: ${MRC_DATA}/squad/train-v1.1.json
    model: ${MRC_TRANSLATOR:-facebook/m2m100_418M}
    source: en
    target: zh
    output: ${MRC_DATA}/squad/train-v1.1.zh.json
  - align: ${MRC_DATA}/squad/train-v1.1.json
    translation: ${MRC_DATA}/squad/train-v1.1.zh.json
    model: ${MRC_ALIGNER:-google-bert/bert-base-multilingual-cased}
    output: ${MRC_DATA}/squad/train-v1.1.zh.labelled.json
