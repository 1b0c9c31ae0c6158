import json
import shutil
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from mrc_ds.data.examples import Example, Reference
from mrc_ds.runs.logits import Carried
from mrc_ds.settings.groups import AnswerSettings
from mrc_ds.system.errors import UserError
from tests.support.files import read_json, write_lines
from tests.support.results import write_results

PASSAGES, EACH = 60, 5


@pytest.fixture
def systems(tmp_path):
    """Writes predictions that are right where a mask says so."""
    count = PASSAGES * EACH
    data = write_lines(
        tmp_path / "d.jsonl",
        [{"id": n, "question": "?", "context": f"right {n // EACH}", "answer": "right"} for n in range(count)],
    )

    def write(*masks):
        paths = [tmp_path / f"{len(list(tmp_path.iterdir()))}-{n}.json" for n in range(len(masks))]
        for path, mask in zip(paths, masks, strict=True):
            write_lines(path, [{str(n): "right" if good else "wrong" for n, good in enumerate(mask)}])
        return ",".join(map(str, paths))

    return data, write


def test_compare_agrees_with_scipy(systems, cli):
    data, write = systems
    rng = np.random.default_rng(0)
    a, b = (
        np.repeat(rng.random(PASSAGES) < chance, EACH) for chance in (0.5, 0.7)
    )  # a passage's questions go together
    found = json.loads(cli("compare", data, write(a), write(b), "--json"))
    fixed, broken = np.flatnonzero(b & ~a), np.flatnonzero(a & ~b)
    assert (found["fixed"], found["broken"]) == ([*map(str, fixed)], [*map(str, broken)])
    assert found["mcnemar_p"] == pytest.approx(
        2 * stats.binom.cdf(min(len(fixed), len(broken)), len(fixed) + len(broken), 0.5)
    )
    gains = 100.0 * b - 100.0 * a
    assert found["difference"] == pytest.approx({"exact_match": gains.mean(), "f1": gains.mean()})
    by_passage, by_question = (
        stats.bootstrap([g], np.mean, method="percentile", rng=rng).confidence_interval for g in (gains[::EACH], gains)
    )
    assert found["interval_95"]["f1"] == pytest.approx(list(by_passage), abs=1.7)
    assert np.ptp(found["interval_95"]["f1"]) > 1.8 * np.ptp(by_question)
    assert f"{len(fixed)} fixed" in cli("compare", data, write(a), write(b))
    same = json.loads(cli("compare", data, write(a), write(a), "--json"))
    assert (same["mcnemar_p"], same["interval_95"]["exact_match"]) == (1, [0, 0])


def test_groups_of_seeds(systems, cli):
    data, write = systems
    rng = np.random.default_rng(1)
    a, b = rng.random((3, PASSAGES * EACH)) < 0.5, rng.random((2, PASSAGES * EACH)) < 0.6
    found = json.loads(cli("compare", data, write(*a), write(*b), "--json"))
    assert found["a"]["deviation"]["f1"] == pytest.approx(100 * a.mean(1).std(ddof=1))
    assert found["difference"]["f1"] == pytest.approx(100 * (b.mean() - a.mean()))
    assert found["seeds_welch_p"]["f1"] == pytest.approx(stats.ttest_ind(a.mean(1), b.mean(1), equal_var=False).pvalue)
    assert "±" in cli("compare", data, write(*a), write(*b))


EXAMPLES = [Example(str(n), "哪里？", f"塔在北门外的山上{n}", (Reference("北门", 2),)) for n in range(20)]


@pytest.fixture
def runs(tmp_path, cli):
    """`write` makes a run that is sure of `sure` answers, and gets the others right only with a length penalty."""
    data = write_lines(tmp_path / "d.jsonl", [example.to_row() for example in EXAMPLES])

    def write(name, sure, **answers):
        liked = [{"北门": 5} if n < sure else {"北门": 5, "北门外的山上": 5.2} for n in range(20)]
        return write_results(tmp_path / name, EXAMPLES, liked, **answers)

    def compare(a, b):
        return json.loads(cli("compare", data, a, b, "--json", "--resamples=200")), cli("compare", data, a, b)

    return write, compare


def gaps(found):
    return {alike["as"]: alike["difference"]["exact_match"] for alike in found["decoding"]["alike"]}


def test_a_gap_that_comes_from_decoding_is_named_and_taken_out(runs):
    write, compare = runs
    a, b = write("a", 10), write("b", 8, scoring="linear")
    found, text = compare(a, b)
    assert found["difference"]["exact_match"] == 50
    assert found["decoding"]["differences"] == {"scoring": {"a": ["raw"], "b": ["linear"]}}
    assert gaps(found) == {"a": -10, "b": 0}
    assert "scoring is raw in A and linear in B" in text.splitlines()[0]
    assert "-10.00" in text.split("both decoded as A (scoring raw)")[1].split("both decoded as B")[0]
    assert compare(a / "predictions.json", b / "predictions.json") == (found, text)

    plain, text = compare(a, write("b-raw", 8))
    assert plain["decoding"] == {"differences": {}, "unknown": [], "alike": [], "obstacles": []}
    assert "decod" not in text
    for key in ("a", "b", "difference", "interval_95", "mcnemar_p", "fixed", "broken"):
        assert found["decoding"]["alike"][0][key] == plain[key]


@pytest.mark.parametrize("setting", AnswerSettings.declared())
def test_every_answer_setting_counts(runs, setting):
    write, compare = runs
    usual, others = AnswerSettings(scoring="raw"), []
    for value in ("ilf", 0.25, 7, True, False):
        with suppress(UserError):
            others.append(getattr(replace(usual, **{setting: value}), setting))
    other = next(value for value in others if value != getattr(usual, setting))
    found, text = compare(write("a", 10, abstains=True), write("b", 10, abstains=True, **{setting: other}))
    assert found["decoding"]["differences"] == {setting: {"a": [getattr(usual, setting)], "b": [other]}}
    assert gaps(found) == {"a": 0, "b": 0}
    assert f"{setting} is " in text


def test_a_threshold_counts_only_where_it_acts(runs):
    write, compare = runs
    a = write("a", 10)
    assert not compare(a, write("idle", 10, null_score_diff_threshold=-99))[0]["decoding"]["differences"]
    found, text = compare(a, write("b", 10, abstains=True, null_score_diff_threshold=-99))
    assert (found["difference"]["exact_match"], gaps(found)) == (-50, {"a": 0, "b": 0})
    assert "abstains is False in A and True in B" in text


def test_seeds_are_all_decoded_as_most_of_a_side_were(runs):
    write, compare = runs
    a = f"{write('a1', 4, scoring='linear')},{write('a2', 6)},{write('a3', 8)}"
    b = f"{write('b1', 12, scoring='linear')},{write('b2', 16, scoring='linear')}"
    found, text = compare(a, b)
    assert "scoring is linear or raw in A and linear in B" in text
    assert gaps(found) == pytest.approx({"a": 40, "b": 0})
    assert found["decoding"]["alike"][0]["seeds_welch_p"]["exact_match"] == pytest.approx(
        stats.ttest_ind([4, 6, 8], [12, 16], equal_var=False).pvalue
    )


def test_a_decoding_is_not_guessed(runs, tmp_path):
    write, compare = runs
    a, edited, foreign = write("a", 10), write("edited", 8, scoring="linear"), tmp_path / "foreign"
    foreign.mkdir()
    write_lines(foreign / "metrics.json", [{"f1": 3}])
    copies = [shutil.copy(edited / "predictions.json", to) for to in (foreign, edited / "other.json")]
    write_lines(edited / "predictions.json", [read_json(edited / "predictions.json") | {"0": "山上"}])
    for path in (*copies, edited):
        found, text = compare(a, path)
        assert found["decoding"] == {"differences": {}, "unknown": [str(path)], "alike": [], "obstacles": []}
        assert f"The decoding of {path} is unknown" in text


def test_without_its_logits_a_run_still_lends_its_decoding(runs):
    write, compare = runs
    a, b = write("a", 10), write("b", 8, scoring="linear")
    (b / "logits.safetensors").unlink()
    found, text = compare(a, b)
    assert (found["difference"]["exact_match"], gaps(found)) == (50, {"b": 0})
    assert f"Both cannot be decoded as A was: {b / 'logits.safetensors'}" in text


def test_carried_answers_can_be_left_out_but_not_made_up(runs):
    write, compare = runs
    silent = np.zeros((sum(len(example.context) for example in EXAMPLES), 1, 9), np.float16)
    b = write("b", 10, carried=Carried(("en",), silent, np.ones((len(EXAMPLES), 1), np.float32)), xlrc_carry=True)
    found, text = compare(write("a", 8), b)
    assert gaps(found) == {"a": 10}
    assert "Both cannot be decoded as B was" in text
    assert "holds no answers carried from translations" in text
