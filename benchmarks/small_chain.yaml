description: A chain on real files at a size that a CPU can do. Dev sets stand in for the SQuAD and DRCD training sets

settings:
  model_name_or_path: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
  head: xlrc
  learning_rate: 2.0e-4
  head_learning_rate: 2.0e-3
  batch_size: 8
  max_steps: 40
  max_seq_length: 96
  max_source_length: 64
  doc_stride: 16
  answer_windows_only: true
  max_answer_length: 30

stages:
  - name: squad
    train_file: ../shared/data/squad/dev-v1.1.json.gz
    max_train_samples: 3000
  - name: xquad
    train_file: ../shared/data/xquad/zh.json.gz
    train_translations: {en: ../shared/data/xquad/en.json.gz, de: ../shared/data/xquad/de.json.gz}
    max_steps: 20
  - name: drcd
    train_file: ../shared/data/drcd/dev.json.gz
  - name: cmrc
    train_file: ../shared/data/cmrc2018/train.json.gz
    validation_file: ../shared/data/cmrc2018/dev.json.gz
    max_eval_samples: 300
