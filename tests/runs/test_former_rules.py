"""A run that an earlier release began goes on, where today's rules and defaults would refuse it or change its model."""

from mrc_ds.runs.folder import RunFolder
from mrc_ds.runs.spec import ModelSpec
from tests.support.decoders import tiny_decoder
from tests.support.files import SAMPLE, as_flags, quick_settings, read_lines, write_lines
from tests.support.readers import tiny_model, tiny_tokenizer
from tests.support.releases import run_release, unpack

CONTEXT = "1958年に建ち、扉は5つ、窓は多い。" + "山は高く、川は長い。" * 5 + "扉は赤い。"
ANSWERS = ["5", "9", "", {"text": ["扉", "赤い"], "answer_start": [10, len(CONTEXT) - 3]}]


def half_done(release, root, runs):
    """Gives each run's command, once that release has stopped it after step 2."""
    commands = {
        name: ["train", *as_flags(quick_settings(model, root / name, **own))] for name, (model, own) in runs.items()
    }
    unpack(release, root)
    run_release(root, half=list(commands.values()))
    return commands


def test_runs_under_the_first_label_rules_go_on_under_todays(encoders, tiny, tmp_path, cli, caplog):
    sheet = [{"question": "何", "context": CONTEXT, "answer": answer} for answer in ANSWERS]
    spans = [{"start": start, "end": start + 1, "label": "A"} for start in (10, 14)]
    tasks = [{"question": question, "text": CONTEXT, "spans": spans, "answer": "accept"} for question in "何誰"]
    runs = {
        name: (model, {"train_file": write_lines(tmp_path / f"{name}.jsonl", rows), "validation_file": None})
        for name, model, rows in (("sheet", encoders("bert"), sheet), ("tasks", tiny, tasks))
    }
    commands = half_done("7c08c0d", tmp_path, runs)
    for command in commands.values():
        cli(*command)
    assert caplog.text.count("under today's rules") == caplog.text.count("Resuming after step 2 of 6") == 2
    assert ModelSpec.read(tmp_path / "sheet/model").abstains  # its blank still is no answer
    assert ['"9"' in row["cause"] for row in read_lines(tmp_path / "sheet/skipped.jsonl")] == [True]
    assert not ModelSpec.read(tmp_path / "tasks/model").tagger  # its checkpoint has no such layer
    assert "--blank_is_no_answer" in cli(*commands["sheet"], "--output_dir", tmp_path / "new", status=2)


def test_runs_keep_the_defaults_that_they_began_with(tiny, tmp_path, cli):
    tiny_model(reader := tmp_path / "public", "bert", tiny_tokenizer("bert"))
    (reader / "README.md").write_text("---\ndatasets: [squad_v2]\n---\n")
    blank = [{"question": "何", "context": CONTEXT, "answer": answer} for answer in ("扉", "")]
    english = {"train_file": SAMPLE / "train.en.json", "validation_file": None}
    runs = {
        "split": (tiny, {"validation_file": None, "validation_fraction": 0.2, "seed": 7}),
        "reader": (reader, english),
        "decoder": (tiny_decoder(tmp_path / "llama"), english | {"learning_rate": None}),
        "blanks": (tiny, {"train_file": write_lines(tmp_path / "blank.jsonl", blank), "can_abstain": True}),
    }
    commands = half_done("62f13b2", tmp_path, runs)
    assert "--validation_seed: was 7, is now 42" in cli(*commands["split"], "--validation_seed=42", status=2)
    for command in [*commands.values()] * 2:  # and each then knows that it is finished
        cli(*command)
    ended = {name: RunFolder(tmp_path / name).read_settings() for name in runs}
    assert (ended["split"]["validation_seed"], ended["decoder"]["learning_rate"]) == (7, 3e-5)
    assert (ended["reader"]["head"], ModelSpec.read(tmp_path / "reader/model").abstains) == ("esp", False)
    assert ended["blanks"]["blank_is_no_answer"]
