"""Some written questions go with a second passage, which lacks the answer, so that a student learns to abstain."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mrc_ds.data.examples import Example, Reference
from mrc_ds.generation import grounding, prompts
from mrc_ds.language_models.contract import LanguageModel
from mrc_ds.search.negatives import wrong_passages


def on_near_passages(found: Sequence[grounding.Placed], share: float) -> list[Example]:
    """So many of the questions again, each on the most similar other passage that lacks its answer, or its sentence."""
    return wrong_passages(
        [
            replace(own, references=(Reference(own.context[start:end].strip(), start),))
            if random.Random(own.question).random() < share
            else replace(own, references=None)
            for own, (start, end) in found
        ],
        1,
    )


def without_an_answer(
    near: Sequence[Example], model: LanguageModel, journal: Path, most_tokens: int, dropped: Counter[str]
) -> list[Example]:
    """Those for which the model says so. Another lease lacks this lease's rent, but answers "What is the rent?"."""
    tasks = [prompts.answering(own, is_chat=model.is_chat, most_tokens=most_tokens) for own in near]
    replies = model.replies([task.prompt for task in tasks], journal, "Checking near passages") if tasks else []
    kept = [own for own, reply in zip(near, replies, strict=True) if grounding.says_none(reply)]
    dropped["the near passage may answer it"] += len(near) - len(kept)
    return kept
