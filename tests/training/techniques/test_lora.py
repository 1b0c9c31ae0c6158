"""LoRA, held to `peft`: in a pass, in the merge, and in the folders that each of the two writes for the other."""

import json
import shutil
import signal
import sys

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoTokenizer

from mrc_ds import Reader, Settings, UserError, fit
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.modeling.builder import ModelFolder, build_model
from mrc_ds.modeling.frozen import frozen_base
from mrc_ds.modeling.writer import named_weights
from mrc_ds.runs.folder import RunFolder
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.settings.groups import AnswerSettings, HeadSettings, WindowSettings
from mrc_ds.system import adapters
from mrc_ds.system.hub import model_folder
from mrc_ds.training.checkpoints.resume import set_aside
from mrc_ds.training.plan import resolve
from mrc_ds.training.techniques import lookup
from mrc_ds.training.techniques.contract import Technique
from mrc_ds.training.techniques.lora import LoRA
from mrc_ds.training.zero.files import weights_in
from tests.support.files import SAMPLE, as_flags, logged, quick_settings, read_json, weights_bytes
from tests.support.hub import mock_hub
from tests.support.launching import assert_finished, job, run_job, run_jobs, train_on_card
from tests.support.models import random_window
from tests.support.readers import tiny_model, tiny_tokenizer

LORA = {"lora_rank": 4, "dropout": 0, "max_steps": 4, "keep_checkpoints": True}
QUESTION, PASSAGE = "这本书在哪里出版？", "这本书是在北京写的，后来在上海出版。"


def saved(run):
    return load_file(run / "model/model.safetensors")


def best_of(folder, question=QUESTION, passage=PASSAGE):
    answer = Reader.from_pretrained(folder, scoring="raw").answer(question, passage)
    return answer.text, pytest.approx(answer.score, abs=1e-4)


def test_a_kill_costs_nothing_under_zero_1_to_3(tiny, tmp_path):
    def settings(name, zero, **changes):
        own = LORA | {"deepspeed": zero, "save_steps": 2, "validation_file": None, "dropout": 0.1}
        return quick_settings(tiny, tmp_path / f"{name}-{zero}", **own | changes)

    stages, jobs = {"zero1": {}, "zero2": {}, "zero3": {"gradient_checkpointing": True}}, {}
    for zero, own in stages.items():
        jobs[f"killed-{zero}"] = job(settings("broken", zero, **own), signal_in_step=(4, signal.SIGKILL))
        jobs[f"resumed-{zero}"] = job(settings("broken", zero, **own))
        jobs[f"whole-{zero}"] = job(settings("whole", zero, **own))
    alone = settings("alone", "zero3")
    jobs["alone"] = job(alone, ranks=1)
    jobs["resumed-zero3"]["before"] = [("copy", tmp_path / "broken-zero3", alone["output_dir"])]
    outcomes = run_jobs(tmp_path, jobs)

    for zero in stages:
        assert outcomes[f"killed-{zero}"].statuses == [-signal.SIGKILL] * 2
        assert_finished(outcomes[f"whole-{zero}"])
        assert_finished(outcomes[f"resumed-{zero}"])
        assert "Resuming after step 2 of 4" in outcomes[f"resumed-{zero}"].log
        broken, whole = tmp_path / f"broken-{zero}", tmp_path / f"whole-{zero}"
        assert weights_bytes(broken) == weights_bytes(whole)
        assert logged(whole) == pytest.approx(logged(tmp_path / "whole-zero1"), abs=1e-4)
        stored = weights_in(whole / "checkpoints/step-4")
        assert {name.rpartition(".")[2] for name in stored if name.startswith("encoder.")} == {"added_matrices"}
    assert_finished(outcomes["alone"])
    assert "from 2 ranks to 1" in outcomes["alone"].log
    assert best_of(tmp_path / "whole-zero3/adapter") == best_of(tmp_path / "whole-zero3/model")


@pytest.mark.parametrize(
    "kind",
    ["bert", "electra", "modernbert", "qwen3", "albert", "deberta-v2", "gpt2", "falcon"],  # the last four padded
)
def test_a_pass_and_its_gradients_are_those_of_peft(tmp_path, kind):
    tiny_model(base := tmp_path / "base", kind, tiny_tokenizer("bert"), AutoModel)
    start, lora = ModelFolder.open(base), LoRA(Settings(lora_rank=3, model_name_or_path=base))
    spec = ModelSpec(HeadSettings(head="esp"), WindowSettings(), AnswerSettings())
    model, _ = build_model(start, spec, fused=True, dropout=0.0, changes=[lora.change_model])
    trained = [p for name, p in model.named_parameters() if name.startswith("encoder.") and p.requires_grad]
    for parameter in trained:
        parameter.data.normal_(std=0.1)
    window = random_window(np.random.default_rng(0), 20)
    window.ids[:], window.types[:] = window.ids % 100 + 5, 0
    hidden = model.eval().encoder(model.pack([window])).hidden
    direction = torch.randn_like(hidden)
    (hidden * direction).sum().backward()
    assert all(model.get_parameter(name).grad is None for name in frozen_base(model))

    lora.save(tmp_path, lora.finish(named_weights(model)), start, start)
    theirs = peft.PeftModel.from_pretrained(AutoModel.from_pretrained(start.path), tmp_path, is_trainable=True).eval()
    expected = theirs(input_ids=torch.tensor(window.ids).long()[None]).last_hidden_state[0]
    (expected * direction).sum().backward()
    torch.testing.assert_close(hidden, expected, atol=1e-4, rtol=1e-4)
    lora.finish(named_weights(model, lambda parameter: parameter if parameter.grad is None else parameter.grad))
    assert len(lora.pairs) == sum(name.endswith("lora_A") for name, _ in theirs.named_modules())
    for name, pair in lora.pairs.items():
        layer = theirs.base_model.model.get_submodule(name.removesuffix(".weight"))
        expected = layer.lora_A.default.weight.grad, layer.lora_B.default.weight.grad
        torch.testing.assert_close(pair, expected, atol=1e-4, rtol=1e-3)


def test_the_saved_model_is_what_peft_merges_from_the_stored_weights(tiny, trained):
    """In bf16, where a merge into the weights that the run holds would be off in the third digit."""
    run = trained(**LORA, head="span", precision="bf16")
    theirs = peft.AutoPeftModelForQuestionAnswering.from_pretrained(run / "adapter").merge_and_unload()
    expected = theirs.bert.state_dict() | {f"head.span.{k}": v for k, v in theirs.qa_outputs.state_dict().items()}
    torch.testing.assert_close(saved(run), expected, atol=1e-7, rtol=1e-6)
    start = load_file(tiny / "model.safetensors")
    changed = {name for name in start.keys() & expected.keys() if not torch.equal(start[name], saved(run)[name])}
    assert changed == {name for name in start if name.startswith("encoder.") and start[name].dim() == 2}


def test_the_adapter_a_checkpoint_and_graphs_give_what_the_run_gave(tiny, trained, tmp_path, cli):
    run = trained(**LORA, max_segments=8)
    assert read_json(run / "adapter/adapter_config.json")["task_type"] == "FEATURE_EXTRACTION"  # PEFT has no ESP
    for name in ("adapter", "checkpoints/step-4"):
        cli("predict", run / name, SAMPLE / "dev.zh.json", "--output_dir", tmp_path / name)
        torch.testing.assert_close(*(load_file(at / "logits.safetensors") for at in (tmp_path / name, run)))
    outcome = train_on_card(quick_settings(tiny, tmp_path / "graphs", **LORA, max_segments=8, cuda_graphs=True))
    assert outcome.counts[0]["replays"] >= 4
    assert logged(tmp_path / "graphs", "grad_norm") == pytest.approx(logged(run, "grad_norm"), rel=2e-4)


@pytest.mark.parametrize("head", [{"head": "span"}, {"head": "xlrc"}, {"head": "esp", "esp_spe": False}], ids=str)
def test_zero3_trains_a_first_layer_whose_input_needs_no_gradient(tiny, trained, tmp_path, head):
    own = LORA | head | {"max_steps": 2, "validation_file": None, "load_best_model_at_end": None}
    assert_finished(run_job(job(quick_settings(tiny, tmp_path, **own, deepspeed="zero3"))))
    for key in ("loss", "grad_norm"):
        assert logged(tmp_path, key) == pytest.approx(logged(trained(**own), key), rel=2e-4)


def test_an_adapter_on_a_trained_reader_has_its_own_head_and_is_merged_last(trained, tmp_path, monkeypatch):
    """A technique that follows LoRA, such as a moving average, must still finish before the merge."""

    class Forgetting(Technique):
        def finish(self, weights):
            return {name: weight * (not name.endswith("lora_B")) for name, weight in weights.items()}

    earlier = trained()
    monkeypatch.setattr(lookup, "SHIPPED_TECHNIQUES", (LoRA, Forgetting))
    monkeypatch.setattr(Forgetting, "is_switched_on", lambda settings: True)
    fit(Settings(**quick_settings(earlier / "model", tmp_path, **LORA, validation_file=None)))
    before = saved(earlier)
    changed = {name for name, weight in saved(tmp_path).items() if not torch.equal(weight, before[name])}
    assert {name.partition(".")[0] for name in changed} == {"head", "spe"}
    assert best_of(tmp_path / "adapter") == best_of(tmp_path / "model") != best_of(earlier / "model")


@pytest.mark.parametrize("kind", ["llama", "modernbert"])
def test_an_adapter_on_a_reader_whose_class_has_names_of_its_own_opens(tmp_path, kind):
    tiny_model(tmp_path / "base", kind, tiny_tokenizer("roberta"))
    own = LORA | {"train_file": SAMPLE / "train.en.json", "max_train_samples": 4, "max_steps": 2, "head": "span"}
    fit(Settings(**quick_settings(tmp_path / "base", tmp_path / "run", **own, validation_file=None)))
    english = "Where is it?", "It is in Oslo, by the sea."
    assert best_of(tmp_path / "run/adapter", *english) == best_of(tmp_path / "run/model", *english)


def test_adapters_learn_under_the_checkpointing_of_transformers(trained):
    own = LORA | {"head": "span", "packed_encoder": False, "max_steps": 2, "validation_file": None}
    torch.testing.assert_close(saved(trained(**own, gradient_checkpointing=True)), saved(trained(**own)))


def test_a_changed_base_is_refused_by_all_that_would_read_it(tiny, tmp_path, monkeypatch, cli):
    base = shutil.copytree(tiny, tmp_path / "base")
    flags, original = (
        as_flags(quick_settings(base, tmp_path / "run", **LORA)),
        (base / "model.safetensors").read_bytes(),
    )

    def change(*_):
        save_file(
            {name: 2 * w for name, w in load_file(tiny / "model.safetensors").items()}, base / "model.safetensors"
        )

    with monkeypatch.context() as patch:
        patch.setattr(LoRA, "after_step", change)
        assert "have changed since the run began" in cli("train", *flags, status=2)
    assert not (tmp_path / "run/model").exists()
    assert "--model_name_or_path: was" in cli("train", *flags, status=2)
    asking = ["ask", tmp_path / "run/checkpoints/step-4", "--question=a", "--context=b"]
    assert "have changed since the run began" in cli(*asking, status=2)

    (base / "model.safetensors").write_bytes(original)
    (tmp_path / "run/adapter").mkdir()
    (tmp_path / "run/adapter/notes.txt").write_text("mine")
    cli("train", *flags)
    assert [file.read_text() for file in tmp_path.glob("run/adapter.yours-*/*")] == ["mine"]
    assert model_folder(str(tmp_path / "run/adapter")).is_dir()
    change()
    assert "was trained on other weights" in cli("ask", tmp_path / "run/adapter", *asking[2:], status=2)
    set_aside(RunFolder(tmp_path / "run"), str(base))
    assert not (tmp_path / "run/adapter").exists()


def test_lora_has_a_rate_of_its_own_and_refuses_before_any_work(tiny, tmp_path, cli, monkeypatch):
    def rate(**changes):
        return resolve(Settings(**quick_settings(tiny, tmp_path, **{"learning_rate": None} | changes))).learning_rate

    assert [rate(), rate(lora_rank=4), rate(lora_rank=4, learning_rate=3e-5)] == [3e-5, 5e-4, 3e-5]
    flags = as_flags(quick_settings(tiny, tmp_path))
    assert "--lora_rank must be at least 1" in cli("train", *flags, "--lora_rank", 0, status=2)
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/notes.txt").write_text("mine")
    assert "adapter would be lost" in cli("train", *flags, "--lora_rank", 4, status=2)
    monkeypatch.setattr(LoRA, "folder", "model")
    assert "has another use" in cli("train", *flags, "--lora_rank", 4, status=2)


def test_an_adapter_opens_from_the_hub_and_stands_for_its_commit(trained, tmp_path, monkeypatch):
    run = trained(**LORA, max_segments=8)
    with mock_hub(monkeypatch, tmp_path, {"main": run / "adapter"}):
        assert best_of("team/adapter") == best_of(run / "model")
        assert [model_folder("team/adapter").name] == [path.name for path in tmp_path.glob("*/snapshots/*")]


def test_peft_answers_as_the_run_did_once_it_has_merged(trained, tmp_path):
    """Before that, its wrapper for question answering hands BERT no token types."""
    run = trained(**LORA, head="span", precision="bf16")
    model = peft.AutoPeftModelForQuestionAnswering.from_pretrained(run / "adapter").merge_and_unload()
    model.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(run / "adapter").save_pretrained(tmp_path)
    examples = read_files([SAMPLE / "dev.zh.json"], Use.SCORE).examples
    reader = Reader.from_pretrained(tmp_path, max_seq_length=48, doc_stride=8)
    assert {e.id: reader.answer(*e.texts).text for e in examples} == read_json(run / "predictions.json")


def test_our_own_adapter_opens_in_pieces_without_peft_unless_it_is_damaged(trained, tmp_path, monkeypatch):
    run = trained(**LORA, max_segments=8)
    monkeypatch.setattr(adapters, "_PIECE_BYTES", 20_000)
    monkeypatch.setitem(sys.modules, "peft", None)
    monkeypatch.setenv("MRC_CACHE", str(tmp_path / "cache"))
    assert best_of(run / "adapter") == best_of(run / "model")

    adapter = shutil.copytree(run / "adapter", tmp_path / "adapter")
    tensors, reader = load_file(adapter / "adapter_model.safetensors"), read_json(adapter / "reader_config.json")
    save_file(
        {name: own for name, own in tensors.items() if "layer.1" not in name}, adapter / "adapter_model.safetensors"
    )
    with pytest.raises(UserError, match=r"is damaged.*layer\.1"):
        model_folder(str(adapter))
    reader["mrc_ds"]["head"]["head"] = "my_head:Head"
    (adapter / "reader_config.json").write_text(json.dumps(reader))
    with pytest.raises(UserError, match="would import my_head:Head"):
        model_folder(str(adapter))
