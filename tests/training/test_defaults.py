"""What a run does where its command says nothing, and that what it does say is what happens."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from mrc_ds import Settings, UserError, fit
from mrc_ds.chain.recipe import load_recipe
from mrc_ds.data.examples import Example
from mrc_ds.data.formats.output import write_examples
from mrc_ds.runs.folder import RunFolder
from mrc_ds.runs.settings_file import settings_from
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.training.data import read_sets
from mrc_ds.training.defaults import with_model_defaults
from mrc_ds.training.plan import resolve
from tests.support.decoders import tiny_decoder
from tests.support.files import SAMPLE, as_flags, logged, quick_settings, write_lines
from tests.support.lists import shopping
from tests.support.readers import tiny_model, tiny_tokenizer

SHORT = {"max_steps": 1, "validation_file": None}
YES = {"id": "yes", "question": "是吗", "context": "是的。", "answers": {"text": ["YES"], "answer_start": [-1]}}


def planned(model, folder, **changes):
    return resolve(with_model_defaults(Settings(**quick_settings(model, folder / "new", **changes))))


def abilities(run):
    spec = ModelSpec.read(run / "model")
    return spec.abstains, spec.yes_no, spec.tagger


def test_a_reader_keeps_its_head_and_all_that_it_could_answer(tiny, tmp_path):
    odd = [Example("none", "谁", "没有人。", ()), Example.from_row(YES)]
    write_examples(tmp_path / "all.jsonl", [*shopping(6), *odd])
    own = {"train_file": tmp_path / "all.jsonl", "head": "span"}
    fit(Settings(**quick_settings(tiny, tmp_path / "able", **SHORT, **own)))
    fit(Settings(**quick_settings(tmp_path / "able/model", tmp_path / "further", **SHORT)))
    assert abilities(tmp_path / "able") == abilities(tmp_path / "further") == (True, True, True)
    assert ModelSpec.read(tmp_path / "further/model").head.head == "span"
    assert logged(tmp_path / "further", "loss_tagger")[0] > 0  # or the encoder would drift away from under it

    off = dict.fromkeys(["can_abstain", "can_say_yes_or_no", "can_give_several_spans"], False)
    fit(Settings(**quick_settings(tmp_path / "able/model", tmp_path / "plain", **SHORT, **off)))
    assert abilities(tmp_path / "plain") == (False, False, False)


def test_the_head_comes_with_its_settings_and_a_public_reader_with_its_abstention(tiny, trained, tmp_path):
    start = trained(max_steps=0, validation_file=None, head="esp+xlrc", esp_ssl=False, esp_alpha=0.3) / "model"
    kept, told = planned(start, tmp_path, esp_alpha=0.6), planned(start, tmp_path, head="esp")
    assert (kept.head, kept.esp_ssl, kept.esp_alpha) == ("esp+xlrc", False, 0.6)
    assert (told.head, told.esp_ssl) == ("esp", True)
    assert planned(tiny, tmp_path).head == "esp"

    tiny_model(public := tmp_path / "public", "bert", tiny_tokenizer("bert"))
    assert (planned(public, tmp_path).head, planned(public, tmp_path).can_abstain) == ("span", None)
    (public / "README.md").write_text("---\ndatasets: [squad_v2]\n---\n")
    assert planned(public, tmp_path).can_abstain


def test_a_head_that_came_with_the_starting_model_is_not_imported_unasked(trained, tmp_path, monkeypatch):
    start = shutil.copytree(trained() / "model", tmp_path / "theirs")
    config = json.loads((start / "config.json").read_text())
    config["mrc_ds"]["head"]["head"] = "theirs.trap:Head"
    (start / "config.json").write_text(json.dumps(config))
    (start / "trap.py").write_text("raise SystemExit('it ran')")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="--trust_remote_code"):
        planned(start, tmp_path)


def test_a_decoders_rate_grows_with_its_weights(tiny, tmp_path):
    folder = tiny_decoder(tmp_path / "decoder")
    weights = load_file(folder / "model.safetensors")
    for size, rates in ((0.144, [3e-4, 2e-3]), (0.0144, [3e-5, 2e-4])):
        layers = {name: size * weight.sign() for name, weight in weights.items() if "proj" in name}
        save_file(weights | layers, folder / "model.safetensors")
        assert [planned(folder, tmp_path, learning_rate=None, lora_rank=r).learning_rate for r in (None, 4)] == rates
    assert planned(folder, tmp_path, learning_rate=3e-5).learning_rate == 3e-5
    assert planned(tiny, tmp_path, learning_rate=None).learning_rate == 3e-5


def test_every_seed_holds_out_the_same_questions(tiny, tmp_path):
    def held_out(**changes):
        settings = planned(tiny, tmp_path, validation_file=None, validation_fraction=0.2, **changes)
        return [example.id for example in read_sets(settings).validation["validation"]]

    assert held_out(seed=1) == held_out(seed=2) == held_out(seed=3) != held_out(seed=1, validation_seed=2)


@pytest.mark.parametrize("scored", ["validation_file", "test_file"])
def test_no_question_on_a_scored_passage_is_taught(tiny, tmp_path, scored):
    labelled = write_lines(tmp_path / "scored", [{"question": "Who?", "context": "Ann came.", "answer": "Ann"}])
    rows = [{"question": "Who was it?", "context": text} for text in ("ann  came.", "Bo came.")]
    files = {"train_file": None, "validation_file": None, "unlabelled_file": write_lines(tmp_path / "open", rows)}
    settings = Settings(**quick_settings(tiny, tmp_path, **files | {scored: labelled}, teacher="any"))
    assert [example.context for example in read_sets(settings).train] == ["Bo came."]


@pytest.mark.parametrize(
    ("flag", "needed"),
    [
        ("--teacher_weight=0.5", "--teacher"),
        ("--teacher_temperature=4", "--teacher"),
        ("--keep_layers_within=1", "--keep_layers"),
        ("--validation_seed=1", "--validation_fraction"),
        ("--dataset_config_name=zh", "--dataset_name"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(tiny, tmp_path, cli, flag, needed):
    for command in (["train", *as_flags(quick_settings(tiny, tmp_path))], ["chain", "demo_chain", "--dry_run"]):
        assert f"does nothing without {needed}." in cli(*command, flag, status=2)


def test_a_setting_for_a_teacher_may_stand_where_only_some_runs_have_one(tiny, tmp_path):
    stages = load_recipe("xlrc_chain_student", str(tmp_path), {"teacher_weight": "0.9"}).stages
    assert [stage.settings.technique_options.get("teacher_weight") for stage in stages] == [None, None, None, 0.9]
    RunFolder(tmp_path).write_settings(resolve(Settings(**quick_settings(tiny, tmp_path, teacher="any"))))
    settings_from({"teacher": "none"}, str(tmp_path / "run.yaml")).check_complete()


def test_on_a_rerun_a_flag_counts_even_if_it_has_the_default_value(tiny, trained, cli):
    own = {"segment_by_script": False, "max_steps": 1, "validation_file": None}
    command = "train", *as_flags(quick_settings(tiny, trained(**own), **own))
    assert "--segment_by_script: was False, is now True" in cli(*command, "--segment_by_script=true", status=2)


def test_a_file_of_empty_questions_is_refused(tiny, tmp_path, cli):
    rows = [{"question": " " * (n % 2), "context": f"桥长{n}米。", "answer": f"{n}米"} for n in range(24)]
    empty = write_lines(tmp_path / "empty.jsonl", rows)
    for files in ({"train_file": empty}, {"train_file": SAMPLE / "train.zh.json", "validation_file": empty}):
        command = as_flags(quick_settings(tiny, tmp_path / "run", **files))
        assert "24 of its 24 questions are empty" in cli("train", *command, status=2)
