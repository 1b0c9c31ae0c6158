description: "XLRC on the bundled sample: English alone, then Japanese with English, then Chinese with both"

settings:
  model_name_or_path: google-bert/bert-base-multilingual-cased
  head: xlrc
  learning_rate: 5.0e-5
  head_learning_rate: 5.0e-4
  num_train_epochs: 2
  batch_size: 8
  max_seq_length: 128

stages:
  - name: english
    train_file: ${MRC_SAMPLE}/train.en.json
    validation_file: ${MRC_SAMPLE}/dev.en.json
  - name: japanese
    train_file: ${MRC_SAMPLE}/train.ja.json
    train_translations: {en: "${MRC_SAMPLE}/train.en.json"}
    validation_file: ${MRC_SAMPLE}/dev.ja.json
    validation_translations: {en: "${MRC_SAMPLE}/dev.en.json"}
  - name: chinese
    train_file: ${MRC_SAMPLE}/train.zh.json
    train_translations: {en: "${MRC_SAMPLE}/train.en.json", ja: "${MRC_SAMPLE}/train.ja.json"}
    validation_file: ${MRC_SAMPLE}/dev.zh.json
    validation_translations: {en: "${MRC_SAMPLE}/dev.en.json", ja: "${MRC_SAMPLE}/dev.ja.json"}
