from dataclasses import replace

import numpy as np
import pytest

from mrc_ds.data.examples import Example, Reference
from mrc_ds.runs.logits import Logits
from mrc_ds.scoring.metrics import Scorer
from mrc_ds.scoring.results import judge
from mrc_ds.settings.groups import AnswerSettings
from tests.support.files import SAMPLE, read_json, read_lines
from tests.support.lists import tagger_run
from tests.support.results import write_results

PASSAGE = "甲乙丙丁戊己庚辛壬癸"
ONE = [Example("q", "谁？", PASSAGE, (Reference("丙", 2),))]


@pytest.fixture
def combine(cli, tmp_path):
    def run(*runs, status=0):
        printed = cli("combine", *runs, "--output_dir", tmp_path / "all", status=status)
        return printed if status else read_json(tmp_path / "all/predictions.json")

    return run


def test_the_span_with_the_highest_mean_chance_wins_though_no_run_chose_it(combine, tmp_path):
    liked = [{"甲": 3.0, "丙": 2.9}, {"戊": 13.0, "丙": 12.9}]
    runs = [write_results(tmp_path / str(n), ONE, [own], max_answer_length=1) for n, own in enumerate(liked)]
    assert combine(*runs) == {"q": "丙"}
    (row,) = read_lines(tmp_path / "all/nbest.jsonl")
    assert row["candidates"][0]["probability"] == pytest.approx(1 / (1 + np.exp(0.2)), abs=1e-5)
    assert read_json(tmp_path / "all/metrics.json")["f1"] == 100


@pytest.mark.parametrize(("threshold", "answer"), [(-4.9, "丙"), (-5.1, "")])
def test_the_mean_margin_over_each_runs_own_threshold_decides_to_abstain(combine, tmp_path, threshold, answer):
    """No answer leads by -2 in the first run, which is a margin of about 3, and by -3 in the second."""
    first = write_results(tmp_path / "a", ONE, [{"丙": 1.0}], abstains=True, null_score_diff_threshold=threshold)
    second = write_results(tmp_path / "b", ONE, [{"丙": 1.5}], abstains=True)
    never = write_results(tmp_path / "c", ONE, [{"丙": 9.0}])
    assert read_json(first / "predictions.json") == {"q": ""}
    assert combine(first, second) == combine(first, second, never) == {"q": answer}


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize(
    "answers",
    [
        {"scoring": "linear", "ilf_mu": 0.7},
        {"scoring": "expected", "null_score_diff_threshold": -2},
        {"scoring": "ilf", "min_confidence": 0.03, "n_best_size": 3},
    ],
)
def test_a_run_combined_with_itself_is_unchanged(combine, tmp_path, answers, labelled):
    rng, count = np.random.default_rng(0), 80
    references = ONE[0].references if labelled else None
    examples = [Example(str(n), "谁？", PASSAGE if n else " ", references) for n in range(count)]
    places = np.tile(np.arange(10, dtype=np.int32), count)
    ends = places + (np.arange(len(places)) >= 10)  # the first passage has no token that could be an answer
    spans, null, kinds = (rng.normal(size=shape).astype(np.float32) for shape in ((10 * count, 2), count, (count, 4)))
    ids, windows = [example.id for example in examples], np.arange(count, dtype=np.int32)
    logits = Logits(ids, True, windows, 10 * np.arange(count + 1), spans, places, ends, 2 * null + 1, {"kinds": kinds})
    results = judge(examples, logits, AnswerSettings(**answers), Scorer("cjrc"))
    results.save(run := tmp_path / "run")
    assert {"", "YES", "NO"} < set(results.predictions.values())
    assert combine(run, run) == combine(run, run, run) == results.predictions
    if labelled:
        metrics = read_json(tmp_path / "all/metrics.json")
        assert (metrics["f1"], metrics["metric"]) == (results.metrics["f1"], "cjrc")
    else:
        assert not (tmp_path / "all/metrics.json").exists()


def test_runs_on_different_data_are_refused_and_no_run_is_replaced(combine, cli, tiny, tmp_path):
    def run(name, *examples):
        return write_results(tmp_path / name, examples, [{"丙": 1.0}] * len(examples))

    (example,), first = ONE, run("first", *ONE)
    others = {
        "has the question r": run("more", example, replace(example, id="r")),
        "another text": run("asked", replace(example, question="什么？")),
        "other labels": run("labels", replace(example, references=(Reference("丁", 3),))),
        "several spans": tagger_run(tiny),
        "has no questions.jsonl": tmp_path / "nowhere",
    }
    for message, other in others.items():
        assert message in combine(first, other, status=2)
    assert "at least two" in combine(first, status=2)
    assert not (tmp_path / "all").exists()
    assert "is also the input" in cli("combine", first, first, "--output_dir", first, "--overwrite", status=2)
    combine(run("unlabelled", replace(example, references=None)), first)
    assert read_json(tmp_path / "all/metrics.json")["f1"] == 100
    (tmp_path / "all/predictions.json").write_text('{"q": "my correction"}')
    assert "would be lost" in combine(first, first, status=2)


def test_real_runs_with_other_tokenizers_combine_and_compare_and_report_open_the_result(
    trained, encoders, combine, cli, tmp_path
):
    runs = [trained(head="span"), trained(head="span", model_name_or_path=str(encoders("roberta")))]
    assert combine(runs[0], runs[0]) == read_json(runs[0] / "predictions.json")
    found = combine(*runs)
    candidates = [{a["text"] for row in read_lines(run / "nbest.jsonl") for a in row["candidates"]} for run in runs]
    assert set(found.values()) <= set.union(*candidates)
    compared = cli("compare", SAMPLE / "dev.zh.json", runs[0], tmp_path / "all")
    assert f"{read_json(tmp_path / 'all/metrics.json')['f1']:.2f}" in compared
    assert "decoded differently" not in compared
    cli("report", tmp_path / "all", "--output", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert {f'"parts":["{text}"]' in page for text in found.values() if text.isalnum()} == {True}
