"""The command line of `run_qa.py`."""

import json
import os
import shlex
import shutil

import pytest
import transformers

from mrc_ds.cli import run_qa
from mrc_ds.cli.run_qa_flags import translate_flags
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.runs.settings_file import settings_from
from tests.support import launching
from tests.support.files import SAMPLE, logged, read_json, weights_bytes, write_lines

BARE = {"model_name_or_path": "a/b", "output_dir": "out", "train_file": "t.json", "do_train": "true"}


@pytest.fixture
def script(capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def run(*words, status=0):
        try:
            found = run_qa.main([str(word) for word in words]) or 0
        except SystemExit as stop:
            found = stop.code
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status else out

    return run


def test_its_defaults_and_meanings():
    plain = settings_from(translate_flags(BARE | {"validation_file": "v.json", "test_file": "x.json"}, 1).settings)
    theirs = transformers.TrainingArguments("out")
    for name in ("learning_rate", "num_train_epochs", "weight_decay", "max_grad_norm", "seed", "logging_steps"):
        assert getattr(plain, name) == getattr(theirs, name), name
    assert (plain.head, plain.batch_size, plain.warmup_ratio, plain.save_steps) == ("span", 8, 0, theirs.save_steps)
    assert (plain.max_seq_length, plain.max_answer_length, plain.precision, plain.can_abstain) == (
        384,
        30,
        "fp32",
        False,
    )
    assert (plain.validation_file, plain.test_file) == ({}, None)  # without --do_eval and --do_predict

    flags = {
        "per_device_train_batch_size": "12",
        "gradient_accumulation_steps": "2",
        "warmup_steps": "0.25",
        "fp16": "1",
    }
    flags |= {"evaluation_strategy": "epoch", "save_strategy": "no", "validation_file": "v.json", "max_steps": "-1"}
    full = settings_from(translate_flags(BARE | flags | {"version_2_with_negative": True}, 4).settings)
    assert (full.batch_size, full.per_device_train_batch_size, full.warmup_ratio, full.precision) == (
        96,
        12,
        0.25,
        "fp16",
    )
    assert (full.eval_epochs, full.save_steps, full.max_steps, full.can_abstain) == (1, None, None, True)


def test_all_that_it_cannot_honour_is_refused_at_once(script):
    words = (
        "--do_predict --optim adafactor --report_to wandb tensorboard --lr_scheduler_type polynomial --fsdp full_shard"
    )
    message = script(*words.split(), "--hub_token=hf_secret", "--push_to_hub", status=2)
    wanted = (
        "--test_file",
        "adafactor",
        "tensorboard",
        "polynomial",
        "--fsdp",
        "HF_TOKEN",
        "--push_to_hub",
        "--output_dir",
    )
    assert all(word in message for word in wanted), message
    assert "hf_secret" not in message


def test_on_two_ranks_its_loss_follows_that_of_the_trainer(encoders, tmp_path):
    """Each step is the whole set, as our order of the data is our own. No window needs padding, which theirs counts."""
    folder = tmp_path / "model"
    start = encoders("bert", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    model, tokenizer = (
        kind.from_pretrained(start) for kind in (transformers.AutoModelForQuestionAnswering, transformers.AutoTokenizer)
    )
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    text = "东南西北中春夏秋冬天地人山水火木金土日月"
    rows = [
        {"question": f"第{text[n]}个", "context": text[n:] + text[:n], "answer": text[8 : 9 + n % 3]} for n in range(8)
    ]
    data, features = write_lines(tmp_path / "d.jsonl", rows), []
    for example in read_files([data], Use.TRAIN).examples:
        inputs = tokenizer(example.question, example.context)
        first, last = (
            inputs.char_to_token(at, sequence_index=1) for at in (example.label.start, example.label.end - 1)
        )
        features.append({**inputs, "start_positions": first, "end_positions": last})

    shared = {"learning_rate": 2e-3, "num_train_epochs": 10, "warmup_steps": 3, "weight_decay": 0.3, "logging_steps": 1}
    shared |= {"adam_beta1": 0.7, "adam_beta2": 0.9, "adam_epsilon": 1e-4, "max_grad_norm": 0.5, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(
        tmp_path / "theirs", per_device_train_batch_size=8, use_cpu=True, **shared
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=features)
    trainer.train()
    own = {"model_name_or_path": folder, "train_file": data, "output_dir": tmp_path / "ours", "do_train": True}
    own |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "cache_dir": None}
    (tmp_path / "args.json").write_text(json.dumps(shared | own, default=str))
    ours = launching.script("mrc_ds/run_qa.py", tmp_path / "args.json")
    launching.assert_finished(launching.run_jobs(tmp_path, {"job": ours})["job"])
    theirs = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    assert logged(tmp_path / "ours") == pytest.approx(theirs, abs=2e-4)
    assert theirs[-1] < theirs[0] - 0.2


def test_the_logged_command_is_equal_and_a_run_is_evaluated_resumed_and_overwritten(
    tiny, tmp_path, script, cli, caplog
):
    run, files = tmp_path / "run", ("--validation_file", SAMPLE / "dev.zh.json", "--test_file", SAMPLE / "dev.ja.json")
    training = "--model_name_or_path", tiny, "--train_file", SAMPLE / "train.zh.json", *files, "--output_dir", run
    training += "--do_train", "--do_eval", "--max_steps", 4, "--save_steps", 2, "--no_pad_to_max_length"
    assert "It has none" in script(*training, "--resume_from_checkpoint", "true", status=2)
    metrics, weights = json.loads(script(*training)), weights_bytes(run)
    (line,) = [message for message in caplog.messages if message.startswith("This is: mrc-ds train")]
    cli(*shlex.split(line)[3:], "--output_dir", tmp_path / "equal")
    assert weights_bytes(tmp_path / "equal") == weights

    printed = script("--model_name_or_path", run, "--output_dir", run, *files, "--do_eval", "--do_predict")
    assert json.loads(printed.splitlines()[0])["f1"] == metrics["f1"]
    assert len(read_json(run / "predict/test/predictions.json")) == 16

    for undone in ("checkpoints/step-4", "model"):
        shutil.rmtree(run / undone)
    (run / "status.json").write_text(json.dumps(read_json(run / "status.json") | {"state": "stopped"}))
    assert "step-2" in script(*training, "--resume_from_checkpoint", run / "checkpoint-1", status=2)
    script(*training, "--resume_from_checkpoint", run / "checkpoint-2")
    assert "Resuming after step 2" in caplog.text
    script(*training, "--seed", 1, "--overwrite_output_dir")
    assert weights_bytes(next(run.glob("superseded/*"))) == weights != weights_bytes(run)
