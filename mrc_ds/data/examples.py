"""A question about a passage, as every format is read and every later step sees it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import islice
from typing import Any, NamedTuple

from mrc_ds.data.entries import Listed

NOWHERE = -1


class Kind(IntEnum):
    """What sort of answer a question or a window has. The yes / no classifier has these classes."""

    SPAN = 0
    YES = 1
    NO = 2
    NONE = 3


YES_AND_NO = {"YES": Kind.YES, "NO": Kind.NO}


class Reference(NamedTuple):
    """A gold answer. `start` counts code points, and is NOWHERE if the text is not a slice of the passage."""

    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class Translation(NamedTuple):
    question: str
    context: str


@dataclass(frozen=True, slots=True)
class Example:
    id: str
    question: str
    context: str
    references: tuple[Reference, ...] | None = None  # None: not labelled. Empty: the passage holds no answer.
    article: str = ""
    domain: str = ""  # CJRC's civil or criminal
    translations: dict[str, Translation] = field(default_factory=dict)
    # The references of those translations that have labels of their own. They serve training only, and are not stored.
    translation_references: dict[str, tuple[Reference, ...]] = field(default_factory=dict)
    listed: Listed | None = field(default=None, compare=False, repr=False)  # where it was read; not stored
    label_is_bad: bool = False  # it was labelled, but in a way that cannot be read, so it has no references
    # How many of the references in a row make up each answer. Empty where each reference is an answer of its own.
    answer_parts: tuple[int, ...] = ()
    written_by: str = ""  # the language model that wrote its question or its label

    @property
    def texts(self) -> Translation:
        return Translation(self.question, self.context)

    @property
    def has_parts(self) -> bool:
        """Whether an answer of it consists of several spans. Counts that do not fit the references say nothing."""
        return bool(self.answer_parts) and sum(self.answer_parts) == len(self.references or ())

    @property
    def answers(self) -> list[tuple[Reference, ...]]:
        """The alternatives, each as its parts."""
        if not self.has_parts:
            return [(reference,) for reference in self.references or ()]
        references = iter(self.references or ())
        return [tuple(islice(references, count)) for count in self.answer_parts]

    def with_answers(self, answers: Iterable[Sequence[Reference]]) -> "Example":
        listed = list(answers)
        counts = tuple(map(len, listed)) if any(len(parts) > 1 for parts in listed) else ()
        return replace(self, references=tuple(part for parts in listed for part in parts), answer_parts=counts)

    @property
    def parts(self) -> tuple[Reference, ...]:
        """Those of the first answer that is all in the passage. Empty if the label is a yes or a no."""
        found = self.answers if self.kind is Kind.SPAN else []
        return next((parts for parts in found if all(part.start != NOWHERE for part in parts)), ())

    @property
    def is_scored(self) -> bool:
        """A question that nobody has labelled does not count. One whose label is bad counts as wrong."""
        return self.references is not None or self.label_is_bad

    @property
    def label(self) -> Reference | None:
        """The reference to train on: the first that is in the passage, or is a yes or a no."""
        return next((ref for ref in self.references or () if ref.start != NOWHERE or ref.text in YES_AND_NO), None)

    @property
    def spans(self) -> list[Reference]:
        """The distinct references that are in the passage, in order. Empty if the label is a yes or a no."""
        found = self.references if self.references and self.kind is Kind.SPAN else ()
        return list(dict.fromkeys(reference for reference in found if reference.start != NOWHERE))

    @property
    def kind(self) -> Kind:
        label = self.label
        if label is None:
            return Kind.NONE
        return YES_AND_NO[label.text] if label.start == NOWHERE else Kind.SPAN

    def to_row(self) -> dict[str, Any]:
        """The layout of the `datasets` library."""
        row: dict[str, Any] = {"id": self.id, "question": self.question, "context": self.context}
        if self.references is not None:
            row["answers"] = {
                "text": [ref.text for ref in self.references],
                "answer_start": [ref.start for ref in self.references],
            }
        if self.has_parts:
            row["answer_parts"] = list(self.answer_parts)
        optional = {"title": self.article, "domain": self.domain, "translations": self.translations}
        optional["written_by"] = self.written_by
        row |= {"label_is_bad": True} if self.label_is_bad else {}
        return row | {key: value for key, value in optional.items() if value}

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> "Example":
        """Undoes `to_row`, for rows that we stored ourselves."""
        answers = row.get("answers")
        references = answers and tuple(map(Reference, answers["text"], answers["answer_start"]))
        translations = {language: Translation(*texts) for language, texts in row.get("translations", {}).items()}
        article, domain = row.get("title", ""), row.get("domain", "")
        texts, label_is_bad = (row["id"], row["question"], row["context"]), row.get("label_is_bad", False)
        marks = {"answer_parts": tuple(row.get("answer_parts", ())), "written_by": row.get("written_by", "")}
        return cls(*texts, references, article, domain, translations, label_is_bad=label_is_bad, **marks)


def answered_pairs(examples: Iterable[Example]) -> set[tuple[str, str]]:
    """Each question with each passage that is known to answer it. One question may be asked of many documents."""
    return {(own.question, own.context) for own in examples if own.references}


def translations_on(asked: Example, other: Example) -> dict[str, Translation]:
    """Those of one example's question with another's passage, in the languages that both have."""
    return {
        language: Translation(own.question, other.translations[language].context)
        for language, own in asked.translations.items()
        if language in other.translations
    }


def any_has_parts(examples: Iterable[Example]) -> bool:
    return any(example.has_parts for example in examples)
