# A decoder's short run on SQuAD. docs/results.md has the commands, which add the data files and the form.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
head: esp
deepspeed: zero2
max_steps: 160
batch_size: 8
answer_windows_only: true
max_seq_length: 128
doc_stride: 32
max_eval_samples: 300
scoring: raw
max_answer_length: 30
