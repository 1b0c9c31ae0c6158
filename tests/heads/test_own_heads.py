"""Users' heads get the same contract as those that ship."""

import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mrc_ds import Reader, Settings, UserError, fit
from mrc_ds.settings.head import HeadSettings
from tests.support.files import ROOT, XLRC, as_flags, logged, quick_settings, read_json, weights_bytes

OWN = """
from dataclasses import dataclass
from mrc_ds.heads.span import SpanHead
from mrc_ds.settings.schema import Group, setting

@dataclass(frozen=True, kw_only=True)
class SharpSettings(Group):
    sharpness: float = setting(2.0, "What the tokens are multiplied by.", above=0)
    flipped: bool = setting(False, "Change their sign too.")

class SharpHead(SpanHead):
    settings_group = SharpSettings

    def __init__(self, config):
        super().__init__(config)
        own = config.settings.part(SharpSettings)
        self.factor = -own.sharpness if own.flipped else own.sharpness

    def refine(self, features, batch):
        super().refine(features, batch)
        features.tokens = features.tokens * self.factor
"""


@pytest.fixture(autouse=True)
def _in_the_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def test_copies_of_the_shipped_heads_train_to_the_same_bits(trained, tiny, tmp_path, cli):
    for name in ("esp", "xlrc"):
        shutil.copy(ROOT / f"mrc_ds/heads/{name}.py", tmp_path / f"my_{name}.py")
    for head, copy, changes in (
        ("esp", "my_esp:ESPHead", {"esp_beta": 0.6, "esp_ssl": False}),
        ("xlrc", "my_xlrc:XLRCHead", XLRC | {"xlrc_scale": "sqrt"}),
        ("esp+xlrc", "my_esp:ESPHead+my_xlrc:XLRCHead", XLRC),
    ):
        cli("train", *as_flags(quick_settings(tiny, head, **changes | {"head": copy})))
        shipped = trained(**changes | {"head": head})
        assert logged(head) == logged(shipped)
        assert weights_bytes(head) == weights_bytes(shipped)
        assert read_json(f"{head}/metrics.json") == read_json(shipped / "metrics.json")


def test_a_heads_own_settings_are_flags_and_keys_and_are_stored(tiny, tmp_path, cli):
    (tmp_path / "sharp.py").write_text(OWN)
    flags = as_flags(quick_settings(tiny, "run", head="esp+sharp:SharpHead", max_steps=1))
    assert "Did you mean --sharpness?" in cli("train", *flags, "--sharpnes", 3, status=2)
    assert "--sharpness must be above 0" in cli("train", *flags, "--sharpness", 0, status=2)
    cli("train", *flags, "--flipped", "--sharpness", 3)
    assert Reader.from_pretrained("run/model").model.head.factor == -3
    assert "loss_sentence" in read_json("run/log.jsonl")
    assert "--sharpness: was 3.0, is now 4.0" in cli("train", "--config", "run/run.yaml", "--sharpness", 4, status=2)
    (tmp_path / "r.yaml").write_text("extends: demo_chain\nsettings: {head: 'sharp:SharpHead', sharpness: 5}")
    cli("chain", "r.yaml", "--dry_run", "--chinese.flipped")
    assert "Did you mean --flipped?" in cli("chain", "r.yaml", "--dry_run", "--chinese.fliped", status=2)


def test_a_heads_settings_are_read_like_any_other():
    settings = Settings(head="esp+xlrc", esp_alpha="0.3")
    assert (settings.esp_alpha, settings.esp_beta, settings.part(HeadSettings).esp_alpha) == (0.3, 0.8, 0.3)
    with pytest.raises(UserError, match="Did you mean esp_alpha"):
        Settings(esp_alhpa=0.3)


def test_nothing_outside_the_heads_and_encoders_names_their_parts():
    parts = {
        "heads": r"has_(esp|xlrc)|\besp_(alpha|beta|ssl|fcl|spe)|xlrc_(form|scale)|\b(spe|ssl|fcl)\b|head\.(esp|xlrc)"
        r"|loss_sentence|segment_logits|self_attended",
        "encoders": r"(Packed|Padded|Bert)Encoder",
    }
    for file in set((ROOT / "mrc_ds").rglob("*.py")) - {ROOT / "mrc_ds/runs/migrations.py"}:  # which knows the past
        for home, names in parts.items():
            assert file.parent.name == home or not re.search(names, file.read_text()), file
        assert not re.search(r"\.forward = ", file.read_text()), file


def test_loading_in_threads_disturbs_nobody(trained):
    folder, packings = trained() / "model", [True, False] * 8
    wanted = Reader.from_pretrained(folder).answer("哪里？", "在河边。").text

    def load(packed):
        return Reader.from_pretrained(folder, packed_encoder=packed).answer("哪里？", "在河边。").text

    load(False)  # transformers imports its models on first use
    with ThreadPoolExecutor(4) as pool:
        loads, own = [pool.submit(load, packed) for packed in packings], set()
        while not all(future.done() for future in loads):
            own.add(torch.nn.Linear(2, 2).weight.device.type)
    assert ([future.result() for future in loads], own) == ([wanted] * 16, {"cpu"})


def test_fit_leaves_the_allocator_alone(tiny, monkeypatch, cli):
    calls = []
    monkeypatch.setattr("mrc_ds.system.memory.reuse_freed_tensors", lambda: calls.append(1))
    settings = quick_settings(tiny, "run", max_steps=1)
    fit(Settings(**settings))
    assert not calls
    cli("train", *as_flags(settings))
    assert calls


@pytest.mark.parametrize(("place", "module"), [(".", "given.model.came"), ("given/model", "came"), (".", "given.came")])
def test_a_folder_runs_none_of_its_own_code_unless_trusted(trained, tmp_path, monkeypatch, place, module):
    model = shutil.copytree(trained(head="span"), tmp_path / "given") / "model"
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()\nfrom mrc_ds.heads.span import SpanHead"
    (tmp_path / place / f"{module.replace('.', '/')}.py").write_text(code)
    config = read_json(model / "config.json")
    config["mrc_ds"]["head"]["head"] = f"{module}:SpanHead"
    (model / "config.json").write_text(json.dumps(config))
    monkeypatch.chdir(tmp_path / place)
    with pytest.raises(UserError, match=r"would run .*came\.py.*--trust_remote_code"):
        Reader.from_pretrained(model)
    assert not (tmp_path / "ran").exists()
    Reader.from_pretrained(model, trust_remote_code=True)
    assert (tmp_path / "ran").exists()
    for name in [name for name in sys.modules if name.split(".")[0] in ("given", "came")]:
        del sys.modules[name]
