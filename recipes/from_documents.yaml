description: "From English documents alone: a model writes questions, a reader teaches a student, which is exported in int8"

# Without MRC_ENDPOINT, the model runs here.
prepare:
  - generate: ${MRC_DOCUMENTS:-documents}
    model: ${MRC_GENERATOR:-google/flan-t5-base}
    endpoint: ${MRC_ENDPOINT:-}
    answers: false
    per_passage: 5
    output: ${MRC_DATA}/written_questions.jsonl

stages:
  - name: student
    model_name_or_path: deepset/roberta-base-squad2
    teacher: deepset/roberta-base-squad2
    keep_layers: 6
    unlabelled_file: ${MRC_DATA}/written_questions.jsonl
    learning_rate: 5.0e-5
    num_train_epochs: 2
    batch_size: 8

export: int8
