"""Buckets, and graphs on the stand-in card."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

from mrc_ds import Settings
from mrc_ds.data.batches import pack
from mrc_ds.data.buckets import Ladder
from mrc_ds.data.windows.windower import Source, Window
from mrc_ds.system import ranks
from mrc_ds.training.objective import Objective
from mrc_ds.training.speedups.graphs import Replays
from mrc_ds.training.zero.config import load_zero
from mrc_ds.training.zero.engine import Engine
from tests.support.card.state import CARD, counts
from tests.support.files import XLRC, logged, quick_settings
from tests.support.launching import on_card, train_on_card
from tests.support.models import gradients, model_from, random_window, randomised

LANGUAGES = ("en", "ja")


def random_pass(rng, count, languages=()):
    lengths = rng.integers(3, 65, count).tolist()
    return [random_window(rng, length, [name for name in languages if rng.random() < 0.8]) for length in lengths]


def ladder_of(rng, packing, languages=(), count=4):
    sample = [random_pass(rng, count, languages) for _ in range(16)]
    return Ladder.plan(sample, packing, languages=len(languages), longest=64, max_segments=8)


def shapes(batch):
    return tree_map_only(torch.Tensor, lambda tensor: (tuple(tensor.shape), tensor.dtype), batch)


@pytest.mark.parametrize(("head", "languages"), [("esp", ()), ("esp+xlrc", LANGUAGES)])
def test_padding_to_buckets_changes_no_loss_and_no_gradient(tiny, head, languages):
    rng, model = np.random.default_rng(0), model_from(tiny, head, fused=True, languages=languages).double()
    randomised(model.head)
    ladder, parameters, cut = ladder_of(rng, model.pack, languages), list(model.parameters()), 0
    for windows in [random_pass(rng, 3), *(random_pass(rng, count, languages) for count in (1, 4, 4, 11))]:
        pieces = ladder.pieces(windows)
        cut += len(pieces) > 1
        found, wanted = (
            sum(Objective(model).losses(batch)["loss"] for _, batch in pieces),
            Objective(model).losses(model.pack(windows)),
        )
        torch.testing.assert_close(found, wanted["loss"])
        torch.testing.assert_close(gradients(found, parameters), gradients(wanted["loss"], parameters))
    assert cut


@pytest.mark.parametrize("seed", range(24))
def test_any_pass_takes_the_shapes_of_at_most_eight_buckets(seed):
    """Even one unlike all of the sample: of the longest windows, of the shortest, or of none."""
    rng = np.random.default_rng(seed)
    count, longest, most_segments = (int(rng.choice(values)) for values in ([1, 2, 7, 24], [6, 16, 512], [3, 128]))
    languages = ("ar", "de", "en", "ja")[: rng.integers(0, 5)]

    def window(length, shown):
        def tokens():
            return rng.integers(5, 1000, length).astype(np.int32), np.zeros(length, np.int8)

        cuts = np.unique(np.linspace(0, length, most_segments + 1).astype(int))
        return Window(0, *tokens(), cuts, sources=tuple(Source(language, *tokens()) for language in shown))

    def usual():
        return [window(int(rng.integers(1, longest + 1)), languages[: rng.integers(0, 5)]) for _ in range(count)]

    sizes = {"languages": len(languages), "longest": longest, "max_segments": most_segments}
    sample = [usual() for _ in range(8)]
    ladder = Ladder.plan(sample, lambda windows: pack(windows, languages), **sizes)
    assert len(ladder.buckets) <= 8
    assert [len(ladder.pieces(windows)) for windows in sample] == [1] * 8
    extremes = [[window(length, shown) for _ in range(count)] for length in (1, longest) for shown in ((), languages)]
    for windows in (usual(), [], *extremes):
        pieces = ladder.pieces(windows)
        assert sum(batch.weights.sum() for _, batch in pieces) == len(windows)
        for bucket, batch in pieces:
            assert shapes(batch) == shapes(ladder.blank(bucket))
            every = [batch.windows, batch.segments, *([batch.pairs.targets, batch.pairs.sources] if languages else [])]
            assert all(1 <= runs.offsets.diff().min() <= runs.offsets.diff().max() <= runs.longest for runs in every)


def test_the_fillers_are_few_on_windows_like_those_of_cmrc():
    rng = np.random.default_rng(0)
    passes = [[random_window(rng, int(n)) for n in rng.uniform(140, 720, 24).clip(max=512)] for _ in range(164)]
    ladder = Ladder.plan(passes[:64], pack, languages=0, longest=512, max_segments=128)
    padded = sum(bucket.targets.rows for windows in passes[64:] for bucket, _ in ladder.pieces(windows))
    assert padded < 1.04 * sum(window.tokens for windows in passes[64:] for window in windows)


# Without ESP, a translation that is both answered and read as a source is encoded only once.
@pytest.mark.parametrize("head", [pytest.param("esp+xlrc", marks=pytest.mark.full), "xlrc"])
def test_graphs_train_the_flagship_the_same_in_several_passes(tiny, trained, tmp_path, head):
    settings = XLRC | {"head": head, "xlrc_carry": True, "dropout": 0, "source_dropout": 0.3, "max_steps": 4}
    settings |= {"max_segments": 8, "max_eval_samples": 2, "eval_steps": 2}
    plain, graphs = trained(**settings), {"cuda_graphs": True, "per_device_train_batch_size": 3}
    outcome = train_on_card(quick_settings(tiny, tmp_path, **settings, **graphs))
    assert "CUDA graphs (by --cuda_graphs)" in outcome.log
    assert outcome.counts[0]["replays"] >= 4 * 3
    assert 1 < outcome.counts[0]["graphs"] <= 8
    for key in ("loss", "loss_translation", "grad_norm"):
        assert logged(tmp_path, key) == pytest.approx(logged(plain, key), rel=2e-4)


def norms_under_three_scales(tiny, tmp_path):
    """Without graphs and then with them, and how many graphs were captured."""
    ranks.join()
    settings, norms = Settings(precision="fp16", deepspeed="zero2"), []
    for paths in ((), ("graphs",)):
        torch.manual_seed(len(paths))  # so the heads agree only through the checkpoint
        rng, model = np.random.default_rng(0), model_from(tiny, "esp", fused=True)
        ladder = ladder_of(rng, model.pack)
        ladder = replace(ladder, buckets=ladder.buckets[-1:])
        with closing(
            Engine(Objective(model), load_zero(settings), settings, steps=10, passes=2, paths=paths)
        ) as engine:
            if paths:
                assert engine.capture(ladder)
                engine.load(tmp_path, "plain", universal=False, applied_steps=0, skipped_steps=0)
            else:
                engine.save(tmp_path, "plain")
            for scale in (2**30, 64, 1024):  # the first overflows
                engine._engine.optimizer.loss_scale = scale
                engine.step([(ladder.pieces if paths else model.pack)(random_pass(rng, 3)) for _ in range(2)], 6)
                norms.append(engine.grad_norm)
    return norms, counts["graphs"]


def test_in_fp16_graphs_follow_the_loss_scale_and_are_captured_once(tiny, tmp_path):
    norms, graphs = on_card(norms_under_three_scales, tiny, tmp_path)
    assert norms[0] is norms[3] is None
    assert norms[4:] == pytest.approx(norms[1:3], rel=1e-2)
    assert graphs == 1


def gradients_after_the_weights_have_moved(tiny):
    """From graphs that were told the wrong scale, and from a plain pass."""
    rng, model = np.random.default_rng(0), model_from(tiny, "esp", fused=True).to(CARD)
    ladder, windows, parameters = ladder_of(rng, model.pack), random_pass(rng, 4), list(model.parameters())
    replays = Replays(Objective(model), ladder)
    for parameter in parameters:
        parameter.data = parameter.data * 1.5
    found = gradients(3 * replays.losses(ladder.pieces(windows), 8.0)["loss"], parameters)
    wanted = gradients(3 * Objective(model).losses(model.pack(windows).to(CARD))["loss"], parameters)
    return [[gradient.cpu().numpy() for gradient in own] for own in (found, wanted)]


def test_graphs_follow_weights_that_move_and_a_scale_that_was_foretold_wrongly(tiny):
    torch.testing.assert_close(*on_card(gradients_after_the_weights_have_moved, tiny), atol=1e-4, rtol=1e-3)


def test_a_run_goes_on_without_graphs_that_cannot_be_had(tiny, trained, tmp_path, caplog):
    short = {"dropout": 0, "max_steps": 3, "max_eval_samples": 2, "cuda_graphs": True}
    plain = trained(**short)
    assert "--cuda_graphs is off, as there is no GPU" in caplog.text
    outcome = train_on_card(quick_settings(tiny, tmp_path, **short), fast_paths_are=[{"graphs": "raise"}])
    assert "CUDA graphs are off, as they could not be captured: an illegal memory access" in outcome.log
    assert logged(tmp_path) == pytest.approx(logged(plain), abs=1e-4)
