"""Whether the difference between two runs is significant, in words."""

from typing import Any

from mrc_ds.scoring.metrics import MULTISPAN

_LEVEL = 0.05  # which the 95 % intervals have too
_FEWEST_PASSAGES = 10  # Resampling fewer gives intervals that are far too narrow.
_LABELS = {"f1": "F1", "exact_match": "EM"}


def is_significant(found: dict[str, Any], key: str, passages: int) -> bool | None:
    """`found` is a comparison's figures. None if there are too few passages to tell.

    McNemar's test takes a passage's questions for independent, so for EM the interval must agree with it. Under
    multispan it tests whole answers, which is not what either score counts.
    """
    if passages < _FEWEST_PASSAGES:
        return None
    low, high = found["interval_95"][key]
    return (low > 0 or high < 0) and (key == "f1" or found["metric"] == MULTISPAN or found["mcnemar_p"] < _LEVEL)


def in_a_word(found: dict[str, Any], key: str, passages: int) -> str:
    return {True: "significant", False: "not significant", None: "cannot tell"}[is_significant(found, key, passages)]


def verdict(found: dict[str, Any], names: dict[str, str], passages: int) -> str:
    if passages < _FEWEST_PASSAGES:
        few = f"{passages} passage{'s' * (passages != 1)}"
        return f"With only {few}, it cannot be told whether the difference is significant."
    clear = {
        label: "better" if found["difference"][key] > 0 else "worse"
        for key, label in _LABELS.items()
        if is_significant(found, key, passages)
    }
    if not clear:
        return "The difference is not significant, in F1 or in EM. It may be chance."
    if len(clear) > 1 and clear["F1"] == clear["EM"]:
        return f"{names['b']} is significantly {clear['F1']} than {names['a']}, in F1 and in EM."
    return " ".join(
        f"In {label}, {names['b']} is significantly {clear[label]} than {names['a']}."
        if label in clear
        else f"In {label}, the difference is not significant."
        for label in _LABELS.values()
    )
