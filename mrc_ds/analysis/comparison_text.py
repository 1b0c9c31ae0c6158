"""A comparison in words and tables, for the terminal and the report alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from mrc_ds.data.examples import Example
from mrc_ds.runs.tables import table
from mrc_ds.scoring.metrics import MULTISPAN

_LABELS = {"exact_match": "EM", "f1": "F1"}
_SHOWN = 10
Names = Mapping[str, str]  # what to call the sides "a" and "b"


def sentence(found: dict[str, Any], names: Names) -> str:
    """The difference, its interval and its test."""

    def gap(key: str, other: str) -> str:
        difference = round(found["difference"][key], 2)
        if not difference:
            return f"the same {_LABELS[key]} as {other}"
        return f"{abs(difference):.2f} {_LABELS[key]} {'above' if difference > 0 else 'below'} {other}"

    def spread(key: str) -> str:
        return f"95 % interval {interval(found, key)}" if found["interval_95"] else "one passage gives no interval"

    return (
        f"On {found['total']:,} question{'s' * (found['total'] != 1)}, {names['b']} scores {gap('f1', names['a'])} "
        f"({spread('f1')}) and {gap('exact_match', 'it')} ({spread('exact_match')}; "
        f"McNemar's p = {found['mcnemar_p']:.3g})."
    )


def interval(found: dict[str, Any], key: str) -> str:
    return "{:+.2f} to {:+.2f}".format(*found["interval_95"][key]) if found["interval_95"] else "-"


def decoding_notes(found: dict[str, Any], names: Names) -> list[str]:
    """What a reader must know about decoding before trusting the figures. Empty if both sides were decoded alike."""
    decoding, notes = found["decoding"], []
    if decoding["differences"]:
        settings = "; ".join(
            f"{setting} is " + " and ".join(f"{_either(sides[side])} in {names[side]}" for side in sides if sides[side])
            for setting, sides in decoding["differences"].items()
        )
        notes.append(f"The runs were decoded differently, which can make or hide a gap: {settings}.")
    if decoding["unknown"]:
        notes.append(
            f"The decoding of {', '.join(dict.fromkeys(decoding['unknown']))} is unknown, so a gap may come from "
            "decoding alone. It is known only for one model's result folder, as mrc-ds wrote it from labelled data."
        )
    notes += [
        f"Both cannot be decoded as {names[obstacle['as']]} was: {obstacle['cause']} "
        "Run `mrc-ds predict` again with those settings."
        for obstacle in decoding["obstacles"]
    ]
    return notes


def overlap_notes(found: dict[str, Any], names: Names) -> list[str]:
    return [
        f"{names[side]} was scored on {count:,} questions that were also in its training data, which flatters it."
        for side, count in found["seen_in_training"].items()
        if count
    ] + [f"{found.get('model_labelled')} of the questions are model-labelled."] * ("model_labelled" in found)


def _either(values: Sequence[Any]) -> str:
    return " or ".join(f"{value:g}" if isinstance(value, float) else str(value) for value in values)


def variants(found: dict[str, Any], names: Names) -> list[tuple[str, dict[str, Any]]]:
    """The figures with both sides decoded alike, each under a title that gives the settings in question."""
    titled = []
    for alike in found["decoding"]["alike"]:
        settings = (f"{name} {_either([alike['answers'][name]])}" for name in found["decoding"]["differences"])
        titled.append((f"both decoded as {names[alike['as']]} ({', '.join(settings)})", alike))
    return titled


def _rows(found: dict[str, Any]) -> list[list[str]]:
    """For EM and for F1: the name, A, B, the difference and its interval."""

    def cell(side: dict[str, Any], key: str) -> str:
        return f"{side[key]:.2f}" + (f" ± {side['deviation'][key]:.2f}" if "deviation" in side else "")

    return [
        [label, cell(found["a"], key), cell(found["b"], key), f"{found['difference'][key]:+.2f}", interval(found, key)]
        for key, label in _LABELS.items()
    ]


def _table_and_tests(found: dict[str, Any], total: int) -> list[str]:
    lines = [
        table([f"{total} questions", "A", "B", "B - A", "95 % interval"], _rows(found)),
        f"\nMcNemar's exact test on EM: p = {found['mcnemar_p']:.3g}.",
    ]
    if "seeds_welch_p" in found:
        values = ("undefined" if p is None else f"{p:.3g}" for p in found["seeds_welch_p"].values())
        lines.append("Welch's test over the seeds: p = {} for EM, {} for F1.".format(*values))
    return lines


def as_text(found: dict[str, Any], examples: Sequence[Example]) -> str:
    names = {"a": "A", "b": "B"}
    notes = *overlap_notes(found, names), *decoding_notes(found, names)
    lines, alike = [f"{note}\n" for note in notes], variants(found, names)
    if alike:
        lines.append("With each run's own decoding:\n")
    lines += _table_and_tests(found, found["total"])
    for title, figures in alike:
        lines += [f"\nWith {title}:\n", *_table_and_tests(figures, found["total"])]
    if alike:
        lines.append("")
    if found["metric"] == MULTISPAN:
        lines.append("EM is the exact F1 over all parts. A question is fixed or broken by its answer as a whole.")
    if "seeds_welch_p" not in found:
        lines.append("This covers the choice of questions, not of seeds. For that, compare several runs a side.")
    lines += [f"{names[side]} lacks {n} predictions, which score 0." for side in "ab" if (n := found[side]["missing"])]
    questions = {example.id: " ".join(example.question.split()) for example in examples}
    for fate in ("fixed", "broken"):
        heading = f"{len(found[fate])} {fate}" + (" with each run's own decoding" if alike else "")
        more = f", of which the first {_SHOWN} (--json lists all)" if len(found[fate]) > _SHOWN else ""
        lines += [f"\n{heading}{more}:", *(f"  {id}  {questions[id]}" for id in found[fate][:_SHOWN])]
    return "\n".join(lines)
