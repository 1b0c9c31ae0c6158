description: "The XLRC chain, and then a student of half its layers that needs no translations. Not tuned"
extends: xlrc_chain.yaml

stages:
  - name: squad
  - name: drcd
  - name: cmrc
  # It starts from six of its teacher's twelve layers. Only the teacher is given the translations.
  - name: student
    teacher: cmrc
    keep_layers: 6
    head: span
    train_file: ${MRC_DATA}/cmrc2018/cmrc2018_train.json
    train_translations:
      en: ${MRC_DATA}/cmrc2018/cmrc2018_train.en.json
      ja: ${MRC_DATA}/cmrc2018/cmrc2018_train.ja.json
    validation_file: ${MRC_DATA}/cmrc2018/cmrc2018_dev.json
    learning_rate: 5.0e-5
    num_train_epochs: 4
    batch_size: 24
    per_device_train_batch_size: 24
