"""Cuts examples into windows: `[CLS] question [SEP] part of the passage [SEP]`, with segments and labels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from mrc_ds.data.examples import NOWHERE, Example, Kind, Reference
from mrc_ds.data.windows.segments import merge_shortest, segment_cuts
from mrc_ds.data.windows.tokens import TextTokenizer, Tokens
from mrc_ds.settings.groups import WindowSettings

_NO_OFFSETS = np.zeros(0, dtype=np.int32)


class Source(NamedTuple):
    """The window of a translation that goes with a target window."""

    language: str
    ids: np.ndarray
    types: np.ndarray
    # If the translation has labels of its own: its segments, and its start, end and kind.
    segments: np.ndarray = _NO_OFFSETS
    labels: np.ndarray = _NO_OFFSETS


@dataclass(slots=True)
class Window:
    example: int  # the question's place in its set
    ids: np.ndarray
    types: np.ndarray
    segments: np.ndarray  # where each segment starts, then the window's length
    passage_start: int = 0  # where the passage's tokens start in the window
    char_starts: np.ndarray = field(default_factory=lambda: _NO_OFFSETS)  # of the passage's tokens, in the passage
    char_ends: np.ndarray = field(default_factory=lambda: _NO_OFFSETS)
    start: int = 0  # the labels: the first and last token of the first reference that it holds, or [CLS]
    end: int = 0
    kind: int = Kind.NONE
    sources: tuple[Source, ...] = ()
    first_token: int = 0  # where its stretch starts among the passage's tokens
    language: str = ""  # of a translation that is answered in its own right
    weight: float = 1.0  # in the loss
    labelled: int = 1  # 0 in training for a question of --unlabelled_file, whose labels above mean nothing
    labels: dict[str, np.ndarray] = field(default_factory=dict)  # in training, those of further outputs, by name

    @property
    def passage(self) -> slice:
        """The passage's tokens, within the window."""
        return slice(self.passage_start, self.passage_start + len(self.char_starts))

    @property
    def passage_rows(self) -> slice:
        """The same, within the passage."""
        return slice(self.first_token, self.first_token + len(self.char_starts))

    @property
    def tokens(self) -> int:
        """What the encoder has to read for this window."""
        return len(self.ids) + sum(len(source.ids) for source in self.sources)

    def count(self, level: str) -> int:
        """Of the rows of an output that has one for each token, segment or window."""
        return {"token": len(self.ids), "segment": len(self.segments) - 1, "window": 1}[level]

    def segment_places(self) -> np.ndarray:
        """[segments, 2]: where each starts and ends in the passage. NOWHERE for [CLS] and the question."""
        bounds = np.minimum(self.segments - self.passage_start, len(self.char_ends))
        places, inside = np.full((len(bounds) - 1, 2), NOWHERE, np.int32), (bounds[:-1] >= 0) & (np.diff(bounds) > 0)
        places[inside] = np.stack([self.char_starts[bounds[:-1][inside]], self.char_ends[bounds[1:][inside] - 1]], 1)
        return places


Labeller = Callable[[Example, Window, Tokens], dict[str, np.ndarray]]  # given all the passage's tokens


def answer_tokens(passage: Tokens, answer: Reference) -> tuple[int, int] | None:
    """The first and last token that overlap the answer, if the tokenizer kept any of it."""
    return passage.overlapping(answer.start, answer.end)


class Windower:
    def __init__(self, tokenizer: TextTokenizer, settings: WindowSettings) -> None:
        self.tokenizer = tokenizer
        self.settings = settings

    def cut(
        self, examples: Sequence[Example], *, answer_translations: bool = False, labeller: Labeller | None = None
    ) -> Iterator[Window]:
        """Every example's windows in order, and if asked, after them all those of its translations.

        Each distinct passage is tokenized once.
        """
        texts = [example.texts for example in examples]
        texts += [text for example in examples for text in example.translations.values()]
        passages = self.tokenizer.tokenize(text.context for text in texts)
        questions = self.tokenizer.token_ids(text.question for text in texts)

        @cache
        def segment_starts(context: str) -> np.ndarray:
            cuts = segment_cuts(context, self.settings.segment_marks, self.settings.segment_by_script)
            return np.unique(np.searchsorted(passages[context].starts, cuts))

        def windows_of(index: int, example: Example, length: int, language: str = "") -> _Cut:
            passage, kind = passages[example.context], example.kind
            frames = self.frames(questions[example.question], passage, length)
            answers = list(filter(None, (answer_tokens(passage, span) for span in example.spans)))

            def window(number: int) -> Window:
                first, last = frames.spans[number]
                made = Window(
                    index,
                    *frames.window(number),
                    segments=self._segments(frames, segment_starts(example.context), first, last),
                    passage_start=len(frames.head),
                    char_starts=passage.starts[first:last],
                    char_ends=passage.ends[first:last],
                    kind=Kind.NONE if kind is Kind.SPAN else kind,
                    first_token=first,
                    language=language,
                )
                if answer := next((tokens for tokens in answers if first <= tokens[0] and tokens[1] < last), None):
                    made.start, made.end = (token - first + made.passage_start for token in answer)
                    made.kind = Kind.SPAN
                if labeller and example.references is not None and not language:
                    made.labels = labeller(example, made, passage)
                return made

            return _Cut(frames, window, labelled=example.references is not None)

        source_length = self.settings.max_source_length or self.settings.max_seq_length
        for index, example in enumerate(examples):
            target, labels = windows_of(index, example, self.settings.max_seq_length), example.translation_references
            sources = {
                language: windows_of(index, Example("", *text, labels.get(language)), source_length, language)
                for language, text in sorted(example.translations.items())
            }
            for number, share in enumerate(target.frames.shares):
                window = target.window(number)
                window.sources = tuple(source.source_for(language, *share) for language, source in sources.items())
                yield window
            for source in sources.values() if answer_translations else ():
                yield from map(source.window, range(len(source.frames.spans)))

    def cut_questions(self, examples: Sequence[Example]) -> dict[str, str]:
        """Each question that is too long for a window, with the start of it that is read."""
        room = self.question_room(self.settings.max_seq_length)
        tokens = self.tokenizer.tokenize(example.question for example in examples)
        return {question: question[: own.ends[room - 1]] for question, own in tokens.items() if len(own.ids) > room}

    def question_room(self, length: int) -> int:
        return min(self.settings.max_question_length, length // 2)

    def filler(self) -> Window:
        """The shortest valid window, for a rank that has no share in a pass."""
        frames = self.frames([0], Tokens(np.zeros(1, np.int32), _NO_OFFSETS, _NO_OFFSETS), self.settings.max_seq_length)
        return Window(-1, *frames.window(0), segments=self._segments(frames, _NO_OFFSETS, 0, 1))

    def frames(self, question: list[int], passage: Tokens, length: int) -> "Frames":
        template, settings = self.tokenizer.template, self.settings
        question = question[: self.question_room(length)]
        room = length - template.length - len(question)
        step = min(settings.doc_step, room) if settings.doc_step else room - min(settings.doc_stride, room // 2)
        count = len(passage.ids)
        spans = [(first, min(first + room, count)) for first in range(0, max(count - room, 0) + step, step)]
        before, asked, between, read, after = template.types
        return Frames(
            head=np.array(template.before + question + template.between, dtype=np.int32),
            head_types=np.array(before + asked * len(question) + between, dtype=np.int8),
            passage=passage.ids,
            passage_type=read[0],
            tail=np.array(template.after, dtype=np.int32),
            tail_types=np.array(after, dtype=np.int8),
            spans=spans,
            shares=np.array(spans) / max(count, 1),
        )

    def _segments(self, frames: "Frames", starts: np.ndarray, first: int, last: int) -> np.ndarray:
        """[CLS]; the question with its separators; the passage's segments, the last with its separator."""
        offset = len(frames.head)
        inside = starts[np.searchsorted(starts, first, "right") : np.searchsorted(starts, last)] - first + offset
        passage = np.concatenate([[offset], inside, [offset + last - first + len(frames.tail)]])
        bounds = np.concatenate([[0, 1], merge_shortest(passage, self.settings.max_segments - 2)])
        return np.unique(bounds).astype(np.int32)


class Frames(NamedTuple):
    """One question with the stretches of its passage that become windows."""

    head: np.ndarray
    head_types: np.ndarray
    passage: np.ndarray
    passage_type: int
    tail: np.ndarray
    tail_types: np.ndarray
    spans: list[tuple[int, int]]
    shares: np.ndarray  # the spans again, as shares of the passage

    def window(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        first, last = self.spans[number]
        types = np.full(last - first, self.passage_type, dtype=np.int8)
        return (
            np.concatenate([self.head, self.passage[first:last], self.tail]),
            np.concatenate([self.head_types, types, self.tail_types]),
        )

    def covering(self, start: float, end: float) -> int:
        """The window that covers most of that share of the passage, and most centrally. The answer plays no part."""
        firsts, lasts = self.shares.T
        covered = np.minimum(lasts, end) - np.maximum(firsts, start)
        return int(np.argmin(np.where(covered == covered.max(), abs(firsts + lasts - start - end), np.inf)))


class _Cut(NamedTuple):
    """One question in one language, ready to give any of its windows."""

    frames: Frames
    window: Callable[[int], Window]
    labelled: bool

    def source_for(self, language: str, start: float, end: float) -> Source:
        number = self.frames.covering(start, end)
        if not self.labelled:
            return Source(language, *self.frames.window(number))
        own = self.window(number)
        return Source(language, own.ids, own.types, own.segments, np.array([own.start, own.end, own.kind], np.int32))
