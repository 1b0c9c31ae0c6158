# The settings of `mrc-ds demo`, which adds the data files.
model_name_or_path: google-bert/bert-base-multilingual-cased
head: esp
max_seq_length: 128
batch_size: 8
learning_rate: 7.0e-5
head_learning_rate: 5.0e-4
num_train_epochs: 3
logging_steps: 5
