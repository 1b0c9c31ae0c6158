import numpy as np
import pytest
import torch
from transformers import AutoModel

from mrc_ds.data.batches import pack
from mrc_ds.modeling.saving import named_weights
from mrc_ds.system.hub import model_folder
from tests.support.models import model_from, random_window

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
    rng = np.random.default_rng(0)
    windows = [random_window(rng, length) for length in (9, 33, 3, 20, 140)]
    model = model_from(encoders(kind), fused=fused).double().train()
    reference = AutoModel.from_pretrained(encoders(kind)).double().eval()
    assert model.encoder.packed == (kind in PACKED)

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
