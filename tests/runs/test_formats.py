"""What users store. A change that fails here needs a new version and a migration, not a new list."""

import re

from safetensors import safe_open

from mrc_ds.modeling.fused import layout_of
from tests.support.files import XLRC, read_json
from tests.support.models import model_from

BLOCK = ["query", "key_value", "output", "linear", "norm"]
HEAD = ["span", *(f"esp.{block}.{part}" for block in ("ssl", "fcl") for part in BLOCK), "esp.sentence"]


def test_the_model_folder(trained):
    model = trained(**XLRC) / "model"
    with safe_open(model / "model.safetensors", "pt") as file:
        ours = {name for name in list(file.keys()) if not re.match(r"(embeddings|encoder)\.", name)}
    xlrc = ["bias", "norm.weight", "norm.bias", "span.weight", "blocks.from_en.weight", "blocks.from_ja.weight"]
    assert ours == {
        "spe.weight",
        *(f"head.{m}.{k}" for m in HEAD for k in ("weight", "bias")),
        *(f"head.xlrc.{n}" for n in xlrc),
    }
    stored = read_json(model / "config.json")["mrc_ds"]
    assert set(stored.pop("calibration")) == {"bias", "score", "lead", "log_share", "overlap", "other_script"}
    assert set(stored) == {"head", "windows", "answers", "languages", "abstains", "yes_no", "precision", "tuned_on"}


def test_the_order_of_the_weights_inside_a_checkpoints_parameters(tiny):
    layout = layout_of(model_from(tiny, "esp+xlrc", languages=("en", "ja"), yes_no=True, fused=True))
    found = {
        name: [slot.name.rpartition(".")[0].removeprefix(name.rpartition(".")[0] + ".") for slot in slots]
        for name, slots in layout.items()
    }
    fused = [
        f"{module}.{group}"
        for module in ("encoder.embeddings", "encoder.layers.0", "encoder.layers.1")
        for group in ("matrices", "vectors")
    ]
    assert list(found) == [
        "encoder.words.weight",
        *fused,
        "spe.weight",
        "head.matrices",
        "head.vectors",
        "verdict.weight",
        "verdict.bias",
    ]
    assert found["encoder.embeddings.matrices"] == ["positions", "types"]
    assert found["encoder.layers.0.matrices"] == ["qkv", "rest.attended", "rest.up", "rest.down"]
    rest = ["attended", "attended_norm", "up", "down", "norm"]
    assert list(dict.fromkeys(found["encoder.layers.0.vectors"])) == ["qkv", *(f"rest.{name}" for name in rest)]
    xlrc = ["xlrc.blocks.from_en", "xlrc.blocks.from_ja", "xlrc.span"]
    assert found["head.matrices"] == [name for name in HEAD if not name.endswith("norm")] + xlrc
    assert list(dict.fromkeys(found["head.vectors"])) == [*HEAD, "xlrc", "xlrc.norm"]


def test_the_run_folder_and_the_checkpoint(trained):
    run = trained(keep_checkpoints=True)
    assert set(read_json(run / "status.json")) == {
        "format_version",
        "state",
        "fingerprint",
        "step",
        "total_steps",
        "wandb_id",
        "cause",
    }
    checkpoint = read_json(run / "checkpoints/step-6/state.json")
    assert set(checkpoint) == {"format_version", "state", "ranks", "files", "digest"}
    state = {
        "fingerprint",
        "wandb_id",
        "step",
        "skipped_steps",
        "skipped_in_a_row",
        "evaluated_step",
        "best_step",
        "best_f1",
        "spec",
    }
    assert set(checkpoint["state"]) == state
    with safe_open(run / "logits.safetensors", "np") as file:
        assert set(file.keys()) == {
            "ids",
            "window_question",
            "window_offsets",
            "spans",
            "char_starts",
            "char_ends",
            "null",
            "kinds",
        }
        versions = [int(file.metadata()["format_version"]), checkpoint["format_version"]]
    versions += [
        read_json(run / name)["format_version"] for name in ("status.json", "metrics.json", "model/config.json")
    ]
    assert versions == [1, 2, 1, 1, 1]
    assert (run / "run.yaml").read_text().startswith("format_version: 1\n")
