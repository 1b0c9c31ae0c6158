import pytest
import torch

from mrc_ds import Settings, fit
from mrc_ds.modeling.model import Model
from mrc_ds.training.techniques.contract import Technique
from tests.support.files import logged, quick_settings


class FirstTwo(Technique):
    def windows(self, windows):
        return windows[:2]


def test_the_speed_counts_the_tokens_that_are_read_once_a_technique_has_chosen_the_windows(tiny, tmp_path, monkeypatch):
    read, forward = [], Model.forward

    def watched(model, batch, *rest):
        if torch.is_grad_enabled():
            read.append(len(batch.ids))
        return forward(model, batch, *rest)

    monkeypatch.setattr(Model, "forward", watched)
    fit(Settings(**quick_settings(tiny, tmp_path, validation_file=None, techniques=(f"{__name__}:FirstTwo",))))

    speeds = zip(logged(tmp_path, "tokens_per_second"), logged(tmp_path, "windows_per_second"), strict=True)
    assert [7 * tokens / windows for tokens, windows in speeds] == pytest.approx(read)  # the data has 7 for a step
