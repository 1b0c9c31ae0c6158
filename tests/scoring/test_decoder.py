from dataclasses import replace

import numpy as np
import pytest

from mrc_ds.data.examples import Example, Reference
from mrc_ds.outputs.answer import Answer
from mrc_ds.runs.logits import Logits
from mrc_ds.scoring.confidence import confident_answers
from mrc_ds.scoring.decoder import decode
from mrc_ds.scoring.error_types import error_type
from mrc_ds.scoring.metrics import Score, Scorer
from mrc_ds.scoring.results import judge
from mrc_ds.settings.groups import AnswerSettings
from tests.support.logits import CONTEXT, logits_of


def random_windows(seed, questions=30):
    rng = np.random.default_rng(seed)
    return [
        (question, first, rng.normal(0, 2, (int(rng.integers(12, 31)), 2)), rng.normal(7, 2))
        for question in range(questions)
        for first in (0, 15, 30)[: question % 3 + 1]
    ]


def literal_ranking(windows, settings):
    raw = {}
    for _, first, spans, _ in windows:
        starts, ends = (np.argsort(-spans[:, side])[: settings.n_best_size] for side in (0, 1))
        for i in starts:
            for j in ends:
                if 0 <= j - i < settings.max_answer_length:
                    raw[first + i, first + j] = max(raw.get((first + i, first + j), -np.inf), spans[i, 0] + spans[j, 1])
    mean = np.mean([j - i for i, j in raw])
    penalty = {"raw": lambda d: 0, "linear": lambda d: d, "ilf": lambda d: d * abs(d / mean - 1) if mean else 0}[
        settings.scoring
    ]
    scores = {(i, j + 1): score - settings.ilf_mu * penalty(j - i) for (i, j), score in raw.items()}
    return sorted(scores.items(), key=lambda item: -item[1])[: settings.n_best_size], max(raw.values())


@pytest.mark.parametrize("scoring", ["raw", "ilf", "linear"])
@pytest.mark.parametrize(("n_best", "longest"), [(20, 64), (10, 5), (20, 1)])
def test_decoding_equals_its_definition(scoring, n_best, longest):
    windows = random_windows(n_best)
    settings = AnswerSettings(
        scoring=scoring, ilf_mu=0.3, n_best_size=n_best, max_answer_length=longest, null_score_diff_threshold=-0.5
    )
    plain, abstaining = (
        decode(logits_of(windows, abstains), [CONTEXT] * 30, settings).answers for abstains in (False, True)
    )
    for question, answers in enumerate(plain):
        own = [window for window in windows if window[0] == question]
        ranking, best_raw = literal_ranking(own, settings)
        assert [(answer.start, answer.end) for answer in answers] == [span for span, _ in ranking]
        assert [answer.score for answer in answers] == pytest.approx([score for _, score in ranking])
        assert all(answer.text == CONTEXT[answer.start : answer.end] for answer in answers)
        assert sum(answer.probability for answer in answers) == pytest.approx(1)
        empty = min(window[3] for window in own) - best_raw > -0.5
        assert abstaining[question][0].text == ("" if empty else answers[0].text)
    assert 0 < sum(not answers[0].text for answers in abstaining) < 30


def test_expected_scoring_takes_the_span_with_the_best_expected_em_and_f1():
    logits, scorer = logits_of(random_windows(3)), Scorer("cmrc")
    linear, expected = (
        decode(logits, [CONTEXT] * 30, AnswerSettings(scoring=scoring, n_best_size=8)).answers
        for scoring in ("linear", "expected")
    )

    def gain(answer, truths):
        examples = [Example("q", "?", CONTEXT, (Reference(truth.text, truth.start),)) for truth in truths]
        return sum(t.probability * sum(scorer.score(e, answer.text)) for t, e in zip(truths, examples, strict=True))

    for plain, found in zip(linear, expected, strict=True):
        assert [answer.text for answer in found] == [a.text for a in sorted(plain, key=lambda a: -gain(a, plain))]
        assert {a.text: a.score for a in found} == {a.text: a.score for a in plain}
    assert any(plain[0].text != found[0].text for plain, found in zip(linear, expected, strict=True))
    more = decode(logits, [CONTEXT] * 30, AnswerSettings(scoring="expected", n_best_size=8), at_least=30).answers
    assert [found[0].text for found in more] == [found[0].text for found in expected]


def test_a_minimum_confidence_puts_no_answer_first_and_keeps_the_rest():
    logits, examples = logits_of(random_windows(4)), [Example(str(n), CONTEXT[:4], CONTEXT) for n in range(30)]
    plain = confident_answers(logits, examples, AnswerSettings(), None).answers
    least = float(np.median([answers[0].confidence for answers in plain]))
    careful = confident_answers(logits, examples, AnswerSettings(min_confidence=least), None).answers
    longer = confident_answers(logits, examples, AnswerSettings(), None, at_least=50).answers
    for answers, found, more in zip(plain, careful, longer, strict=True):
        confidences = [answer.confidence for answer in answers]
        assert confidences == sorted(confidences, reverse=True) == [a.confidence for a in more[: len(answers)]]
        assert 0 < confidences[-1] < confidences[0] < 1
        assert found[confidences[0] < least :] == answers
    assert [(found[0].start, found[0].confidence) for found in careful if not found[0].text] == [(-1, 0)] * 15


def test_questions_with_no_candidate_still_get_an_answer():
    backwards = np.array([[0, 9], [3, 0], [8, 0]])
    logits = logits_of([(0, 0, backwards, 0), (1, 0, np.zeros((0, 2)), 0)])
    answers = decode(logits, [CONTEXT, ""], AnswerSettings(n_best_size=1)).answers
    assert [found[0].text for found in answers] == [CONTEXT[0], ""]


def test_yes_or_no_needs_the_lead_in_the_mean_over_the_windows():
    spans = np.ones((2, 2))
    kinds = np.log([[0.1, 0.7, 0.1, 0.1], [0.4, 0.3, 0.2, 0.1], [0.1, 0.1, 0.5, 0.3], [0.8, 0.05, 0.1, 0.05]])
    logits = logits_of([(0, 0, spans, 9), (0, 2, spans, 9), (1, 0, spans, 0), (1, 2, spans, 0)], True, kinds)
    yes, span = (found[0] for found in decode(logits, [CONTEXT] * 2, AnswerSettings()).answers)
    assert (yes.text, yes.probability, span.start) == ("YES", pytest.approx(0.5), 0)


def test_the_best_threshold_gives_the_score_that_it_claims(tmp_path):
    logits_of(random_windows(1), abstains=True).save(tmp_path / "logits")
    logits, settings, scorer = Logits.load(tmp_path / "logits"), AnswerSettings(scoring="linear"), Scorer("cmrc")
    spans = decode(replace(logits, abstains=False), [CONTEXT] * 30, settings).answers
    examples = [
        Example(str(n), "?", CONTEXT, (Reference(a.text, a.start),) * (n % 2)) for n, (a, *_) in enumerate(spans)
    ]
    best = judge(examples, logits, settings, scorer).metrics["best_threshold"]

    def f1(threshold):
        return judge(examples, logits, replace(settings, null_score_diff_threshold=threshold), scorer).metrics["f1"]

    assert f1(best["null_score_diff_threshold"]) == pytest.approx(best["f1"])
    assert best["f1"] >= max(map(f1, np.linspace(-10, 10, 41))) - 1e-9


@pytest.mark.parametrize(
    ("start", "end", "wanted"),
    [(11, 13, "inside"), (10, 20, "contains"), (5, 12, "overlaps"), (15, 18, "misses"), (-1, -1, "misses")],
)
def test_error_types(start, end, wanted):
    example = Example("q", "?", CONTEXT, (Reference(CONTEXT[10:15], 10),))
    assert error_type(example, Answer(CONTEXT[start:end], start, end, 0, 1), Score(0, 0)) == f"{wanted} the answer"
