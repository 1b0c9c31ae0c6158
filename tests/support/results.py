"""Result folders from logits that a test chooses, decoded, scored and stored by the product."""

import numpy as np

from mrc_ds.runs.logits import Carried, Logits, evidence_of
from mrc_ds.scoring.metrics import Scorer
from mrc_ds.scoring.results import judge
from mrc_ds.settings.groups import AnswerSettings


def pointing_at(spans, length, likeness=0.6, language="en"):
    """One translation for each question, which is sure of the tokens `spans[question]` in a passage of that length."""
    evidence = []
    for span in spans:
        chances = np.zeros((length, 3))
        chances[span.start, 0] = chances[span.stop - 1, 1] = chances[span, 2] = 1
        evidence.append(evidence_of(chances)[:, None])
    return Carried((language,), np.concatenate(evidence), np.full((len(spans), 1), likeness, np.float32))


def write_results(path, examples, liked, metric="cmrc", carried=None, abstains=False, **answers):
    """`liked` has, for each question, the texts that the model favours with their logits. A character is a token."""
    offsets = np.cumsum([0, *(len(example.context) for example in examples)])
    spans = np.full((offsets[-1], 2), -20, np.float32)
    for offset, example, texts in zip(offsets[:-1], examples, liked, strict=True):
        for text, logit in texts.items():
            start = offset + example.context.index(text)
            for at, side in ((start, 0), (start + len(text) - 1, 1)):
                spans[at, side] = max(spans[at, side], logit)
    places = np.concatenate([np.arange(len(example.context), dtype=np.int32) for example in examples])
    logits = Logits(
        ids=[example.id for example in examples],
        abstains=abstains,
        window_question=np.arange(len(examples), dtype=np.int32),
        window_offsets=offsets,
        spans=spans,
        char_starts=places,
        char_ends=places + 1,
        null=np.zeros(len(examples), np.float32),
        carried=carried,
    )
    judge(examples, logits, AnswerSettings(**{"scoring": "raw"} | answers), Scorer(metric)).save(path)
    return path
