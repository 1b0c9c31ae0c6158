"""Three real ranks that wait for each other, lose each other, and find each other across two nodes."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.files import ROOT, lacking


def play(*scenes, inside=(), **env):
    command = [*inside, sys.executable, "-m", "tests.support.rank_scenes", *scenes]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def ends():
    return play("slow_work", "stopped_worker:0", "stopped_waiter:0", "stuck_save:0", "shared_card")


def test_long_work_outlasts_the_timeout(ends):
    assert ends["slow_work"] == [[0, [[0, 1, 2], "cut", [2]]]] * 3


@pytest.mark.parametrize("scene", ["stopped_worker", "stopped_waiter", "stuck_save"])
def test_a_rank_that_is_stopped_or_stuck_fails_the_others(ends, scene):
    assert [(status, message.partition(":")[0]) for status, message in ends[scene]] == [
        (1, f"Rank {rank} lost contact with another rank") for rank in (1, 2)
    ]


def test_ranks_that_share_a_card_are_refused(ends):
    assert [status for status, _ in ends["shared_card"]] == [2, 2, 2]
    assert all("The ranks 0, 1, 2 see only one GPU" in message for _, message in ends["shared_card"])


def test_two_nodes_talk_over_the_route_to_rank_0():
    """The nodes and their wire exist only inside namespaces that end with the test."""
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    inside = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--kill-child"]
    if not all(shutil.which(program, path=path) for program in ("ip", "unshare")):
        lacking("needs ip and unshare")
    if subprocess.run([*inside, "true"]).returncode:
        lacking("needs leave to make namespaces")
    inside += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    assert play("two_nodes", inside=inside, PATH=path) == {"two_nodes": [[0, ["fast0", "fast1", "fast1"]]] * 3}
