"""The aligned gate: how it moves the logits, and its fit."""

from dataclasses import replace

import numpy as np
import pytest

from mrc_ds.data.examples import Example, Reference
from mrc_ds.outputs.gate import UNFITTED, Gate, fit_gates
from mrc_ds.runs.logits import Carried, Logits
from mrc_ds.scoring.decoder import decode
from mrc_ds.scoring.metrics import Scorer
from mrc_ds.scoring.results import judge
from mrc_ds.settings.groups import AnswerSettings
from tests.support.logits import CONTEXT, logits_of
from tests.support.results import pointing_at

CARRYING = AnswerSettings(xlrc_carry=True, n_best_size=5, scoring="raw")


def side_by_side(*translations):
    languages, evidence, likeness = zip(*translations, strict=True)
    return Carried(sum(languages, ()), np.concatenate(evidence, axis=1), np.concatenate(likeness, axis=1))


def test_each_like_translation_has_its_own_gate_and_counts_before_the_candidates_are_cut(tmp_path):
    rng = np.random.default_rng(0)
    spans, fitted = rng.normal(0, 1, (60, 2)), Gate(0.5, rng.normal(0, 0.05, (9, 2)) + Gate.patterned(0, 1, 1).weights)
    spans[40:44] = -2  # far from the best starts and ends
    whole = side_by_side(
        pointing_at([slice(40, 44)], 60, language="en"),
        pointing_at([slice(41, 44)], 60, language="ja"),
        pointing_at([slice(3, 5)], 60, likeness=0.1, language="de"),
    )
    plain = logits_of([(0, 0, spans[:45], 0), (0, 30, spans[30:], 0)])
    replace(plain, carried=whole._replace(evidence=whole.evidence[np.r_[0:45, 30:60]])).save(tmp_path / "logits")
    logits, settings = Logits.load(tmp_path / "logits"), replace(CARRYING, gates={"en": fitted.numbers()})

    gated = np.mean(
        [gate.own * spans + whole.evidence[:, n] @ gate.weights for n, gate in enumerate((fitted, UNFITTED))], 0
    )
    wanted = sorted(((gated[i, 0] + gated[j, 1], i, j + 1) for j in range(60) for i in range(j + 1)), reverse=True)[:3]
    (found,) = decode(logits, [CONTEXT], settings).answers
    assert [(a.start, a.end) for a in found[:3]] == [(i, j) for _, i, j in wanted]
    assert [a.score for a in found[:3]] == pytest.approx([score for score, *_ in wanted], abs=1e-4)
    assert (found[0].start, found[0].end) == (40, 44)
    alone = decode(plain, [CONTEXT], settings).answers
    for without in ({"xlrc_carry_weight": 0}, {"xlrc_carry_floor": 0.7}, {"xlrc_carry": False}):
        assert decode(logits, [CONTEXT], replace(settings, **without)).answers == alone


def test_whether_to_abstain_is_decided_on_the_target_alone():
    spans = np.random.default_rng(0).normal(0, 1, (60, 2))
    plain = logits_of([(0, 0, spans, 5.0)], abstains=True)
    carried = replace(plain, carried=pointing_at([slice(20, 24)], 60))
    leads = (
        decode(logits, [CONTEXT], replace(CARRYING, n_best_size=20)).decisions.null_lead for logits in (plain, carried)
    )
    assert next(leads) == next(leads) > 0


def questions(seed, own_right, translation_right, peak=5.0, count=300):
    """The target and its translation each point at the answer in that share of the questions, and else elsewhere.

    The target's logits for its choice are about `peak`.
    """
    rng, examples, windows, pointed = np.random.default_rng(seed), [], [], []
    for number in range(count):
        answer, *others = (slice(at, at + 3) for at in rng.choice(np.arange(0, 57, 4), 3, replace=False))
        own, theirs = (
            answer if rng.random() < share else other
            for share, other in zip((own_right, translation_right), others, strict=True)
        )
        spans = rng.normal(0, 0.05 * peak, (60, 2))
        spans[own.start, 0] = spans[own.stop - 1, 1] = peak * rng.uniform(0.9, 1.1)
        examples.append(Example(str(number), "?", CONTEXT, (Reference(CONTEXT[answer], int(answer.start)),)))
        windows.append((number, 0, spans, 0))
        pointed.append(theirs)
    return examples, replace(logits_of(windows), carried=pointing_at(pointed, 60))


@pytest.mark.parametrize("reader", [(0.9, 0.4, 2.0), (0.4, 0.9, 8.0)], ids=["too modest", "too sure"])
def test_a_fit_trusts_a_translation_as_far_as_it_deserves(reader):
    def exact(settings):
        return judge(*questions(1, *reader), settings, Scorer("cmrc")).metrics["exact_match"]

    examples, logits = questions(0, *reader)
    fitted = exact(replace(CARRYING, gates=fit_gates(logits, examples, CARRYING.xlrc_carry_floor)))
    alone, translation_alone = (exact(replace(CARRYING, xlrc_carry_weight=weight)) for weight in (0, 1000))
    assert fitted >= max(alone, translation_alone) > min(alone, translation_alone) + 30
    assert fitted > exact(CARRYING) + 5


def test_a_fit_learns_only_from_spans_with_a_like_translation():
    examples, logits = questions(0, 0.5, 0.9, count=40)
    assert not fit_gates(logits, examples, floor=0.7)
    assert not fit_gates(logits, [replace(example, references=()) for example in examples], floor=0)
    few, one = (
        fit_gates(logits, [e if n < count else replace(e, references=None) for n, e in enumerate(examples)], 0)
        for count in (40, 1)
    )
    strayed = [np.linalg.norm(np.subtract(gates["en"], UNFITTED.numbers())) for gates in (one, few)]
    assert strayed[0] < strayed[1]
