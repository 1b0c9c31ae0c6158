from itertools import pairwise, product

import numpy as np
import pytest
import torch
from torch.nn import functional

from mrc_ds.data.batches import pack
from mrc_ds.training.objective import Objective
from tests.support.models import gradients, model_from, random_window, randomised


def literal_block(block, x, y, heads):
    query = block.query(x)
    key, value = block.key_value(y).chunk(2, dim=1)
    read = [
        torch.softmax(q @ k.T / q.shape[1] ** 0.5, dim=1) @ v
        for q, k, v in zip(*(part.chunk(heads, dim=1) for part in (query, key, value)), strict=True)
    ]
    return block.norm(x + functional.gelu(block.linear(block.output(torch.cat(read, dim=1)))))


def literal_loss(logits, start, end):
    return -(logits[:, 0].log_softmax(0)[start] + logits[:, 1].log_softmax(0)[end]) / 2


def literal_esp(head, hidden, window, alpha, beta):
    """The equations, for one window."""
    esp, bounds = head.esp, list(pairwise(window.segments))
    sentences = torch.stack([hidden[first:last].mean(0) for first, last in bounds])
    if esp.ssl:
        sentences = literal_block(esp.ssl, sentences, sentences, 2)
    labels = [next(i for i, (a, b) in enumerate(bounds) if a <= token < b) for token in (window.start, window.end)]
    sentence_loss = literal_loss(esp.sentence(sentences), *labels)
    if esp.fcl:
        hidden = alpha * hidden + (1 - alpha) * literal_block(esp.fcl, hidden, sentences, 2)
    logits = head.span(hidden)
    return logits, beta * literal_loss(logits, window.start, window.end) + (1 - beta) * sentence_loss


@pytest.mark.parametrize(("ssl", "fcl", "spe"), list(product([True, False], repeat=3)))
def test_esp_equals_the_equations(tiny, ssl, fcl, spe):
    rng = np.random.default_rng(0)
    windows = [random_window(rng, length) for length in (12, 40, 3, 25)]
    model = model_from(tiny, "esp", esp_ssl=ssl, esp_fcl=fcl, esp_spe=spe, esp_alpha=0.3, esp_beta=0.7).double()
    positions = getattr(model, "spe", None)
    assert [part is not None for part in (model.head.esp.ssl, model.head.esp.fcl, positions)] == [ssl, fcl, spe]
    randomised(torch.nn.ModuleList(filter(None, [model.head, positions])))
    alone = [pack([window]) for window in windows]
    states = [model.encoder(batch, model.added_embeddings(batch)).hidden for batch in alone]
    logits, losses = zip(
        *(literal_esp(model.head, *pair, 0.3, 0.7) for pair in zip(states, windows, strict=True)), strict=True
    )

    output, parameters = model(pack(windows)), list(model.parameters())
    loss = Objective(model).losses(pack(windows))["loss"]
    torch.testing.assert_close(output.logits, torch.cat(logits))  # so no window depends on its neighbours
    torch.testing.assert_close(loss, sum(losses))
    torch.testing.assert_close(gradients(loss, parameters), gradients(sum(losses), parameters))


def test_the_kind_classifier_reads_cls_and_adds_its_loss(tiny):
    rng = np.random.default_rng(0)
    windows = [random_window(rng, length) for length in (12, 9, 20)]
    for window, kind in zip(windows, (1, 3, 0), strict=True):
        window.kind = kind
    model = model_from(tiny, yes_no=True).double()
    batch = model.pack(windows)
    wanted = functional.cross_entropy(
        model.verdict(model.encoder(batch).hidden[[0, 12, 21]]), torch.tensor([1, 3, 0]), reduction="sum"
    )
    losses = Objective(model).losses(batch)
    torch.testing.assert_close(losses["loss"], losses["loss_span"] + wanted)
