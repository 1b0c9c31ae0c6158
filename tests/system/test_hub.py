import sys

import pytest
from huggingface_hub.utils import are_progress_bars_disabled

from mrc_ds.system.errors import UserError
from mrc_ds.system.hub import model_folder
from tests.support.hub import mock_hub


def repository(folder, config, *names):
    folder.mkdir()
    for name in ("config.json", *names):
        (folder / name).write_text(config if name == "config.json" else name)
    return folder


def test_only_a_graph_of_ours_is_downloaded(tmp_path, monkeypatch):
    revisions = {
        "main": repository(tmp_path / "ours", '{"mrc_ds": {}}', "model.onnx", "model.onnx.data"),
        "theirs": repository(tmp_path / "theirs", "{}", "model.onnx"),
        "both": repository(tmp_path / "both", "{}", "model.onnx", "model.safetensors"),
    }
    with mock_hub(monkeypatch, tmp_path / "cache", revisions) as asked, monkeypatch.context() as patch:
        with pytest.raises(UserError, match="no PyTorch weights"):
            model_folder("team/reader", "theirs")
        assert (model_folder("team/reader", "both") / "model.safetensors").exists()
        assert "model.onnx" not in asked
        folder = model_folder("team/reader")
        assert {path.name for path in folder.iterdir()} == {"config.json", "model.onnx", "model.onnx.data"}
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert model_folder("team/reader") == folder


def test_the_card_comes_along_but_a_cache_without_it_opens_offline(tmp_path, monkeypatch):
    revisions = {"main": repository(tmp_path / "model", "{}", "model.safetensors", "README.md")}
    with mock_hub(monkeypatch, tmp_path / "cache", revisions), monkeypatch.context() as patch:
        folder = model_folder("team/reader")
        (folder / "README.md").unlink()
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert model_folder("team/reader") == folder
        (folder / "config.json").unlink()
        with pytest.raises(UserError, match="incomplete"):
            model_folder("team/reader")


def test_no_progress_bar_reaches_a_log_file(tmp_path, monkeypatch, capfd):
    """Even where the Hub's client was loaded before we could tell it so, as in a user's own script."""
    monkeypatch.setattr(sys.modules[are_progress_bars_disabled.__module__], "HF_HUB_DISABLE_PROGRESS_BARS", None)
    monkeypatch.setattr(sys.modules[are_progress_bars_disabled.__module__], "progress_bar_states", {})
    assert not are_progress_bars_disabled()
    with mock_hub(monkeypatch, tmp_path / "cache", {"main": repository(tmp_path / "m", "{}", "model.safetensors")}):
        assert model_folder("team/reader") == model_folder("team/reader")
    assert capfd.readouterr().err == ""
