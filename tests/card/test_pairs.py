"""Every pair of features trains together on the stand-in card, with the losses of a plain run in fp32 on a CPU."""

import json
from itertools import combinations, product

import covertable
import pytest

from mrc_ds.training.zero.config import config_path
from tests.support.decoders import tiny_decoder
from tests.support.files import TRAIN_TRANSLATIONS, logged, quick_settings
from tests.support.launching import train_on_card

FEATURES = {
    "head": ["span", "esp", "xlrc", "esp+xlrc"],
    "family": ["bert", "distilbert", "ernie", "modernbert", "qwen3", "padded"],
    "technique": ["none", "lora", "teacher", "translations", "average", "adversarial"],
    "zero": [0, 1, 2, 3],
    "offload": [False, True],
    "precision": ["fp32", "fp16", "bf16"],
    "card": [75, 80],
    "graphs": [False, True],
    "ranks": [1, 2],
    "checkpointing": [False, True],
}
# What cannot be had together. A run would refuse it, or go on without graphs, and then test nothing of them.
APART = [
    {"zero": 0, "offload": True},
    {"precision": "bf16", "card": 75},
    *(
        {"graphs": True, name: value}
        for name, value in [("zero", 3), ("family", "padded"), ("technique", "adversarial")]
    ),
    *({"graphs": True, name: True} for name in ("offload", "checkpointing")),
]
# How far a step's loss and its gradient's norm may be from the plain run's, as shares of those.
TOLERANCES = {"fp32": (2e-4, 2e-3), "fp16": (3e-3, 2e-2), "bf16": (2e-2, 8e-2)}


def is_possible(row):
    return not any(pair.items() <= row.items() for pair in APART)


def not_both(pair):
    unequal = [{"operator": "ne", "left": name, "value": value} for name, value in pair.items()]
    return {"operator": "or", "conditions": unequal}


TABLE = covertable.make(FEATURES, salt="mrc-ds", constraints=list(map(not_both, APART)))


def each_value_once(table):
    """A few rows that still have every value of every feature."""
    chosen, missing = [], {item for row in table for item in row.items()}
    while missing:
        chosen.append(max(table, key=lambda row: len(missing & row.items())))
        missing -= chosen[-1].items()
    return chosen


def case(row):
    words = (name if row[name] is True else f"{name}={row[name]}" for name in FEATURES if row[name] is not False)
    return pytest.param(row, id="-".join(words), marks=() if row in each_value_once(TABLE) else pytest.mark.full)


def test_the_table_has_every_pair_that_can_be_had():
    assert all(map(is_possible, TABLE))
    for names in combinations(FEATURES, 2):
        for values in product(*map(FEATURES.get, names)):
            pair = dict(zip(names, values, strict=True))
            assert any(pair.items() <= row.items() for row in TABLE) == is_possible(pair), pair


@pytest.fixture(scope="module")
def families(encoders, tmp_path_factory):
    qwen3 = tiny_decoder(tmp_path_factory.mktemp("qwen3"), "qwen3", head_dim=16)  # wider than its width over its heads

    def folder(family):
        kind = "deberta-v2" if family == "padded" else family
        return qwen3 if kind == "qwen3" else encoders(kind, small=kind != "modernbert")

    return folder


@pytest.mark.parametrize("row", map(case, TABLE))
def test_features_train_together(row, families, trained, tmp_path):
    model = {
        "model_name_or_path": str(families(row["family"])),
        "head": row["head"],
        "train_translations": TRAIN_TRANSLATIONS,
        "dropout": 0,
        "max_steps": 3,
        "max_segments": 8,
        "max_train_samples": 8,
        "max_eval_samples": 2,
        "warmup_ratio": 0,
        "learning_rate": 1e-3,
    }
    if row["technique"] == "teacher":
        model["teacher"] = str(trained(head="span") / "model")
    model |= {
        "lora": {"lora_rank": 4},
        "translations": {"xlrc_carry": True},
        "average": {"ema_decay": 0.5, "eval_steps": 1},
        "adversarial": {"adversarial_epsilon": 0.1},
    }.get(row["technique"], {})

    zero = json.loads(config_path(f"zero{row['zero']}{'_offload' * row['offload']}").read_text())
    zero["fp16"]["initial_scale_power"] = 8  # so that no step is skipped while the scale settles
    (tmp_path / "zero.json").write_text(json.dumps(zero))
    machine = {"deepspeed": tmp_path / "zero.json", "precision": row["precision"], "per_device_train_batch_size": 3}
    machine |= {"cuda_graphs": row["graphs"], "gradient_checkpointing": row["checkpointing"]}
    run = tmp_path / "run"
    outcome = train_on_card(quick_settings(None, run, **model, **machine), ranks=row["ranks"], card=row["card"])

    assert f"{row['ranks']} × cuda, {row['precision']}" in outcome.log
    assert " off, as " not in outcome.log
    assert " cannot be used " not in outcome.log
    for counts in outcome.counts:
        assert bool(counts["replays"]) == row["graphs"]
        assert bool(counts["pooling"]) == ("esp" in row["head"])
    plain = trained(**model)
    for key, tolerance in zip(("loss", "grad_norm"), TOLERANCES[row["precision"]], strict=True):
        assert logged(run, key) == pytest.approx(logged(plain, key), rel=tolerance)
    assert (run / "metrics.json").exists()
