"""A passage that a search has found, ours or anyone's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import isfinite
from typing import Any

from mrc_ds.data.formats.records import Fields
from mrc_ds.data.reading.repairs import identifier, whole_characters
from mrc_ds.system.errors import UserError


@dataclass(frozen=True)
class Passage:
    text: str
    id: str | None = None
    score: float | None = None  # the search's, on any scale on which more is better
    file: str | None = None
    lines: tuple[tuple[int, int | str], ...] = ()  # where each line, page or paragraph starts in `text`, and its name
    offset: int = 0  # where `text` starts in its document, or in the long passage that it was cut from
    metadata: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, given: Any) -> "Passage":
        """From a text, or from a mapping with a `text` and perhaps an `id` and a `score`."""
        if isinstance(given, Passage):
            return given
        fields = Fields(given if isinstance(given, Mapping) else {"text": given})
        if not isinstance(text := fields["context"], str):
            raise UserError("Each passage must be text, or an object with a `text`.")
        id, score = (
            next((fields[name] for name in ("id", "passageid", "docid") if name in fields), None),
            fields["score"],
        )
        try:
            score = None if score in (None, "") else float(score)
        except (TypeError, ValueError):
            score = float("nan")
        if score is not None and not isfinite(score):
            raise UserError(f"The score of a passage must be a number, not {fields['score']!r}.")
        return cls(whole_characters(text), identifier(id) or None, score)

    def line_of(self, offset: int) -> int | str | None:
        return next((name for start, name in self.lines[::-1] if start <= offset), None)
