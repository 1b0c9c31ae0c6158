"""The stand-in card bites: what a real card would refuse fails on it, in a bare call and in a whole run."""

import pytest
import torch
import torch.distributed as dist

from mrc_ds.system import ranks
from tests.support.card.state import CARD, counts
from tests.support.files import quick_settings
from tests.support.launching import job, on_card, run_job, train_on_card

SHORT = {"max_steps": 2, "validation_file": None}


def captured(work):
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        work()


def what_each_call_meets():
    """The message with which it fails, or the number of times that it waits for the card."""
    ranks.join()
    card, host = torch.ones(3, device=CARD), torch.ones(3)
    pinned = host.pin_memory()
    calls = {
        "two devices": lambda: card + host,
        "a view of each": lambda: torch.cat([card[1:], host[1:]]),
        "numpy": card.numpy,
        "another rank's card": lambda: host.to("cuda:1"),
        "NCCL": lambda: dist.all_reduce(host),
        "a value in a capture": lambda: captured(lambda: card.sum().item()),
        "a mask in a capture": lambda: captured(lambda: card[card > 0]),
        "a copy in a capture": lambda: captured(lambda: host.to(CARD)),
        "a number on the host": lambda: card * torch.tensor(2.0),
        "a pinned copy": lambda: pinned.to(CARD, non_blocking=True),
        "a value": lambda: card.sum().item(),
        "a copy to the host": card.cpu,
    }
    met = {}
    for name, call in calls.items():
        before = counts["waits"]
        try:
            call()
            met[name] = counts["waits"] - before
        except (RuntimeError, TypeError) as error:
            met[name] = str(error)
    return met


def test_it_refuses_what_a_card_would_and_counts_the_waits():
    met = on_card(what_each_call_meets)
    refusals = {
        "two devices": "on the same device",
        "a view of each": "on the same device",
        "numpy": "Use Tensor.cpu()",
        "another rank's card": "this rank has cuda:0",
        "NCCL": "NCCL's allreduce_ was given a tensor on the host",
        **dict.fromkeys(["a value in a capture", "a mask in a capture", "a copy in a capture"], "stream is capturing"),
    }
    assert [name for name, words in refusals.items() if words not in str(met.pop(name))] == []
    assert met == {"a number on the host": 0, "a pinned copy": 0, "a value": 1, "a copy to the host": 1}


@pytest.mark.parametrize("name", ["LeavesATensorOnTheHost", "WaitsInItsPass"])
def test_a_cpu_does_not_notice_these_mistakes(trained, name):
    assert (trained(**SHORT, techniques=f"tests.support.techniques:{name}") / "model").exists()


def test_a_tensor_left_on_the_host_fails_a_run(tiny, tmp_path):
    settings = quick_settings(tiny, tmp_path, **SHORT, techniques="tests.support.techniques:LeavesATensorOnTheHost")
    outcome = run_job(job(settings, ranks=1, card=80))
    assert outcome.statuses != [0]
    assert "expected all tensors to be on the same device" in outcome.log


def test_a_wait_inside_a_capture_costs_a_run_its_graphs(tiny, tmp_path):
    settings = quick_settings(tiny, tmp_path, **SHORT, techniques="tests.support.techniques:WaitsInItsPass")
    outcome = train_on_card(settings | {"cuda_graphs": True})
    assert "CUDA graphs are off, as they could not be captured" in outcome.log
    assert "operation not permitted when stream is capturing" in outcome.log
    assert not outcome.counts[0]["replays"]
