import numpy as np
import pytest

from mrc_ds.data.order import TrainingOrder, evaluation_rounds, hide_sources
from tests.support.models import random_window

TOKENS = np.random.default_rng(0).integers(50, 513, 203)


@pytest.mark.parametrize(
    ("batch", "per_pass", "ranks"), [(24, None, 1), (7, 2, 2), (5, None, 8), (64, 3, 3), (500, 16, 4)]
)
def test_every_layout_reads_the_same_batches_and_each_window_once_an_epoch(batch, per_pass, ranks):
    order = TrainingOrder(TOKENS, batch_size=batch, per_pass=per_pass, ranks=ranks, seed=1)
    alone = TrainingOrder(TOKENS, batch_size=batch, per_pass=None, ranks=1, seed=1)
    read = []
    for step in range(1, 2 * order.steps_per_epoch + 1):
        shares = [order.shares(step, rank) for rank in range(ranks)]
        assert {len(share) for share in shares} == {order.passes}
        assert max(len(part) for share in shares for part in share) <= (per_pass or batch)
        assert sorted(window for share in shares for part in share for window in part) == sorted(alone.windows(step))
        read += alone.windows(step).tolist()
    assert sorted(read[:203]) == sorted(read[203:]) == list(range(203))
    assert read[:203] != read[203:]


def test_ranks_get_about_equally_many_tokens():
    order = TrainingOrder(TOKENS, batch_size=64, per_pass=None, ranks=8, seed=1)
    loads = [TOKENS[order.shares(1, rank)[0]].sum() for rank in range(8)]
    assert max(loads) < 1.03 * np.mean(loads)


def test_source_dropout_follows_seed_epoch_and_example():
    window = random_window(np.random.default_rng(0), 9, ("en", "ja"))

    def shown(seed, epoch):
        languages = []
        for window.example in range(1000):
            languages.append(tuple(source.language for source in hide_sources(window, 0.2, seed, epoch).sources))
        return languages

    assert shown(1, 0) == shown(1, 0) != shown(1, 1) != shown(2, 1)
    assert shown(1, 0).count(("en", "ja")) == pytest.approx(640, abs=50)
    assert shown(1, 0).count(()) == pytest.approx(40, abs=20)


def test_evaluation_keeps_a_questions_windows_together():
    examples = np.repeat(np.arange(5), [3, 1, 9, 2, 4])
    rounds = evaluation_rounds(examples, TOKENS[:19], 4)
    assert [sum(q in examples[np.concatenate(batches)] for batches in rounds) for q in range(5)] == [1] * 5
    batches = [batch for batches in rounds for batch in batches]
    assert sorted(index for batch in batches for index in batch) == list(range(19))
    assert max(map(len, batches)) == 4
    assert [sum(question in examples[batch] for batch in batches) for question in range(5)] == [1, 1, 3, 1, 1]
