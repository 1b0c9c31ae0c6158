"""From tags to parts, and from parts to scores."""

import gzip
import json
from dataclasses import replace

import numpy as np
import pytest

from mrc_ds.analysis.comparison import compare_predictions
from mrc_ds.analysis.decodings import Predictions
from mrc_ds.data.examples import Example, Reference
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.runs.logits import Logits
from mrc_ds.scoring.error_types import error_type
from mrc_ds.scoring.metrics import Scorer
from mrc_ds.scoring.results import judge
from mrc_ds.settings.groups import AnswerSettings
from tests.support.files import shared

MULTISPAN = Scorer("multispan")
# The chances of lying outside, beginning a part and lying inside one. A small letter is less sure.
_CHANCES = {".": (0.98, 0.01, 0.01), "B": (0.05, 0.9, 0.05), "I": (0.05, 0.05, 0.9), "b": (0.5, 0.4, 0.1)}
_CHANCES["i"] = (0.65, 0.05, 0.3)


def asked(context, *answers):
    parts = [[Reference(text, context.index(text)) for text in own] for own in answers]
    return Example("q", "?", context).with_answers(parts)


def judged(example, windows, null=-9.0, kind=None, ends=(), **settings):
    """A character is a token. `windows` has the tags of each, by its first token. The span layer picks token 0.

    It also leans towards the `ends`.
    """
    places = np.concatenate([first + np.arange(len(tags), dtype=np.int32) for first, tags in windows.items()])
    chances = np.array([_CHANCES[tag] for tags in windows.values() for tag in tags], np.float32)
    spans = np.where(places == 0, 1, -9)[:, None].repeat(2, axis=1).astype(np.float32)
    spans[np.isin(places, ends), 1] += 3
    logits = Logits(
        ids=[example.id],
        abstains=True,
        window_question=np.zeros(len(windows), np.int32),
        window_offsets=np.cumsum([0, *map(len, windows.values())]),
        spans=spans,
        char_starts=places,
        char_ends=places + 1,
        null=np.full(len(windows), null, np.float32),
        arrays={"tags": np.log(chances), "first_tokens": np.array(list(windows), np.int32)}
        | ({} if kind is None else {"kinds": np.eye(4, dtype=np.float32)[[kind]]}),
    )
    return judge([example], logits, AnswerSettings(scoring="raw", **settings), MULTISPAN)


@pytest.mark.parametrize(
    ("context", "windows", "parts"),
    [
        ("甲乙丙丁戊己", {0: ".BIBI."}, ["乙丙", "丁戊"]),
        ("甲乙丙丁戊己", {0: ".BI..b"}, ["乙丙", "己"]),
        ("甲乙丙丁戊己", {0: "...BI."}, ["甲"]),  # with fewer than two parts, the span layer answers
        ("甲乙丙乙戊，", {0: ".B.B.B"}, ["甲"]),  # a repeated text and a comma are no further parts
        ("x Alder, Birch", {0: "...B.B.....BI."}, ["Alder", "Birch"]),
        # Each window is wrong at the edge that the other one covers, and a part lies across the change.
        ("甲乙丙丁戊己庚辛壬癸", {0: "B...B.BB", 2: "BB.I...B"}, ["甲", "戊己", "癸"]),
    ],
)
def test_tags_become_parts(context, windows, parts):
    results = judged(asked(context, parts), windows)
    assert results.predictions == {"q": parts}
    assert [context[part.start : part.end] for part in results.decoded.parts[0]] == parts
    assert results.metrics["exact_match"] == 100


def test_the_span_layer_settles_the_end_only_where_the_tagger_is_unsure():
    example = asked("甲乙丙丁戊己庚辛壬", ["乙丙丁", "己庚"])
    assert judged(example, {0: ".Bii.BI.."}).predictions == {"q": ["乙", "己庚"]}
    assert judged(example, {0: ".Bii.BI.."}, ends=[3, 8]).predictions == {"q": ["乙丙丁", "己庚"]}


def test_no_answer_a_yes_and_the_least_confidence_hold_for_parts_too():
    example, windows = asked("甲乙丙丁戊己", ["乙丙", "己"]), {0: ".BI..b"}
    assert [part.confidence for part in judged(example, windows).decoded.parts[0]] == pytest.approx(
        [0.8, 0.4], abs=0.01
    )
    assert judged(example, windows, min_confidence=0.6).predictions == {"q": ["乙丙"]}
    assert judged(example, windows, kind=1).predictions == {"q": ["YES"]}
    # The best span scores 2, and with 2 log 2 for the two parts, 3.39.
    assert [judged(example, windows, null=null).predictions["q"] for null in (3.3, 3.5)] == [["乙丙", "己"], []]
    silent = judged(example, windows, null=9.0)
    assert silent.predictions == {"q": []}
    best = silent.metrics["best_threshold"]
    again = judged(example, windows, null=9.0, null_score_diff_threshold=best["null_score_diff_threshold"])
    assert best["exact_match"] == again.metrics["exact_match"] == 100


def test_the_metric_equals_the_official_scorer(cli):
    data, predictions = shared("data/multispanqa/valid.json.gz"), shared("golden/multispanqa-valid.predictions.json.gz")
    expected = json.loads(gzip.decompress(shared("golden/multispanqa-valid.expected.json.gz").read_bytes()))
    found = json.loads(cli("evaluate", data, predictions))
    found |= {"exact_match_f1": found["exact_match"], "overlap_f1": found["f1"]}
    assert found["metric"] == "multispan"
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-5)


def test_alternatives_missing_predictions_and_other_metrics():
    example = asked("Ann met Bo and Cy.", ["Ann", "Cy"], ["Bo"])
    assert [MULTISPAN.score(example, own).exact_match for own in (["cy", "Ann"], "Bo", ["Ann"], [])] == [1, 1, 0, 0]
    assert Scorer("squad").score(example, ["Ann", "Cy"]) == (1, 1)
    assert Scorer("squad").score(example, "Ann") == (0, pytest.approx(2 / 3))
    unanswerable = replace(example, references=())
    assert [MULTISPAN.summary([unanswerable], own)["f1"] for own in ({"q": []}, {"q": ""}, {})] == [100, 100, 0]


def test_a_partly_right_answer_has_an_error_type():
    results = judged(example := asked("甲乙丙丁戊己", ["乙", "丁", "己"]), {0: ".B.B.."})
    score = MULTISPAN.score(example, results.predictions["q"])
    assert error_type(example, results.decoded.parts[0], score) == "inside the answer"


def test_a_comparison_averages_over_parts_as_the_metric_does(tmp_path):
    examples = read_files([shared("data/multispanqa/valid.json.gz")], Use.SCORE).examples[:60]
    sides = [{e.id: [part.text for part in e.parts[:count]] for e in examples} for count in (1, 2)]
    a, b = ([Predictions(tmp_path, side, None)] for side in sides)
    found = compare_predictions(examples, a, b, MULTISPAN, resamples=400)
    for key in ("exact_match", "f1"):
        scores = [MULTISPAN.summary(examples, side)[key] for side in sides]
        assert [found["a"][key], found["b"][key]] == pytest.approx(scores)
        low, high = found["interval_95"][key]
        assert 0 < low < scores[1] - scores[0] < high < low + 15
    assert found["fixed"] == [e.id for e in examples if MULTISPAN.score(e, sides[1][e.id]).exact_match]
