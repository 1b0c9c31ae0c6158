import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForQuestionAnswering

from mrc_ds import Reader, Settings, UserError, fit
from mrc_ds.data.batches import pack
from mrc_ds.data.buckets import Ladder
from mrc_ds.data.windows.tokens import TextTokenizer
from mrc_ds.modeling.builder import ModelFolder, build_model
from mrc_ds.modeling.writer import named_weights
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.settings.groups import AnswerSettings, EncoderSettings, HeadSettings, WindowSettings
from mrc_ds.system.hub import model_folder
from mrc_ds.training.plan import starting_model
from tests.support.decoders import tiny_decoder
from tests.support.files import SAMPLE, logged, quick_settings, read_json
from tests.support.launching import assert_finished, job, run_jobs
from tests.support.models import random_window
from tests.support.readers import tiny_model, tiny_tokenizer

SPEC = ModelSpec(HeadSettings(head="span"), WindowSettings(), AnswerSettings())
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}}),
    "mistral": ("mistral", {"sliding_window": 7}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16, "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}}),
}


def started(folder, attention=None, **options):
    start = ModelFolder.open(folder)
    start = start if attention == "as stored" else start.to_train(EncoderSettings(decoder_attention=attention))
    return build_model(start, SPEC, **options)[0]


@pytest.mark.parametrize("attention", ["bidirectional", "causal", "as stored"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_packed_decoder_equals_transformers_in_outputs_and_gradients(tmp_path, family, attention):
    kind, changes = FAMILIES[family]
    folder, rng = tiny_decoder(tmp_path, kind, **changes), np.random.default_rng(0)
    windows = [random_window(rng, length) for length in (9, 3, 140)]
    model = started(folder, attention, fused=True).train()
    reference = AutoModel.from_pretrained(folder, attn_implementation="eager")
    assert model.encoder.packed

    states = []
    for window in windows:
        ids = torch.tensor(window.ids).long()[None]
        own = reference(ids, is_causal=attention != "bidirectional").last_hidden_state[0]
        states.append(own if attention == "as stored" else torch.cat([own[-1:], own[1:]]))
    found, wanted = model.encoder(pack(windows)).hidden, torch.cat(states)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        started(folder, attention, packed=False).encoder(pack(windows)).hidden, found, atol=1e-4, rtol=1e-4
    )
    direction = torch.randn_like(found)
    for own in (found, wanted):
        (own * direction).sum().backward()
    ours = named_weights(model, lambda parameter: parameter.grad)
    for name, parameter in reference.named_parameters():
        assert (ours[name] - parameter.grad).norm() <= 1e-3 * parameter.grad.norm() + 1e-4, name


@pytest.mark.parametrize(("start_token", "before"), [("<s>", ["<s>"]), (None, [])])
def test_a_window_is_the_start_token_the_question_a_blank_line_the_passage_and_the_end_token(
    tmp_path, start_token, before
):
    folder = ModelFolder.open(tiny_decoder(tmp_path, start_token=start_token)).to_train(EncoderSettings())
    tokenizer = folder.tokenizer()
    template = TextTokenizer.of(tokenizer).template
    assert tokenizer.convert_ids_to_tokens(template.before) == before
    assert (tokenizer.decode(template.between), tokenizer.decode(template.after)) == ("\n\n", "</s>")


def riddles(path, count, seed):
    """The passage's last word says which of the two before it is the answer, so a causal model can only guess."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        words, place = rng.sample("abcd", 2), rng.randrange(2)
        answers = {"text": [words[place]], "answer_start": [2 + 2 * place]}
        rows.append(
            {"id": f"{number}", "question": "?", "context": f"w {' '.join(words)} {'xy'[place]}", "answers": answers}
        )
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture(scope="module")
def riddle_run(tmp_path_factory):
    def run(name, **changes):
        if not (root / name).exists():
            files = {
                "train_file": riddles(root / "train.jsonl", 200, 0),
                "validation_file": riddles(root / "dev.jsonl", 60, 1),
            }
            own = {"head": "span", "max_steps": 100, "batch_size": 16, "metric": "cmrc", "max_answer_length": 2}
            fit(Settings(**quick_settings(root / "llama", root / name, **files | own | changes)))
        return root / name

    root = tmp_path_factory.mktemp("riddles")
    tiny_decoder(root / "llama")
    return run


def test_a_tiny_llama_learns_an_answer_that_only_the_last_word_decides(riddle_run):
    assert read_json(riddle_run("both") / "metrics.json")["exact_match"] == 100
    assert read_json(riddle_run("causal", decoder_attention="causal") / "metrics.json")["exact_match"] < 70


def test_a_saved_decoder_keeps_its_direction_here_and_in_transformers(riddle_run, tmp_path, cli):
    model = riddle_run("both") / "model"
    reader = Reader.from_pretrained(model)
    assert [reader.answer("?", f"w a b {last}").text for last in "xy"] == ["a", "b"]
    assert ModelFolder.open(model).to_train(EncoderSettings()).config.is_causal is False
    causal = ModelFolder.open(riddle_run("causal", decoder_attention="causal") / "model")
    assert causal.to_train(EncoderSettings()).config.is_causal is True
    assert read_json(model / "config.json")["format_version"] == 2  # so that no earlier release reads it wrongly

    window = random_window(np.random.default_rng(0), 9)
    plain = AutoModel.from_pretrained(model)(torch.tensor(window.ids).long()[None]).last_hidden_state[0]
    torch.testing.assert_close(reader.model.encoder(pack([window])).hidden[1:], plain[1:], atol=1e-4, rtol=1e-4)
    assert "read at its end token" in cli("export", model, "--output_dir", tmp_path / "plain", status=2)


@pytest.mark.full
@pytest.mark.parametrize("changes", [{}, {"decoder_attention": "causal"}])
def test_a_decoder_is_exported_to_onnx(riddle_run, tmp_path, cli, changes):
    model = riddle_run("causal" if changes else "both", **changes) / "model"
    cli("export", model, "--format", "onnx", "--output_dir", tmp_path / "onnx")
    exported, original = (
        Reader.from_pretrained(folder).answer("?", "w a b y") for folder in (tmp_path / "onnx", model)
    )
    assert exported.text == original.text


def test_a_run_under_the_first_rules_and_a_trained_reader_stay_causal(tmp_path, caplog):
    bare, reader = (
        tiny_decoder(tmp_path / "bare"),
        tiny_decoder(tmp_path / "qa", auto_class=AutoModelForQuestionAnswering),
    )
    for folder, fingerprint in ((bare, {"input_rules": 1}), (reader, {})):
        start = starting_model(folder, EncoderSettings(), fingerprint)
        assert start.config.to_dict() == ModelFolder.open(folder).config.to_dict()
        assert TextTokenizer.of(start.tokenizer()).template.length == 0
    assert caplog.text.count("This decoder stays causal") == 1


def test_a_packed_decoder_trains_as_the_padded_one_with_both_heads(tmp_path):
    folder = tiny_decoder(tmp_path / "qwen", "qwen3", start_token=None, head_dim=16)
    files = {"train_file": SAMPLE / "train.en.json", "train_translations": f"ja={SAMPLE}/train.ja.json"}
    common = files | {"head": "esp+xlrc", "validation_file": None, "max_steps": 3, "gradient_checkpointing": True}
    for name, changes in (("padded", {"packed_encoder": False}), ("packed", {"deepspeed": "zero3"})):
        fit(Settings(**quick_settings(folder, tmp_path / name, max_train_samples=8, **common, **changes)))
    assert logged(tmp_path / "packed") == pytest.approx(logged(tmp_path / "padded"), abs=1e-4)


def test_two_ranks_train_a_decoder_as_one_does(tmp_path):
    folder = tiny_decoder(tmp_path / "qwen", "qwen2")

    def settings(name, **changes):
        common = {"train_file": SAMPLE / "train.en.json", "validation_file": None, "max_steps": 3, "dropout": 0}
        return quick_settings(folder, tmp_path / name, **common, **changes)

    fit(Settings(**settings("one")))
    stages = {"zero2": {}, "zero3": {"gradient_checkpointing": True}}
    outcomes = run_jobs(tmp_path, {zero: job(settings(zero, deepspeed=zero, **own)) for zero, own in stages.items()})
    for zero, outcome in outcomes.items():
        assert_finished(outcome)
        for key in ("loss", "grad_norm"):
            assert logged(tmp_path / zero, key) == pytest.approx(logged(tmp_path / "one", key), rel=1e-3)


def test_the_fillers_of_a_graphs_bucket_change_no_loss(tmp_path):
    model, rng = started(tiny_decoder(tmp_path), fused=True), np.random.default_rng(0)
    windows = [random_window(rng, length) for length in (9, 3, 40)]
    (piece,) = Ladder.plan([windows], pack, languages=0, longest=64, max_segments=8).pieces(windows)
    torch.testing.assert_close(model(piece.batch).terms["span"][:3], model(pack(windows)).terms["span"])


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "gemma2", "phi3", "qwen3_moe"])
@torch.no_grad()
def test_another_decoder_reads_in_both_directions_on_the_padded_path(tmp_path, kind):
    tiny_model(tmp_path, kind, tiny_tokenizer("roberta"), AutoModel)
    encoder, rng = started(tmp_path).eval().encoder, np.random.default_rng(0)
    window, longer = (replace(own, ids=own.ids % 200) for own in (random_window(rng, 9), random_window(rng, 12)))
    alone = encoder(pack([window])).hidden
    torch.testing.assert_close(encoder(pack([window, longer])).hidden[:9], alone, atol=1e-4, rtol=1e-4)
    assert torch.equal(alone[0], alone[-1])
    window.ids[-1] += 1
    assert not torch.allclose(encoder(pack([window])).hidden[1], alone[1], atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("gpt_neo", "lets no token see a later one"), ("qwen3_next", "linear_attention layers"), ("bloom", "ALiBi")],
)
def test_a_decoder_that_cannot_read_in_both_directions_is_refused(tmp_path, kind, reason):
    tiny_model(tmp_path, kind, tiny_tokenizer("roberta"), AutoModel)
    with pytest.raises(UserError, match=f"{reason}.*--decoder_attention causal"):
        started(tmp_path)
    assert started(tmp_path, "causal").encoder.config.reads_end_token


def test_an_encoder_cannot_be_made_causal(tiny):
    with pytest.raises(UserError, match="bert is not one"):
        started(tiny, "causal")


@pytest.mark.full
@torch.no_grad()
def test_real_smollm2_equals_transformers_in_both_directions():
    folder, window = model_folder("HuggingFaceTB/SmolLM2-135M-Instruct"), random_window(np.random.default_rng(0), 24)
    reference = AutoModel.from_pretrained(folder, dtype=torch.float32)
    wanted = reference(torch.tensor(window.ids).long()[None], is_causal=False).last_hidden_state[0]
    torch.testing.assert_close(started(folder).encoder(pack([window])).hidden[1:], wanted[1:], atol=2e-3, rtol=2e-3)
