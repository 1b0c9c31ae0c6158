"""What the server does with a request that has arrived: holds it to the limits, and has the reader answer it."""

import asyncio
import copy
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Any

from mrc_ds.answering.batcher import Batcher, Work
from mrc_ds.answering.pipelines import Options, Pipeline, alone_if_one
from mrc_ds.answering.reader import Reader, examples_of
from mrc_ds.answering.response import Response
from mrc_ds.data.examples import Example
from mrc_ds.data.passages import Passage
from mrc_ds.search.index import Index
from mrc_ds.system.errors import UserError

MOST_ANSWERS = 100
# The tokenizer takes some 700 bytes for each token of a text, so a passage's windows are counted in pieces.
_PIECE_CHARACTERS = 20_000


class QueueFull(Exception):
    """As many requests wait as are allowed to."""


class TooManyWindows(UserError):
    """A request's text is more than the server reads at once."""


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int
    max_passages: int
    max_queue: int
    max_windows: int

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value < 1:
                raise UserError(f"--{name} must be at least 1, not {value}.")


class Service:
    def __init__(
        self, reader: Reader, limits: Limits, index: Index | None = None, top_passages: int | None = None
    ) -> None:
        self._index, self._top_passages = index, top_passages
        self.limits, self.batcher = limits, Batcher()
        self.unanswered = 0  # the requests that are being counted, wait or run
        self._reader = copy.copy(reader)
        self._reader.before_pass = self.batcher.before_pass
        # The old pipeline's defaults would make a checkpoint answer that was trained to abstain.
        abstains = reader.spec.foreign and reader.spec.abstains
        self._pipeline = Pipeline(self._reader, Options(handle_impossible_answer=True) if abstains else None)
        self._being_counted = 0
        self._counter = ThreadPoolExecutor(1, "counter")

    async def task(self, question: str, context: str, parameters: dict[str, Any]) -> Any:
        """What the pipeline gives."""
        pipeline = self._pipeline
        options = pipeline.defaults.changed(parameters)
        if options.top_k > MOST_ANSWERS:
            raise UserError(f"top_k must be at most {MOST_ANSWERS}, not {options.top_k}.")
        (example,) = pipeline.examples(question, context, options)
        found = await self._run(
            pipeline.answers, example, options, [example], lambda piece: pipeline.count_windows(piece, options)
        )
        return alone_if_one(found)

    async def answer_from(self, question: str, given: list[Any] | None, top_k: int) -> dict[str, Any]:
        """The reply of `POST /answer`. Without passages, the index finds them."""
        if given is None:
            passages = await self._search(question)
        elif len(given) > self.limits.max_passages:
            raise UserError(f"{len(given)} passages are over the limit of {self.limits.max_passages}. Send fewer.")
        else:
            passages = list(map(Passage.of, given))
        examples, options = examples_of(question, [passage.text for passage in passages]), (top_k, given is None)
        found: Response = await self._run(
            self._respond, (question, passages), options, examples, lambda piece: self._reader.count_windows([piece])
        )
        reply: dict[str, Any] = {"answers": [answer.to_dict() for answer in found.answers]}
        if self._reader.spec.tagger:
            reply["parts"] = [part.to_dict() for part in found.parts]
        return reply | ({"question_cut_to": found.question_cut_to} if found.question_cut_to else {})

    async def _search(self, question: str) -> list[Passage]:
        if self._index is None:
            raise UserError("passages: this server has no --index, so a question needs its passages.")
        self._require_room()
        self._being_counted += 1
        try:
            asked = self._index, question, self._top_passages
            return await asyncio.get_running_loop().run_in_executor(self._counter, self._reader.search, *asked)
        finally:
            self._being_counted -= 1

    def _respond(self, requests: list[tuple[str, list[Passage]]], options: tuple[int, bool]) -> list[Response]:
        (top_k, were_searched), (questions, passages) = options, zip(*requests, strict=True)
        return (self._reader.for_documents() if were_searched else self._reader).respond(questions, passages, top_k)

    def _require_room(self) -> None:
        if self._being_counted + self.batcher.waiting >= self.limits.max_queue:
            raise QueueFull

    async def _run(
        self, work: Work, item: Any, options: Hashable, examples: Sequence[Example], count: Callable[[Example], int]
    ) -> Any:
        self._require_room()
        self.unanswered += 1
        try:
            return await self.batcher.run(work, item, options, await self._windows(examples, count))
        finally:
            self.unanswered -= 1

    async def _windows(self, examples: Sequence[Example], count: Callable[[Example], int]) -> int:
        """Stops at the limit. Requests take turns piece by piece, so that a long one holds up no other here either."""
        windows, loop = 0, asyncio.get_running_loop()
        self._being_counted += 1
        try:
            for example in examples:
                for start in range(0, max(len(example.context), 1), _PIECE_CHARACTERS):
                    piece = replace(example, context=example.context[start : start + _PIECE_CHARACTERS])
                    windows += await loop.run_in_executor(self._counter, count, piece)
                    if windows > self.limits.max_windows:
                        raise TooManyWindows(
                            f"This request is over the limit of {self.limits.max_windows} windows. "
                            "Send less text or use longer windows, or raise the server's --max_windows."
                        )
        finally:
            self._being_counted -= 1
        return windows
