"""The checks that `mrc-ds prove` and the trial make of a card, on the stand-in."""

import pytest
import torch

from mrc_ds import Settings
from mrc_ds.proving import checks
from mrc_ds.proving.workloads import Options
from mrc_ds.training import plan
from mrc_ds.training.speedups import bench
from mrc_ds.training.speedups.trial import Trial
from tests.support.card.state import CARD
from tests.support.decoders import tiny_decoder
from tests.support.files import quick_settings
from tests.support.launching import on_card, train_on_card


def results_of_the_operators():
    return [row.result for row in checks.attention_rows(None)]


def result_of_a_run_with_graphs(shape, model, options):
    checks.RUNS = {"graphs": checks.RUNS["graphs, ZeRO-2, three passes"]}
    (row,) = checks.run_rows("any", shape, model, options)
    return row


@pytest.mark.full
@pytest.mark.parametrize("card", [75, 80])
def test_attention_passes_its_checks_unless_it_is_wrong(card):
    assert set(on_card(results_of_the_operators, card=card)) == {"pass"}
    assert on_card(results_of_the_operators, card=card, fast_paths_are=[{"attention": "wrong"}])[0] == "fail"


@pytest.mark.full
@pytest.mark.parametrize(("shape", "changes"), [("tiny", {}), ("tiny-decoder", {}), ("tiny-decoder", {"lora_rank": 4})])
@pytest.mark.parametrize(("fault", "wanted"), [(None, "pass"), ("wrong", "fail")])
def test_a_run_passes_its_check_unless_its_graphs_are_wrong(tiny, tmp_path, shape, changes, fault, wanted):
    given = shape, {"head": "esp", **changes}, Options(tiny, None, None, tmp_path, tmp_path)
    row = on_card(result_of_a_run_with_graphs, *given, fast_paths_are=[{"graphs": fault}])
    assert row.result == wanted, row


def how_the_trial_builds(model):
    """The most weights that lie on the host at once, as a share of all, and the attention that it would check."""
    trial = Trial(model, False, plan.spec_for(Settings(), None), True, None, False, False, 1, CARD, [], 0, ())
    moving_to, loaded, on_host = bench.moving_to, [], []

    def watched(*where):
        def place(module):
            loaded.extend(module.parameters(recurse=False))
            on_host.append(sum(weight.numel() for weight in loaded if weight.is_cpu))
            moving_to(*where)(module)

        return place

    bench.moving_to, folder = watched, bench._folder(trial)
    built = bench._model(folder, trial)
    assert {(weight.device, weight.dtype) for weight in built.parameters()} == {(CARD, torch.float32)}
    return max(on_host) / sum(weight.numel() for weight in loaded), bench._attention_cases(built, folder.config)


def test_the_trial_holds_one_part_on_the_host_and_knows_the_width_of_a_head(tmp_path):
    qwen3 = tiny_decoder(tmp_path / "qwen3", "qwen3", head_dim=256, num_hidden_layers=4)
    share_on_host, cases = on_card(how_the_trial_builds, qwen3)
    assert share_on_host < 1 / 4
    assert cases == [(4, 256, None), (4, 256, 64), (4, 8, None)]  # the encoder's, and then ESP's
    settings = quick_settings(qwen3, tmp_path / "run", max_steps=1, validation_file=None, precision="bf16")
    assert "Attention: fused (efficient)" in train_on_card(settings).log  # a width of 8 would have taken flash
