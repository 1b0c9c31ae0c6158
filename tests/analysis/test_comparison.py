import json

import numpy as np
import pytest
from scipy import stats

from tests.support.files import write_lines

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
