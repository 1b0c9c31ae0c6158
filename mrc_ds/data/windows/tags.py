"""The labels of the tagging layer: whether each token of a window begins a part, lies inside one, or outside."""

from collections.abc import Sequence

import numpy as np

OUTSIDE, BEGINS, INSIDE = range(3)
IGNORED = -1  # the token counts for nothing in the loss

TokenSpan = tuple[int, int]  # the first and the last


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


def boundaries(tags: np.ndarray) -> np.ndarray:
    """[tokens, 2]: whether each token is the first of a part, and whether it is the last."""
    goes_on = np.append(tags[1:] == INSIDE, False)
    return np.stack([tags == BEGINS, (tags > OUTSIDE) & ~goes_on], axis=1)
