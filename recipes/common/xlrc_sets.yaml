description: "The encoder, data sets and translations of the XLRC paper, which all the XLRC chains build on"
needs_gpu: true

settings:
  model_name_or_path: google-bert/bert-base-multilingual-cased
  head: xlrc

stages:
  - name: squad
    train_file: ${MRC_DATA}/squad/train-v1.1.json
    validation_file: ${MRC_DATA}/squad/dev-v1.1.json
  - name: drcd
    can_abstain: false  # every question has an answer, whatever an earlier stage has taught
    train_file: ${MRC_DATA}/drcd/DRCD_training.json
    train_translations:
      en: ${MRC_DATA}/drcd/DRCD_training.en.json
      ja: ${MRC_DATA}/drcd/DRCD_training.ja.json
    validation_file: ${MRC_DATA}/drcd/DRCD_dev.json
    validation_translations:
      en: ${MRC_DATA}/drcd/DRCD_dev.en.json
      ja: ${MRC_DATA}/drcd/DRCD_dev.ja.json
  - name: cmrc
    can_abstain: false
    train_file: ${MRC_DATA}/cmrc2018/cmrc2018_train.json
    train_translations:
      en: ${MRC_DATA}/cmrc2018/cmrc2018_train.en.json
      ja: ${MRC_DATA}/cmrc2018/cmrc2018_train.ja.json
    validation_file: ${MRC_DATA}/cmrc2018/cmrc2018_dev.json
    validation_translations:
      en: ${MRC_DATA}/cmrc2018/cmrc2018_dev.en.json
      ja: ${MRC_DATA}/cmrc2018/cmrc2018_dev.ja.json

# A step runs only if a stage needs a file that it makes, and that file is missing or out of date.
prepare:
  - download: [squad, drcd, cmrc2018]
  - &translation
    translate: ${MRC_DATA}/drcd/DRCD_training.json
    model: ${MRC_TRANSLATOR:-facebook/m2m100_418M}
    source: zh
    target: en
    output: ${MRC_DATA}/drcd/DRCD_training.en.json
  - <<: *translation
    translate: ${MRC_DATA}/drcd/DRCD_training.json
    target: ja
    output: ${MRC_DATA}/drcd/DRCD_training.ja.json
  - <<: *translation
    translate: ${MRC_DATA}/drcd/DRCD_dev.json
    target: en
    output: ${MRC_DATA}/drcd/DRCD_dev.en.json
  - <<: *translation
    translate: ${MRC_DATA}/drcd/DRCD_dev.json
    target: ja
    output: ${MRC_DATA}/drcd/DRCD_dev.ja.json
  - <<: *translation
    translate: ${MRC_DATA}/cmrc2018/cmrc2018_train.json
    target: en
    output: ${MRC_DATA}/cmrc2018/cmrc2018_train.en.json
  - <<: *translation
    translate: ${MRC_DATA}/cmrc2018/cmrc2018_train.json
    target: ja
    output: ${MRC_DATA}/cmrc2018/cmrc2018_train.ja.json
  - <<: *translation
    translate: ${MRC_DATA}/cmrc2018/cmrc2018_dev.json
    target: en
    output: ${MRC_DATA}/cmrc2018/cmrc2018_dev.en.json
  - <<: *translation
    translate: ${MRC_DATA}/cmrc2018/cmrc2018_dev.json
    target: ja
    output: ${MRC_DATA}/cmrc2018/cmrc2018_dev.ja.json
  - &alignment
    align: ${MRC_DATA}/drcd/DRCD_training.json
    translation: ${MRC_DATA}/drcd/DRCD_training.en.json
    model: ${MRC_ALIGNER:-google-bert/bert-base-multilingual-cased}
    output: ${MRC_DATA}/drcd/DRCD_training.en.labelled.json
  - <<: *alignment
    translation: ${MRC_DATA}/drcd/DRCD_training.ja.json
    output: ${MRC_DATA}/drcd/DRCD_training.ja.labelled.json
  - <<: *alignment
    align: ${MRC_DATA}/cmrc2018/cmrc2018_train.json
    translation: ${MRC_DATA}/cmrc2018/cmrc2018_train.en.json
    output: ${MRC_DATA}/cmrc2018/cmrc2018_train.en.labelled.json
  - <<: *alignment
    align: ${MRC_DATA}/cmrc2018/cmrc2018_train.json
    translation: ${MRC_DATA}/cmrc2018/cmrc2018_train.ja.json
    output: ${MRC_DATA}/cmrc2018/cmrc2018_train.ja.labelled.json
