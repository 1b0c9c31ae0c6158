"""Which answers a model cannot learn or give, because no window holds them or they are too long."""

from collections.abc import Sequence
from typing import NamedTuple

from mrc_ds.data.examples import NOWHERE, Example, Kind
from mrc_ds.data.windows.windower import Windower, answer_tokens


class Reach(NamedTuple):
    """Of the questions whose answer is a span. One is within reach if any of its references is."""

    lengths: dict[str, int]  # the tokens in each question's shortest reference, by its id
    in_no_window: list[str]
    too_long: list[str]
    without_tokens: list[str]  # the tokenizer drops all of the answer's characters

    @classmethod
    def of(cls, examples: Sequence[Example], windower: Windower, max_answer_length: int) -> "Reach":
        examples = [example for example in examples if example.kind is Kind.SPAN]
        passages = windower.tokenizer.tokenize(example.context for example in examples)
        questions = windower.tokenizer.token_ids(example.question for example in examples)
        reach = cls({}, [], [], [])
        for example in examples:
            passage = passages[example.context]
            located = [reference for reference in example.references or () if reference.start != NOWHERE]
            answers = [tokens for reference in located if (tokens := answer_tokens(passage, reference))]
            if not answers:
                reach.without_tokens.append(example.id)
                continue
            reach.lengths[example.id] = min(end - start + 1 for start, end in answers)
            if reach.lengths[example.id] > max_answer_length and not example.has_parts:  # a tagged part has no limit
                reach.too_long.append(example.id)
            windows = windower.frames(questions[example.question], passage, windower.settings.max_seq_length).spans
            if not any(first <= start and end < last for start, end in answers for first, last in windows):
                reach.in_no_window.append(example.id)
        return reach

    @property
    def total(self) -> int:
        return len(self.lengths) + len(self.without_tokens)

    def describe(self, name: str, max_answer_length: int) -> str:
        lost = self.in_no_window + self.without_tokens
        line = f"Of the {self.total} answers in {name}, {len(lost)} lie in no window"
        line += f" (the first is that of {lost[0]})" if lost else ""
        return f"{line}, and {len(self.too_long)} are longer than the {max_answer_length} tokens that may be given."
