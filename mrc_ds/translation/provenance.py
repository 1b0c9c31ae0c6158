"""Whether a file of `translate` or `align` still belongs to the files that it was made from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.data.reading.pairs import pair
from mrc_ds.system.errors import UserError
from mrc_ds.translation.aligner import labels_digest, read_pairs
from mrc_ds.translation.corpus import Stored, data_digest, input_digests


class Standing(NamedTuple):
    stale: str | None = None  # why, as a clause
    edited: bool = False


def standing(output: Path, inputs: Sequence[Path], **reading: Any) -> Standing:
    """`inputs` are the data of `translate`, or the labelled data and then the translation of `align`.

    They are parsed only if their bytes have changed, or if an earlier release wrote the output. A file that mrc-ds did
    not write is never stale, and neither is one whose original is gone. `reading` has the options of `read_files`.
    """
    stored = Stored.open(output)
    if stored is None:
        return Standing()
    present = [path for path in inputs if path.exists()]
    digests = zip(present, input_digests(present, reading), strict=True)
    changed = [path for path, digest in digests if digest not in (stored.inputs or ())]
    if len(present) < len(inputs):  # then only the bytes can tell
        is_current = not (changed and stored.inputs)
    else:
        is_current = (not changed and len(inputs) == len(stored.inputs or ())) or _fits(stored, output, inputs, reading)
    names = " or ".join(map(str, changed or inputs))
    return Standing(None if is_current else f"{names} has changed since", stored.edited)


def _fits(stored: Stored, output: Path, inputs: Sequence[Path], reading: dict[str, Any]) -> bool:
    try:
        if stored.kind == "alignment" and len(inputs) > 1:
            return _has_these_labels(stored, inputs, reading)
        return _translates(stored, output, inputs, reading)
    except UserError:  # above all, pairing refuses the translation of another version of the data
        return False


def _has_these_labels(stored: Stored, inputs: Sequence[Path], reading: dict[str, Any]) -> bool:
    examples = read_pairs(inputs[:-1], inputs[-1], **reading)
    if not stored.inputs:  # it may have been made with --max_samples
        examples = examples[: sum(stored.record.get("counts", {}).values())]
    return bool(stored.record.get("data") == labels_digest(examples))


def _translates(stored: Stored, output: Path, inputs: Sequence[Path], reading: dict[str, Any]) -> bool:
    """Sorting, cutting or relabelling the data does a translation no harm, but a new or changed text does."""
    data = read_files(inputs, Use.TRANSLATE, **reading)
    if stored.record.get("data") == data_digest(data.examples):
        return True
    (corpus,) = read_files([output], Use.TRANSLATE, on_bad_record="skip").files
    pairs = pair(data.files, corpus, str(stored.record.get("target")))
    if stored.kind == "alignment" or not stored.inputs:  # either may cover a part of the data by design
        return bool(pairs)
    return all(example.listed in pairs for example in data.examples)
