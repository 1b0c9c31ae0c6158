"""Model folders: what they hold, what is refused, and the way to and from plain transformers."""

import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForQuestionAnswering, AutoTokenizer

from mrc_ds import Reader, Settings, UserError, fit
from mrc_ds.data.examples import Example
from mrc_ds.data.windows.tokens import TextTokenizer, tokenizer_of
from mrc_ds.modeling.weights import StoredWeights
from mrc_ds.runs.spec import MODEL_FORMAT
from tests.support.files import quick_settings, read_json
from tests.support.models import model_from

QUESTION, CONTEXT = "哪个联盟？", "他在NBA打球，爱吃パン。"


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(read_json(folder / "config.json") | changes))


def test_a_model_folder_is_json_safetensors_and_a_card(trained):
    model = trained() / "model"
    assert {path.suffix for path in model.iterdir()} == {".json", ".safetensors", ".md"}
    assert read_json(model / "config.json")["format_version"] == 1
    card = (model / "README.md").read_text()
    assert f"{read_json(trained() / 'metrics.json')['f1']:.2f}" in card
    assert str(trained().parent) not in card
    _, report = AutoModel.from_pretrained(model, output_loading_info=True)
    assert all(name.startswith("pooler") for name in report["missing_keys"])


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert"])
def test_a_span_model_goes_to_transformers_and_back(encoders, tmp_path, cli, kind):
    fit(Settings(**quick_settings(encoders(kind), tmp_path / "run", head="span", max_seq_length=96, max_steps=2)))
    cli("export", tmp_path / "run/model", "--output_dir", tmp_path / "plain")
    plain = AutoModelForQuestionAnswering.from_pretrained(tmp_path / "plain")
    inputs = AutoTokenizer.from_pretrained(tmp_path / "plain")(QUESTION, CONTEXT, return_tensors="pt")
    passage = [index for index, text in enumerate(inputs.sequence_ids()) if text == 1]
    output = plain(input_ids=inputs.input_ids, **({"token_type_ids": inputs.token_type_ids} if kind == "bert" else {}))
    wanted = torch.stack([output.start_logits[0], output.end_logits[0]], 1)[passage].detach()

    config = read_json(tmp_path / "plain/config.json")
    shutil.copytree(tmp_path / "plain", tmp_path / "foreign")
    (tmp_path / "foreign/config.json").write_text(json.dumps({k: v for k, v in config.items() if k != "mrc_ds"}))
    for folder in ("run/model", "plain", "foreign"):
        found = Reader.from_pretrained(tmp_path / folder).logits([Example("q", QUESTION, CONTEXT)]).spans
        torch.testing.assert_close(torch.tensor(found), wanted, atol=1e-4, rtol=1e-4)
    assert torch.equal(model_from(tmp_path / "foreign", "esp").head.span.weight, plain.qa_outputs.weight)


def test_what_cannot_be_exported_or_read_is_refused(trained, tiny, tmp_path, cli):
    assert "has the esp head" in cli("export", trained() / "model", "--output_dir", tmp_path, status=2)
    (tmp_path / "mine.txt").touch()
    assert "not empty" in cli("export", trained(head="span") / "model", "--output_dir", tmp_path, status=2)
    with pytest.raises(UserError, match="not a trained reader"):
        Reader.from_pretrained(tiny)
    with pytest.raises(UserError, match=r"Did you mean .*model\?"):
        Reader.from_pretrained(trained())


def test_newer_and_damaged_folders_are_refused(trained, tmp_path):
    model = shutil.copytree(trained() / "model", tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    save_file(
        {name: value for name, value in weights.items() if "layer.1.output.dense.weight" not in name},
        model / "model.safetensors",
    )
    with pytest.raises(UserError, match=r"no weight encoder\.layer\.1\.output\.dense\.weight"):
        Reader.from_pretrained(model)
    (model / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:5000])
    with pytest.raises(UserError, match="is damaged"):
        Reader.from_pretrained(model)
    edit_config(model, format_version=MODEL_FORMAT + 1)
    with pytest.raises(UserError, match="Upgrade mrc-ds"):
        Reader.from_pretrained(model)


def test_old_pytorch_files_load_but_never_run_code(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "old")
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    old = {f"bert.{name}".replace("LayerNorm.weight", "LayerNorm.gamma"): value for name, value in weights.items()}
    torch.save(old, folder / "pytorch_model.bin")
    torch.testing.assert_close(model_from(folder).encoder.state_dict(), model_from(tiny).encoder.state_dict())

    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Touches(), protocol=2))
    with pytest.raises(UserError, match="holds more than tensors"):
        model_from(folder)
    assert not (tmp_path / "touched").exists()


def test_remote_code_runs_only_when_trusted(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(tiny, tmp_path / "custom")
    (folder / "custom.py").write_text(
        f"from transformers import BertConfig, BertModel\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(BertConfig):\n    model_type = 'custom'\nclass Model(BertModel):\n    config_class = Config\n"
    )
    edit_config(folder, model_type="custom", auto_map={"AutoConfig": "custom.Config", "AutoModel": "custom.Model"})
    settings = quick_settings(folder, tmp_path / "run", max_steps=1)
    with pytest.raises(UserError, match="--trust_remote_code"):
        fit(Settings(**settings))
    assert not (tmp_path / "ran").exists()
    fit(Settings(**settings, trust_remote_code=True))
    assert not list(tmp_path.glob("run/model/*.py"))
    assert (
        Reader.from_pretrained(tmp_path / "run/model", trust_remote_code=True).answer(QUESTION, CONTEXT).text in CONTEXT
    )


def test_lower_casing_follows_the_vocabulary_and_is_saved(encoders, trained, tmp_path):
    def tokens(tokenizer, text):
        return tokenizer.backend.encode(text, add_special_tokens=False).tokens

    run = trained(model_name_or_path=str(encoders("bert")))  # the small vocabulary lacks "nba"
    for tokenizer in (encoders.tokenizer("bert"), TextTokenizer.saved_in(run / "model")):
        assert tokens(tokenizer, "NBA") == ["nba"]
        assert tokenizer.backend.normalizer.normalize_str("パン") == "パン"
    cased = trained(do_lower_case=False) / "model"
    assert tokens(TextTokenizer.of(tokenizer_of(cased)), "NBA") == ["[UNK]"]  # the next stage keeps the choice
    assert tokens(encoders.tokenizer("roberta"), "NBA") == ["NBA"]
    fit(Settings(**quick_settings(encoders("roberta"), tmp_path, do_lower_case=True, max_steps=0)))
    assert "".join(tokens(TextTokenizer.of(tokenizer_of(tmp_path / "model")), "NBA")) == "nba"


def test_a_tokenizer_without_offsets_is_refused_by_name(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    (tmp_path / "vocab.txt").write_text("a 1\nb 1\n")
    (tmp_path / "bpe.codes").write_text("a b 1\n")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "PhobertTokenizer"}')
    with pytest.raises(UserError, match=r"PhobertTokenizer.*no character offsets"):
        tokenizer_of(tmp_path)


def test_a_file_of_weights_that_is_larger_than_the_memory_opens(tmp_path):
    size = 1 << 40
    tensors = {"small": ([4], [0, 4]), "large": ([size], [4, 4 + size])}
    header = {name: {"dtype": "U8", "shape": shape, "data_offsets": at} for name, (shape, at) in tensors.items()}
    text = json.dumps(header).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + bytes([1, 2, 3, 4]))
        file.truncate(file.tell() + size)  # a hole, which takes no room on the disk
    try:
        assert StoredWeights(tmp_path, ["model"], {}, safetensors_only=True)["small"].tolist() == [1, 2, 3, 4]
    finally:
        (tmp_path / "model.safetensors").unlink()
