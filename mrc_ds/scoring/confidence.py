"""The chance that an answer is right, from one question and one passage alone, so that passages can be compared."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from functools import lru_cache

import numpy as np

from mrc_ds.data.examples import NOWHERE, Example
from mrc_ds.data.words import UNSPACED
from mrc_ds.outputs.answer import Answer, Decoded
from mrc_ds.outputs.lookup import outputs_in
from mrc_ds.runs.logits import Logits
from mrc_ds.runs.spec import Calibration
from mrc_ds.scoring.decoder import decode
from mrc_ds.scoring.quotation import with_sentence
from mrc_ds.settings.groups import AnswerSettings

_NEAR = 300  # characters on each side of an answer
_STEM = 5  # characters of a word that are looked for, so that its ending may differ
_MOST_TERMS = 200
_LEAST_SHARE = 0.2  # of a text's letters, by their bytes, that makes it a text in their script and not in Latin
_LEAST_KANA = 0.05  # of its Chinese characters, that makes it Japanese
_SCRIPTS = {"HIRAGANA": "kana", "KATAKANA": "kana", "KATAKANA-HIRAGANA": "kana", "FULLWIDTH": "LATIN"}
# Each pair of neighbours in a script without spaces, and the words of any other.
_TERMS = re.compile(rf"(?=([{UNSPACED}]{{2}}))|([^\W{UNSPACED}]+)")


@lru_cache(1 << 16)
def _script_of_letter(letter: str) -> str:
    """A letter's Unicode name begins with its script."""
    first = unicodedata.name(letter, "").partition(" ")[0]
    return _SCRIPTS.get(first, first)


def _script(text: str) -> str | None:
    """Every language writes names in Latin letters, so a text is Latin only if it has little else."""
    sizes: Counter[str] = Counter()
    for letter, count in Counter(text).items():
        if letter.isalpha():
            sizes[_script_of_letter(letter)] += count * len(letter.encode())
    if sizes["kana"] > _LEAST_KANA * sizes["CJK"]:
        sizes["kana"] += sizes.pop("CJK", 0)
    common = (script for script, size in sizes.most_common() if size >= _LEAST_SHARE * sizes.total())
    return next((script for script in common if script != "LATIN"), "LATIN") if sizes else None


def overlap(question: str, context: str, answer: Answer) -> tuple[float, float]:
    """The share of the question's words that stand near the answer, and the share that are absent only because the
    passage is in another script. Longer words, being rarer, count for more."""
    near = context[max(answer.start - _NEAR, 0) : answer.end + _NEAR].casefold()
    terms = [pair or word for pair, word in _TERMS.findall(question.casefold())[:_MOST_TERMS]]
    asked = _script(question)
    differs = asked is not None and _script(near) not in (asked, None)
    own = {asked, "CJK"} if asked == "kana" else {asked}
    found = unreadable = total = 0
    for term in terms:
        total += (weight := min(len(term.encode()), 2 * _STEM))
        if term[:_STEM] in near:
            found += weight
        elif differs and _script_of_letter(term[0]) in own:
            unreadable += weight
    return found / max(total, 1), unreadable / max(total, 1)


def spans_among(answers: Sequence[Answer]) -> list[Answer]:
    return [answer for answer in answers if answer.start != NOWHERE]


def evidence(decoded: Decoded, examples: Sequence[Example], settings: AnswerSettings) -> np.ndarray:
    """For each question's best span, what `Calibration` weighs, in its order. Zeros where there is no span."""
    rows = np.zeros((len(examples), len(astuple(Calibration()))))
    for question, (example, answers) in enumerate(zip(examples, decoded.answers, strict=True)):
        if spans := spans_among(answers)[: settings.n_best_size]:
            best, null = decoded.decisions.best[question], decoded.decisions.null[question]
            log_share = -np.logaddexp.reduce([span.score - spans[0].score for span in spans])
            rows[question] = 1, best, best - null, log_share, *overlap(example.question, example.context, spans[0])
    return rows


def chances(rows: np.ndarray, calibration: Calibration | None) -> np.ndarray:
    """From the rows of `evidence`."""
    found: np.ndarray = np.exp(-np.logaddexp(0, -(rows * astuple(calibration or Calibration())).sum(axis=1)))
    return found


def confident_answers(
    logits: Logits,
    examples: Sequence[Example],
    settings: AnswerSettings,
    calibration: Calibration | None,
    at_least: int | None = None,
    cut: Mapping[str, str] | None = None,
) -> Decoded:
    """As `decode`, with the parts, each answer's confidence, and no answer first if that is under `min_confidence`.

    `cut` has the start that was read of each question that is too long.
    """
    contexts = [example.context for example in examples]
    decoded = decode(logits, contexts, settings, at_least)
    calibrated = calibration is not None
    best = chances(evidence(decoded, examples, settings), calibration).tolist()
    ranked = [_with_confidence(*pair, calibrated) for pair in zip(decoded.answers, best, strict=True)]
    decoded = Decoded(ranked, decoded.decisions, [own[:1] if own[0].text else [] for own in ranked])
    for output in outputs_in(logits):
        decoded = output.add_to(decoded, logits, contexts)
    # Each part is held to `min_confidence` by itself, as the span layer is always torn between the parts.
    ranked, parts = (
        decoded.answers,
        [[a for a in own if a.confidence >= settings.min_confidence] for own in decoded.parts],
    )
    for own in parts if settings.within_blocks else ():
        own[:] = [
            replace(a, text=(text := a.text.partition("\n\n")[0]), end=a.end - len(a.text) + len(text)) for a in own
        ]
    for answers, null in zip(ranked, decoded.decisions.null.tolist(), strict=True):
        if answers[0].text and answers[0].confidence < settings.min_confidence:
            unranked = Answer("", NOWHERE, NOWHERE, null, 0.0, calibrated=calibrated)
            nothing = next((answer for answer in answers if not answer.text), unranked)
            answers[:] = [nothing, *(answer for answer in answers if answer.text)]
    for example, answers in zip([*examples, *examples], [*ranked, *parts], strict=True):
        answers[:] = [with_sentence(answer, example.context) for answer in answers]
        if cut and example.question in cut:
            answers[:] = [replace(answer, question_cut_to=cut[example.question]) for answer in answers]
    return Decoded(ranked, decoded.decisions, parts)


def _with_confidence(answers: list[Answer], chance: float, calibrated: bool) -> list[Answer]:
    """`chance` is the best span's. Another falls short of it as its score does, and can be right only in its stead."""
    rated, best, left = [], None, 1.0
    for a in answers:
        if a.start == NOWHERE:
            confidence = a.probability if a.text else 0.0  # a yes or no has the classifier's
            left -= confidence
        elif best is None:
            confidence, best = left * chance, a
        else:
            confidence = left * min(chance * math.exp(min(a.score - best.score, 0)), 1 - chance)
        is_yes_or_no = a.start == NOWHERE and bool(a.text)
        fitted = calibrated and not is_yes_or_no
        rated.append(Answer(a.text, a.start, a.end, a.score, a.probability, confidence, calibrated=fitted))
    return rated
