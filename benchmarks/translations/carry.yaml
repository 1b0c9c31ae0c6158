description: "The stages of plain.yaml with all that translations give. Only XQuAD has any here"
extends: plain.yaml

stages:
  - {name: squad}
  - name: xquad
    head: xlrc
    xlrc_form: stable
    xlrc_carry: true
    train_file: ${MRC_DATA}/train.zh.carried.json
    train_translations: {en: "${MRC_DATA}/train.en.jsonl"}
  - {name: drcd, head: xlrc, xlrc_form: stable, xlrc_carry: true}
  - {name: cmrc, head: xlrc, xlrc_form: stable, xlrc_carry: true}

prepare:
  - align: ${MRC_DATA}/train.en.jsonl
    translation: ${MRC_DATA}/train.zh.unlabelled.jsonl
    model: ${MRC_ALIGNER:-google-bert/bert-base-multilingual-cased}
    output: ${MRC_DATA}/train.zh.carried.json
