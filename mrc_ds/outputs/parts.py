"""The parts of an answer of several spans, by tagging each token (after Li et al. 2022, "MultiSpanQA").

One linear layer says of each passage token whether it begins a part of the answer, lies inside one, or lies outside.
It reads the encoder's output beside whichever head the model has, and is added when the training data has such answers:

    mrc-ds train --train_file MultiSpanQA/train.json …
    mrc-ds train --train_file side_effects.csv --several_answers …
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import log_softmax

from mrc_ds.data.examples import NOWHERE, Example, Kind
from mrc_ds.data.windows.tokens import Tokens
from mrc_ds.data.windows.windower import Window
from mrc_ds.data.words import whole_words
from mrc_ds.outputs.answer import Answer, Decisions, Decoded
from mrc_ds.outputs.contract import IGNORED, Output
from mrc_ds.runs.logits import Logits

if TYPE_CHECKING:
    from torch import Tensor, nn

    from mrc_ds.data.batches import Batch
    from mrc_ds.heads.contract import HeadConfig

OUTSIDE, BEGINS, INSIDE = range(3)
LEAST_CHANCE = 1 / 3  # with which a token begins a part: more than an even share among the three tags
_USUAL_SHARES = (0.94, 0.015, 0.045)  # of a passage's tokens that lie outside, begin a part, and lie inside one
# Adam moves a weight by about the learning rate in a step, and that rate is chosen for a pretrained encoder. With a
# few hundred questions, the run would end before a new layer had moved. The gain lets this one learn so much faster.
_GAIN = 16

TokenSpan = tuple[int, int]  # the first and the last


class Parts(Output):
    name, columns, can_be_replayed = "tags", 3, True
    layer_name = loss_name = "tagger"

    def labels(self, example: Example, window: Window, passage: Tokens) -> np.ndarray:
        answers = [
            [
                tokens
                for part in parts
                if part.start != NOWHERE and (tokens := passage.overlapping(part.start, part.end))
            ]
            for parts in (example.answers if example.kind is Kind.SPAN else ())
        ]
        tags = np.full(len(window.ids), IGNORED)
        tags[window.passage] = passage_tags(answers, window.passage_rows.start, window.passage_rows.stop)
        return tags

    def pack(self, batch: "Batch", windows: Sequence[Window]) -> "Batch":
        """It also gives the span's and the segments' losses an equal share for each part."""
        shares = []
        for window in windows:
            tags = window.labels.get(self.name, np.full(len(window.ids), IGNORED))
            marks = np.stack([tags == BEGINS, (tags > OUTSIDE) & np.append(tags[1:] != INSIDE, True)], axis=1)
            if not marks.any():  # it holds no answer, or has no tags, so its one label has all the weight
                marks[[window.start, window.end], [0, 1]] = True
            shares.append(marks / marks.sum(0))
        return super().pack(batch, windows).with_shares(np.concatenate(shares, dtype=np.float32))

    def layer(self, config: "HeadConfig") -> "nn.Module":
        """It starts by giving each tag its usual share, so no step goes on learning that most tokens lie outside."""
        layer = config.linear(config.width, self.columns)
        layer.weight.data.zero_()
        layer.bias.data.copy_(layer.bias.new_tensor(_USUAL_SHARES).log() / _GAIN)
        return layer

    def forward(self, layer: "nn.Module", hidden: "Tensor", batch: "Batch") -> "Tensor":
        return _GAIN * super().forward(layer, hidden, batch)

    def decide(self, decisions: Decisions, logits: Logits) -> Decisions:
        """Each of k parts is trained to a k-th of the starts and a k-th of the ends, which costs the best span 2 log k.
        It gets that back, so that the parts stand against no answer together."""
        most = np.ones(len(logits.ids))
        counts = np.diff(np.searchsorted(_beginnings(_log_chances(logits.arrays[self.name])), logits.window_offsets))
        np.maximum.at(most, logits.window_question, counts)
        return decisions._replace(
            best=decisions.best + 2 * np.log(most), null_lead=decisions.null_lead - 2 * np.log(most)
        )

    def add_to(self, decoded: Decoded, logits: Logits, contexts: Sequence[str]) -> Decoded:
        pairs = zip(decoded.answers, tagged_parts(logits, contexts), strict=True)
        return decoded._replace(parts=[whole_answer(answers[0], tagged) for answers, tagged in pairs])


def passage_tags(answers: Sequence[Sequence[TokenSpan]], first: int, last: int) -> np.ndarray:
    """For the passage's tokens from `first` up to `last`, given the parts of each of the question's answers.

    The first answer that has a whole part here is the label. A part that the window's edge cuts is ignored, and so are
    the other answers, which are not wrong either.
    """
    tags = np.full(last - first, OUTSIDE, np.int8)
    for start, end in (part for parts in answers for part in parts):
        tags[max(start - first, 0) : max(end + 1 - first, 0)] = IGNORED
    held = ([(start, end) for start, end in parts if first <= start and end < last] for parts in answers)
    label: list[TokenSpan] = next(filter(None, held), [])
    for start, _ in label:
        tags[start - first] = BEGINS
    for start, end in label:  # after the beginnings, so that parts which overlap are tagged as one
        tags[start + 1 - first : end + 1 - first] = INSIDE
    return tags


def _log_chances(logits: np.ndarray) -> np.ndarray:
    found: np.ndarray = log_softmax(logits.astype(float), axis=-1)
    return found


def _beginnings(log_chances: np.ndarray) -> np.ndarray:
    return np.flatnonzero(log_chances[:, BEGINS] > np.maximum(log_chances[:, INSIDE], np.log(LEAST_CHANCE)))


def token_spans(tags: np.ndarray, end_logits: np.ndarray) -> Iterator[tuple[int, int, float]]:
    """Each part's first and last token, and the chance that it both begins and ends there.

    Taking each token's likeliest tag would cut parts short, as a tagger that has seen few labels is much surer of where
    a part begins than of how far it goes. The span layer has learnt the ends of the same parts, so the two choose the
    end together, from the tokens before the next beginning.
    """
    log_chances = _log_chances(tags)
    begins = log_chances[:, BEGINS]
    odds_of_inside = log_chances[:, INSIDE] - np.logaddexp(begins, log_chances[:, OUTSIDE])
    for first, stop in pairwise([*_beginnings(log_chances).tolist(), len(tags)]):
        as_last = _log_chances(end_logits[first:stop] + np.append(0, odds_of_inside[first + 1 : stop].cumsum()))
        yield first, first + int(as_last.argmax()), float(np.exp(begins[first] + as_last.max()))


def tagged_parts(logits: Logits, contexts: Sequence[str]) -> list[list[Answer]]:
    """For each question, its distinct parts in passage order. Where they are fewer than two, the list is empty."""
    if Parts.name not in logits.arrays:
        return [[] for _ in contexts]
    bounds = np.searchsorted(logits.window_question, np.arange(len(contexts) + 1))
    found = []
    for question, context in enumerate(contexts):
        rows = _central_rows(logits, range(*bounds[question : question + 2]))
        rows = rows[logits.char_ends[rows] > logits.char_starts[rows]]  # a blank cannot start or end a part
        spans = token_spans(logits.arrays[Parts.name][rows], logits.spans[rows, 1])
        parts = _distinct(_in_whole_words(spans, logits.char_starts[rows], logits.char_ends[rows], context))
        found.append(parts if len(parts) > 1 else [])
    return found


def _central_rows(logits: Logits, windows: range) -> np.ndarray:
    """Each of a passage's tokens once, in order, from the window in which it has most text on both sides."""
    rows, places, margins = [], [], []
    for window in windows:
        own = np.arange(*logits.window_offsets[window : window + 2])
        before = np.arange(len(own))
        rows.append(own)
        places.append(logits.arrays["first_tokens"][window] + before)
        margins.append(np.minimum(before, before[::-1]))
    place = np.concatenate(places)
    order = np.lexsort((-np.concatenate(margins), place))
    return np.concatenate(rows)[order[np.unique(place[order], return_index=True)[1]]]


def _in_whole_words(
    spans: Iterable[tuple[int, int, float]], starts: np.ndarray, ends: np.ndarray, context: str
) -> list[Answer]:
    """Two parts that overlap once they are widened are one."""
    parts: list[Answer] = []
    for first, last, chance in spans:
        start, end = whole_words(context, int(starts[first]), int(ends[last]))
        if parts and start < parts[-1].end:
            earlier = parts.pop()
            start, chance = earlier.start, min(chance, earlier.confidence)
        parts.append(Answer(context[start:end], start, end, math.log(chance), chance, chance))
    return parts


def _distinct(parts: list[Answer]) -> list[Answer]:
    """A text that is tagged in several places is given once, from the place where it is likeliest."""
    best: dict[str, Answer] = {}
    for part in sorted(parts, key=lambda part: -part.confidence):
        if any(map(str.isalnum, part.text)):  # a stray comma is no part
            best.setdefault(" ".join(part.text.casefold().split()), part)
    return sorted(best.values(), key=lambda part: part.start)


def whole_answer(first: Answer, tagged: list[Answer]) -> list[Answer]:
    """`first` is the span layer's choice. No answer, a yes and a no stand, whatever the tagger has found."""
    if not first.text:
        return []
    return tagged if tagged and first.start != NOWHERE else [first]
