from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel

from mrc_ds import Reader, Settings, UserError, fit
from mrc_ds.data.batches import pack
from mrc_ds.encoders.decoders import is_decoder
from mrc_ds.encoders.layers import evenly_spaced
from mrc_ds.modeling.builder import ModelFolder, build_model
from mrc_ds.modeling.writer import named_weights, save_model
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.settings.groups import AnswerSettings, EncoderSettings, HeadSettings, WindowSettings
from mrc_ds.training.loop import Loop
from tests.support.files import SAMPLE, quick_settings, weights_bytes
from tests.support.models import random_window
from tests.support.readers import tiny_model, tiny_tokenizer

SPEC = ModelSpec(HeadSettings(head="span"), WindowSettings(max_seq_length=64), AnswerSettings())
SIX = {"num_hidden_layers": 6}
# Each with its list of layers. In the last three, layers differ by their number.
FAMILIES = {
    "bert": ("encoder.layer", SIX),
    "distilbert": ("transformer.layer", {"n_layers": 6}),
    "deberta-v2": ("encoder.layer", SIX),
    "modernbert": ("layers", SIX | {"local_attention": 4, "global_attn_every_n_layers": 4}),
    "qwen2": ("layers", SIX | {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 3}),
    "longformer": ("encoder.layer", SIX | {"attention_window": [4, 4, 8, 8, 16, 16], "sep_token_id": 199}),
}


@pytest.mark.parametrize("kind", FAMILIES)
@torch.no_grad()
def test_the_student_is_its_model_with_the_other_layers_skipped(tmp_path, kind):
    path, changes = FAMILIES[kind]
    deep = tiny_model(tmp_path / "deep", kind, tiny_tokenizer("roberta"), AutoModel, **changes)
    every_other = {"keep_layers": 3, "keep_layers_within": 1}
    causal = {"decoder_attention": "causal"} if is_decoder(deep.config) else {}
    start = ModelFolder.open(tmp_path / "deep", with_conventions=False).to_train(
        EncoderSettings(**every_other, **causal)
    )
    assert start.kept_layers == (0, 2, 4)
    for skipped in deep.get_submodule(path)[1::2]:
        skipped.register_forward_hook(
            lambda _, given, out: (given[0], *out[1:]) if isinstance(out, tuple) else given[0]
        )
    window = random_window(np.random.default_rng(0), 16)
    window.ids, window.types = window.ids % 190 + 5, 0 * window.types
    ids = torch.tensor(window.ids).long()[None]

    model = build_model(start, SPEC)[0].eval()
    save_model(tmp_path / "student", named_weights(model), SPEC, start, start.tokenizer(), "deep")
    for found in (model.encoder(pack([window])).hidden, AutoModel.from_pretrained(tmp_path / "student")(ids)[0][0]):
        first = 1 if causal else 0  # in a decoder's first place, the head is handed the end token
        torch.testing.assert_close(found[first:], deep(ids)[0][0, first:], atol=1e-4, rtol=1e-4)


def test_the_layers_are_spaced_over_the_lowest_three_quarters_unless_more_are_needed():
    def kept(layers, count, within=EncoderSettings.keep_layers_within):
        return evenly_spaced(SimpleNamespace(num_hidden_layers=layers), count, within)

    assert kept(12, 6) == (0, 1, 3, 4, 6, 7)
    assert kept(12, 6, 1) == (0, 2, 4, 6, 8, 10)
    assert kept(12, 6, 0.1) == (0, 1, 2, 3, 4, 5)
    assert kept(12, 11) == tuple(range(11))
    for layers in range(1, 65):
        for count in range(1, layers + 1):
            assert len({*kept(layers, count)} & {*range(layers)}) == count
            assert kept(layers, count, 1) == tuple(n * layers // count for n in range(count))  # as stored runs have


@pytest.mark.parametrize(
    ("kind", "count", "reason"),
    [
        ("bert", 3, "has only 2 layers"),
        ("bart", 1, "two stacks"),
        ("funnel", 1, "funnel"),
        ("diffllama", 1, "own numbers"),
    ],
)
def test_what_cannot_be_shortened_is_refused(tmp_path, kind, count, reason):
    tiny_model(tmp_path, kind, tiny_tokenizer("roberta"))
    with pytest.raises(UserError, match=reason):
        ModelFolder.open(tmp_path).to_train(EncoderSettings(keep_layers=count))


def stop_at_the_first_checkpoint(settings, monkeypatch):
    def save_and_stop(loop, save=Loop.save):
        save(loop)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "save", save_and_stop)
        fit(settings)


def shortened(folder, name, **changes):
    own = {"train_file": SAMPLE / "train.en.json", "validation_file": None, "max_train_samples": 4, "head": "span"}
    own |= {"keep_layers": 2, "max_steps": 3, "save_steps": 1}
    return Settings(**quick_settings(folder / "deep", folder / name, **own | changes))


def test_a_shortened_reader_keeps_its_span_layer_resumes_and_opens(tmp_path, monkeypatch):
    deep = tiny_model(tmp_path / "deep", "bert", tiny_tokenizer("bert"), num_hidden_layers=4)
    fit(shortened(tmp_path, "whole", head_learning_rate=0))
    stop_at_the_first_checkpoint(settings := shortened(tmp_path, "run", head_learning_rate=0), monkeypatch)
    with pytest.raises(UserError, match="--keep_layers: was 2, is now 3"):
        fit(replace(settings, keep_layers=3))
    fit(settings)
    assert weights_bytes(tmp_path / "run") == weights_bytes(tmp_path / "whole")
    assert torch.equal(load_file(tmp_path / "run/model/model.safetensors")["head.span.weight"], deep.qa_outputs.weight)
    assert len(Reader.from_pretrained(tmp_path / "run/model").model.encoder.layers) == 2
