"""What the files of earlier releases mean today. Everything else is written for today's files."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from mrc_ds.system.cache import cache_root
from mrc_ds.system.files import file_digest, value_digest

Stored = Mapping[str, Any]

# A run or a model that does not name these was made before they existed, and so with these values.
_BEFORE_THE_SETTING = {"xlrc_form": "published", "segment_by_script": False}
# These chose among versions of our own rules, of which only the last is left.
_GONE = ("label_rules", "input_rules")
# The first types that ran packed. A checkpoint that does not say whether it is packed is so only if it has one of them.
FIRST_PACKED = ("bert", "roberta", "xlm-roberta", "camembert", "electra")


def group_of_model(stored: Stored, names: Mapping[str, Any]) -> dict[str, Any]:
    """A group of settings in a model's `config.json`. `names` are those that belong to the group."""
    return {name: value for name, value in _BEFORE_THE_SETTING.items() if name in names} | dict(stored)


def is_earlier_run(choices: Stored) -> bool:
    """`choices` are a run's fingerprint or its `run.yaml`, here and below."""
    return bool(choices) and "validation_seed" not in choices


def settings_of_run(choices: Stored) -> dict[str, Any]:
    """The settings of a `run.yaml`, with which a new run can be started."""
    if not is_earlier_run(choices):
        return dict(choices)
    values = _BEFORE_THE_SETTING | {name: value for name, value in choices.items() if name not in _GONE}
    values["blank_is_no_answer"] = choices.get("can_abstain")  # which used to mean both
    values["validation_seed"] = choices.get("seed")  # which also chose what was held out
    return values


def kept_by_run(choices: Stored) -> dict[str, Any]:
    """What a run that has begun must keep where its command names nothing, although today's defaults are others.

    They decide which questions it trains on, which weights it has, and what its optimizer has been doing.
    """
    if not is_earlier_run(choices):
        return {}
    kept = {"validation_seed": choices["seed"]} if choices.get("validation_fraction") else {}
    if choices.get("can_abstain"):
        kept["blank_is_no_answer"] = True
    if choices.get("label_rules", 1) == 1:  # under which a blank was no answer, and fewer records were bad
        kept |= {"blank_is_no_answer": True, "on_bad_record": "skip"}
    if choices["head"] == "esp":
        kept["head"] = "esp"
    if choices["learning_rate"] == (5e-4 if choices.get("lora_rank") else 3e-5):
        kept["learning_rate"] = choices["learning_rate"]
    return kept


def comparable(before: Stored, now: Stored) -> dict[str, Any]:
    """A stored fingerprint, to hold against that of the present command. It agrees wherever that run had no choice."""
    if not is_earlier_run(before):
        return dict(before)
    rules = (*_BEFORE_THE_SETTING, "several_answers")
    # A run that went on under former rules stored the values which those implied, although nobody had asked for them.
    unasked = [name for name in rules if name not in before or 1 in map(before.get, _GONE)]
    unasked += ["can_say_yes_or_no", "can_give_several_spans"]
    if before.get("can_abstain") is None and now.get("can_abstain") == before.get("abstains", False):
        unasked.append("can_abstain")
    return dict(before) | kept_by_run(before) | {name: now[name] for name in unasked if name in now}


def reads_without_conventions(choices: Stored) -> bool:
    """Whether a run gave every family its windows alike, and left a decoder causal."""
    return is_earlier_run(choices) and choices.get("input_rules", 1) == 1


def bears_a_mark(path: Path) -> bool:
    """Whether a file that no `.digests.json` lists is unchanged since we marked it in another way.

    A page ended in its own digest, a corpus held it under `digest`, and any other file had a receipt in the cache.
    """
    with suppress(ValueError, AttributeError, KeyError, TypeError, RecursionError):
        if path.suffix in (".html", ".md"):
            text, _, seal = path.read_bytes().decode().rpartition("<!-- mrc-ds digest ")
            if re.fullmatch(rf"{value_digest(text)} -->\n?", seal):
                return True
        elif path.suffix == ".json" and (stored := json.loads(path.read_bytes())).pop("digest") == value_digest(stored):
            return True
    return (cache_root() / "receipts" / value_digest([str(path.resolve()), file_digest(path)])).exists()


def recipes_of_chain(index: Stored, has_begun: bool) -> dict[str, Any]:
    """The shipped recipes under which a chain began, where its `chain.json` does not store them."""
    edition = index.get("edition", 1 if has_begun else None)
    sizes = {"doc_stride": 128, "max_answer_length": 64, "source_dropout": 0.1}
    second = {
        "extends": "common/xlrc_sets.yaml",
        "settings": sizes
        | {"xlrc_form": "stable", "learning_rate": 2e-5, "weight_decay": 0.01, "num_train_epochs": 2}
        | {"max_seq_length": 512, "scoring": "linear", "per_device_train_batch_size": 6},
        "stages": [
            {"name": "squad", "batch_size": 12, "max_seq_length": 384, "per_device_train_batch_size": 12},
            {"name": "drcd", "batch_size": 6},
            {"name": "cmrc", "batch_size": 12},
        ],
    }
    eight_gpus = [("squad", 96, 384), ("drcd", 64, 512), ("cmrc", 64, 512)]
    first = {
        "xlrc_chain.yaml": {"extends": "xlrc/7_three_stages.yaml", "published": {"raw": [67.32, 86.47]}},
        "xlrc_chain_4.yaml": {"extends": "xlrc/8_four_stages.yaml", "published": {"raw": [67.82, 86.71]}},
        "xlrc_chain_8gpu.yaml": {
            "extends": "common/xlrc_stages.yaml",
            "settings": sizes | {"learning_rate": 5e-5},
            "stages": [dict(zip(("name", "batch_size", "max_seq_length"), own, strict=True)) for own in eight_gpus],
        },
    }
    return first if edition == 1 else {"xlrc_chain.yaml": second} if edition == 2 else {}


def chances_from_votes(arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
    """Takes the votes out of logits of version 2 or 3, which have each token's share in a translation's five best
    answers. Such an answer starts where its share rises, and ends where it falls.

    Returns, for each window, its tokens' chances [n, L, 3] to be the first of an answer, the last, and inside it.
    """
    shares, weights, arrays["likeness"], _ = (
        arrays.pop(f"vote_{name}") for name in ("shares", "weights", "likeness", "sizes")
    )
    found = []
    for question, (first, last) in zip(arrays["window_question"], pairwise(arrays["window_offsets"]), strict=True):
        inside = shares[first:last].astype(np.float32)  # [n, L, answers]
        steps = np.diff(inside, axis=0, prepend=0, append=0)
        each = np.stack([steps[:-1].clip(0), (-steps[1:]).clip(0), inside], axis=2)  # [n, L, 3, answers]
        found.append((each * weights[question][:, None]).sum(axis=3))
    return found
