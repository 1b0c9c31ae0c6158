import numpy as np
import pytest
import torch
from transformers import AutoModel

from mrc_ds import Settings, fit
from mrc_ds.data.batches import pack
from mrc_ds.modeling.writer import named_weights
from mrc_ds.system.hub import model_folder
from tests.support.files import SAMPLE, logged, quick_settings
from tests.support.models import MODERNBERT, model_from, random_window
from tests.support.readers import tiny_model, tiny_tokenizer

PACKED = ["bert", "roberta", "xlm-roberta", "electra", "distilbert", "modernbert"]
PADDED = ["albert", "deberta-v2", "xlm-roberta-xl"]


def reference_states(reference, windows):
    """The transformers model, one window at a time."""
    typed = getattr(reference.config, "type_vocab_size", 0) > 1
    states = []
    for window in windows:
        types = {"token_type_ids": torch.tensor(window.types).long()[None]} if typed else {}
        states.append(reference(input_ids=torch.tensor(window.ids).long()[None], **types).last_hidden_state[0])
    return torch.cat(states)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", PACKED + PADDED)
def test_the_encoder_equals_transformers_in_outputs_and_gradients(encoders, kind, fused):
    assert_equals_transformers(encoders(kind), fused=fused, packed=kind in PACKED)


def assert_equals_transformers(folder, *, fused, packed):
    rng = np.random.default_rng(0)
    windows = [random_window(rng, length) for length in (9, 33, 3, 20, 140)]
    model = model_from(folder, fused=fused).double().train()
    reference = AutoModel.from_pretrained(folder).double().eval()
    assert model.encoder.packed == packed

    found, wanted = model.encoder(pack(windows)).hidden, reference_states(reference, windows)
    torch.testing.assert_close(found, wanted, atol=1e-6, rtol=1e-6)
    direction = torch.randn_like(found)
    (found * direction).sum().backward()
    (wanted * direction).sum().backward()
    ours = named_weights(model, lambda parameter: parameter.grad)
    theirs = {name: p.grad.float() for name, p in reference.named_parameters() if p.grad is not None}
    assert len(theirs) > 20
    torch.testing.assert_close({name: ours[name] for name in theirs}, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-chinese", pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.full)]
)
@torch.no_grad()
def test_hub_weights_load(name):
    rng = np.random.default_rng(0)
    windows, folder = [random_window(rng, length) for length in (12, 30)], model_folder(name)
    found = model_from(folder, fused=True).eval().encoder(pack(windows)).hidden
    torch.testing.assert_close(
        found, reference_states(AutoModel.from_pretrained(folder), windows), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("kind", ["bert", "electra", "albert", "deberta-v2", "modernbert"])
@torch.no_grad()
def test_spe_starts_at_zero_and_enters_before_the_norm(encoders, kind):
    window = random_window(np.random.default_rng(0), 17)
    model, batch = model_from(encoders(kind), "esp").eval(), pack([window])
    torch.testing.assert_close(model.encoder(batch, model.added_embeddings(batch)).hidden, model.encoder(batch).hidden)
    model.spe.weight.normal_()
    reference = AutoModel.from_pretrained(encoders(kind))
    numbers = torch.tensor(np.searchsorted(window.segments, np.arange(17), "right") - 1)
    embedded = reference.get_input_embeddings()(batch.ids) + model.spe.weight[numbers]
    types = {"token_type_ids": batch.types[None]} if getattr(reference.config, "type_vocab_size", 0) else {}
    wanted = reference(inputs_embeds=embedded[None], **types).last_hidden_state[0]
    torch.testing.assert_close(model.encoder(batch, model.added_embeddings(batch)).hidden, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.full
def test_real_modernbert_equals_transformers_in_outputs_and_gradients():
    rng, folder = np.random.default_rng(0), model_folder(MODERNBERT)
    windows = [
        random_window(rng, length) for length in (9, 140)
    ]  # the second is longer than the local attention's reach
    model, reference = model_from(folder, fused=True), AutoModel.from_pretrained(folder)
    found, wanted = model.encoder(pack(windows)).hidden, reference_states(reference, windows)
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)
    direction = torch.randn_like(found)
    for states in (found, wanted):
        (states * direction).sum().backward()
    ours = named_weights(model, lambda parameter: parameter.grad)
    for name, parameter in reference.named_parameters():
        assert (ours[name] - parameter.grad).norm() < 1e-3 * parameter.grad.norm(), name


@torch.no_grad()
@pytest.mark.parametrize(("packed", "length"), [(True, 8192), (False, 3000)])
def test_rotary_positions_stay_exact_far_into_a_window_in_half_precision(encoders, packed, length):
    folder, windows = encoders("modernbert", initializer_range=0.3), [random_window(np.random.default_rng(0), length)]
    model = (
        model_from(folder, packed=packed).eval().bfloat16().float()
    )  # the weights are rounded, the angles must not be
    wanted = reference_states(AutoModel.from_pretrained(folder, dtype=torch.bfloat16).float(), windows)
    torch.testing.assert_close(model.encoder(pack(windows)).hidden, wanted, atol=2e-3, rtol=2e-3)


@torch.no_grad()
@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_the_middle_layer_is_that_of_transformers(encoders, kind):
    window, folder = random_window(np.random.default_rng(0), 17), encoders(kind, num_hidden_layers=12)
    types = {"token_type_ids": torch.tensor(window.types).long()[None]} if kind == "bert" else {}
    output = AutoModel.from_pretrained(folder)(
        torch.tensor(window.ids).long()[None], **types, output_hidden_states=True
    )
    for packed in (True, False):
        encoder = model_from(folder, packed=packed).eval().encoder
        for found in (encoder.middle(pack([window])), encoder(pack([window]), None, True).middle):
            torch.testing.assert_close(found, output.hidden_states[8][0], atol=1e-4, rtol=1e-4)


def test_packed_modernbert_trains_as_the_padded_one_with_both_heads(encoders, tmp_path):
    files = {"train_file": SAMPLE / "train.en.json", "train_translations": f"ja={SAMPLE}/train.ja.json"}
    common = files | {"head": "esp+xlrc", "validation_file": None, "max_steps": 4, "gradient_checkpointing": True}
    for name, changes in (("padded", {"packed_encoder": False}), ("packed", {"deepspeed": "zero3"})):
        fit(Settings(**quick_settings(encoders("modernbert"), tmp_path / name, **common, **changes)))
    assert logged(tmp_path / "packed") == pytest.approx(logged(tmp_path / "padded"), abs=1e-4)


@pytest.mark.parametrize("has_tasks", [False, True])
def test_packed_ernie_equals_transformers_in_outputs_and_gradients(tmp_path, has_tasks):
    changes = {"use_task_id": has_tasks, "type_vocab_size": 4, "hidden_act": "relu", "vocab_size": 1000}
    tiny_model(tmp_path, "ernie", tiny_tokenizer("bert"), AutoModel, **changes)
    assert_equals_transformers(tmp_path, fused=True, packed=True)
