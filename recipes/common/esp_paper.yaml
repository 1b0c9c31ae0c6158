description: "The settings and data sets of the ESPReader paper. The recipes in esp/ and ablations/ each pick one stage"
needs_gpu: true
scorings: [raw, ilf, linear]  # with the span head, the last two are the control that the paper lacks

settings:
  learning_rate: 3.0e-5  # the paper says 3e-5 or 5e-5, but not which for which row
  warmup_ratio: 0.1
  weight_decay: 0
  num_train_epochs: 2
  batch_size: 24
  max_seq_length: 512
  doc_step: 128
  # These two are from the authors' released code.
  max_answer_length: 30
  answer_windows_only: true

stages:
  - name: cmrc
    train_file: ${MRC_DATA}/cmrc2018/cmrc2018_train.json
    validation_file: ${MRC_DATA}/cmrc2018/cmrc2018_dev.json
  - name: drcd
    train_file: ${MRC_DATA}/drcd/DRCD_training.json
    validation_file: {test: "${MRC_DATA}/drcd/DRCD_test.json", dev: "${MRC_DATA}/drcd/DRCD_dev.json"}
  - name: cjrc
    train_file: ${MRC_DATA}/cjrc/big_train_data.json
    train_fraction: 0.5  # the paper does not say which half; this is the first
    validation_file: {test: "${MRC_DATA}/cjrc/test_ground_truth.json", dev: "${MRC_DATA}/cjrc/dev_ground_truth.json"}
  - name: squad2
    train_file: ${MRC_DATA}/squad/train-v2.0.json
    validation_file: ${MRC_DATA}/squad/dev-v2.0.json
  # The zero-shot tests. Scoring them with mlqa is our choice.
  - name: japanese
    train_file: ${MRC_DATA}/cmrc2018/cmrc2018_train.json
    validation_file: ${MRC_DATA}/squad_ja_fr/squad_japanese_test.json
    language: ja
    on_bad_record: skip  # a translated answer that is not in its passage still counts
  - name: french
    train_file: ${MRC_DATA}/squad/train-v1.1.json
    validation_file: ${MRC_DATA}/squad_ja_fr/squad_french_test.json
    language: fr
    on_bad_record: skip

prepare:
  - download: [cmrc2018, drcd, cjrc, squad, squad_ja_fr]
