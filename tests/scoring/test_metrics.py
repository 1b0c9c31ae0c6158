import gzip
import json

import pytest

from mrc_ds.data.examples import Example, Reference
from mrc_ds.data.reading import Use, read_files
from mrc_ds.scoring.metrics import Scorer
from mrc_ds.settings.groups import MetricSettings
from tests.support.files import SAMPLE, shared, write_lines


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


def test_prediction_files(cli, tmp_path):
    data = write_lines(
        tmp_path / "d.jsonl", [{"id": n, "question": "?", "context": "in 1987", "answer": 1987} for n in (1, 2)]
    )
    for rows in ([{"1": 1987}], [{"id": 1, "prediction_text": "1987"}]):
        found = json.loads(cli("evaluate", data, write_lines(tmp_path / "p.json", rows)))
        assert (found["exact_match"], found["total"], found["missing"]) == (50, 2, 1)
    assert "answers none of these" in cli("evaluate", data, write_lines(tmp_path / "p.json", [{"x": "y"}]), status=2)
    assert "is not text" in cli("evaluate", data, write_lines(tmp_path / "p.json", [{"1": ["a"]}]), status=2)
