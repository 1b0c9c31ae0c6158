import gzip
import json

import pytest

from mrc_ds.data.examples import Example, Reference
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.scoring.metrics import Scorer
from mrc_ds.settings.groups import MetricSettings
from tests.support.files import SAMPLE, read_json, shared, write_lines


@pytest.mark.parametrize(
    ("golden", "data", "metric"),
    [
        ("cmrc2018-dev", "cmrc2018/dev", "cmrc"),
        ("cmrc2018-dev", "cmrc2018/dev.original-format", "cmrc"),
        ("drcd-dev", "drcd/dev", "cmrc"),
        ("squad-dev-v1.1", "squad/dev-v1.1", "squad"),
        ("squad-dev-v2.0.half", "squad/dev-v2.0.half", "squad"),
        ("cjrc-dev", "cjrc/dev", "cjrc"),
    ],
)
def test_every_question_scores_as_the_official_scorer_has_it(cli, golden, data, metric):
    data, predictions = shared(f"data/{data}.json.gz"), shared(f"golden/{golden}.predictions.json.gz")
    wanted = json.loads(gzip.decompress(shared(f"golden/{golden}.expected.json.gz").read_bytes()))
    per_question = wanted.pop("per_question")  # of those that have a prediction
    assert len(per_question) == wanted["total"] - wanted["missing"]
    found = json.loads(cli("evaluate", data, predictions))
    assert found["metric"] == metric
    assert {key: found[key] for key in ("exact_match", "f1", "total", "missing")} == pytest.approx(wanted, abs=1e-5)
    examples = read_files([data], Use.SCORE).examples
    scores = Scorer(metric).scores(examples, json.loads(gzip.decompress(predictions.read_bytes())))
    for example, score in zip(examples, scores, strict=True):
        assert list(score) == pytest.approx(per_question.get(example.id, [0, 0]), abs=1e-5), example.id
    assert ("civil" in found, "unanswerable" in found) == (metric == "cjrc", "cjrc" in golden or "v2" in golden)


@pytest.mark.parametrize(
    ("language", "prediction", "reference", "wanted"),
    [
        ("de", "„der Rhein“", "Rhein", (1, 1)),
        ("en", "der Rhein", "the Rhein", (0, 2 / 3)),
        ("es", "¿los gatos?", "gatos", (1, 1)),
        ("zh", "北京 大学。", "北京", (0, 2 / 3)),
        ("ja", "ひらがな", "かな", (0, 1 / 3)),
        ("ar", "الكتاب", "كتاب", (1, 1)),
        ("th", "กขค", "กข", (0, 0.8)),
    ],
)
def test_mlqa(language, prediction, reference, wanted):
    assert Scorer("mlqa", language).score(
        Example("q", "", "", (Reference(reference, 0),)), prediction
    ) == pytest.approx(wanted)


def test_auto_chooses_by_the_text(caplog):
    for language, metric in (("zh", "cmrc"), ("ja", "mlqa"), ("en", "squad")):
        examples = read_files([SAMPLE / f"dev.{language}.json"], Use.SCORE).examples
        assert Scorer.for_data(examples, MetricSettings()).metric == metric
        assert f"with the {metric} metric" in caplog.text
        assert Scorer.for_data(examples, MetricSettings(language="no")) == ("mlqa", "no")


def test_korean_is_scored_as_korquad_does():
    cases = read_json(shared("golden/korean.json"))["cases"]
    examples = [
        Example(
            str(number),
            "어디입니까?",
            f"이 글에는 {case['reference']}에 대한 설명이 있다.",
            (Reference(case["reference"], 6),),
        )
        for number, case in enumerate(cases)
    ]
    for settings in (MetricSettings(), MetricSettings(language="ko-KR")):
        scorer = Scorer.for_data(examples, settings)
        assert scorer.metric == "korquad"
        for example, case in zip(examples, cases, strict=True):
            assert scorer.score(example, case["prediction"]) == pytest.approx((case["exact_match"], case["f1"])), case


def test_drcds_own_paper_counts_characters_in_any_order(cli):
    files = shared("data/drcd/dev.json.gz"), shared("golden/drcd-dev.predictions.json.gz")
    assert json.loads(cli("evaluate", *files, "--metric", "drcd"))["f1"] == pytest.approx(58.4, abs=0.05)
    assert Scorer("drcd").score(Example("q", "", "", (Reference("臺北、高雄", 0),)), "高雄和臺北") == (0, 8 / 9)


@pytest.mark.parametrize("sizes", [{"zh": 16, "en": 16, "ja": 16}, {"zh": 1, "en": 80}, {"zh": 80, "en": 1}])
def test_each_language_of_a_mixed_file_scores_as_it_does_alone(sizes, cli, tmp_path):
    def evaluated(languages):
        rows = [
            example.to_row() | {"id": f"{language}-{example.id}"}
            for language in languages
            for example in read_files([SAMPLE / f"train.{language}.json"], Use.SCORE).examples[: sizes[language]]
        ]
        near_misses = {row["id"]: row["answers"]["text"][0] + row["context"][:2] for row in rows}
        files = write_lines(tmp_path / "data.jsonl", rows), write_lines(tmp_path / "p.json", [near_misses])
        return json.loads(cli("evaluate", *files))

    whole, alone = evaluated(sizes), [evaluated([language]) for language in sizes]
    assert whole["metric"] == "mixed"
    for part in alone:
        assert whole[part["metric"]] == {key: part[key] for key in ("exact_match", "f1", "total")}
    assert whole["f1"] == pytest.approx(sum(part["f1"] * part["total"] for part in alone) / whole["total"])


@pytest.mark.parametrize(
    ("data", "metric"),
    [("cmrc2018/train", "cmrc"), ("xquad/zh", "cmrc"), ("squad/train-v2.0.cut", "squad"), ("xquad/vi", "squad")],
)
def test_a_set_in_one_language_is_not_taken_for_mixed(data, metric):
    examples = read_files([shared(f"data/{data}.json.gz")], Use.SCORE).examples
    assert Scorer.for_data(examples, MetricSettings()).metric == metric


def test_questions_that_nobody_labelled_are_left_out_of_the_scores():
    examples = [Example("a", "?", "in 1987", (Reference("1987", 3),)), Example("b", "?", "in 1988")]
    found = Scorer("squad").metrics(examples, {"a": "1987"})
    assert (found["f1"], found["total"], found["missing"], found["unlabelled"]) == (100, 1, 0, 1)


def test_prediction_files(cli, tmp_path):
    data = write_lines(
        tmp_path / "d.jsonl", [{"id": n, "question": "?", "context": "in 1987", "answer": 1987} for n in (1, 2)]
    )
    for rows in ([{"1": 1987}], [{"id": 1, "prediction_text": "1987"}]):
        found = json.loads(cli("evaluate", data, write_lines(tmp_path / "p.json", rows)))
        assert (found["exact_match"], found["total"], found["missing"]) == (50, 2, 1)
    assert "answers none of these" in cli("evaluate", data, write_lines(tmp_path / "p.json", [{"x": "y"}]), status=2)
    assert "is not text" in cli("evaluate", data, write_lines(tmp_path / "p.json", [{"1": [["a"]]}]), status=2)
