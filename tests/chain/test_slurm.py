"""The real scripts under a real Slurm with two nodes."""

import re

import pytest

from tests.support.files import lacking, logged, read_json, weights_bytes
from tests.support.public_sets import lay_out_sample
from tests.support.releases import assert_same_training, run_release, unpack
from tests.support.slurm import private_cluster, why_no_slurm

STAGES = ("english", "japanese", "chinese")
CHAIN = "checkout/slurm/xlrc_chain.sh", "demo_chain", "--model_name_or_path=tiny", "--logging_steps=1", "--max_steps=5"
LONGER = "--japanese.max_steps=120"  # long enough to be signalled in the middle
SHORT = "--max_steps=4", "--logging_steps=1"
ONE_RUN = "--model_name_or_path=tiny", "--train_file=checkout/mrc_ds/sample/train.zh.json", "--logging_steps=1"
ONE_STAGE_ON_CARRIED_LABELS = """
extends: demo_chain
stages: [{name: english, train_file: carried.json}]
prepare:
  - align: ${MRC_SAMPLE}/dev.zh.json
    translation: ${MRC_SAMPLE}/dev.en.json
    model: tiny
    min_confidence: 0
    output: carried.json
"""


@pytest.fixture(scope="module")
def released(tiny, tmp_path_factory):
    """The default chain as the last release ran it: to its end in whole/, and half of it in runs/."""
    root = tmp_path_factory.mktemp("released")
    unpack("7c08c0d", root)
    lay_out_sample(root / "data")
    command = ["chain", *SHORT, f"--model_name_or_path={tiny}"]
    run_release(root, whole=[[*command, "--output_dir=whole"]], half=[command])
    return root


@pytest.fixture(scope="module")
def cluster(tiny, released):
    if reason := why_no_slurm():
        lacking(reason)
    with private_cluster({"tiny": tiny, "data": released / "data", "runs": released / "runs"}) as running:
        yield running


def sbatch(cluster, *words, **env):
    return cluster.run("sbatch", "--parsable", *words, env=env)


def test_a_job_that_is_warned_requeues_and_ends_as_an_undisturbed_one(cluster):
    """Both jobs share both nodes, so their rendezvous must not collide."""
    (cluster.home / "setup.sh").write_text("echo set up for $SLURM_JOB_NAME")
    calm = sbatch(cluster, "--nodes=2", *CHAIN, LONGER, MRC_SETUP="./setup.sh")
    warned = sbatch(cluster, "--nodes=2", *CHAIN, LONGER, "--output_dir=warned")
    cluster.wait(lambda: "Step 3 of 120" in cluster.log(warned))
    cluster.run("scancel", "--batch", "--signal=USR1", warned)  # what --signal=B:USR1 sends
    assert (cluster.ended(calm), cluster.ended(warned)) == ("COMPLETED", "COMPLETED"), cluster.log(warned)

    assert cluster.log(calm).startswith("set up for xlrc-chain")
    assert (cluster.job(calm)["NodeList"], cluster.log(calm).count("2 × cpu")) == ("n[1-2]", 3)
    assert re.search(r"\| chinese +\| finished .*\n$", cluster.log(calm))
    assert cluster.job(warned)["Restarts"] == "1"
    assert re.search(r"(?s)Step 3 of 120.*Requeueing.*english is finished.*Resuming after step", cluster.log(warned))
    for stage in STAGES:
        assert weights_bytes(cluster.home / "warned" / stage) == weights_bytes(cluster.home / "runs/demo_chain" / stage)
    assert logged(cluster.home / "warned/japanese", "step") == list(range(1, 121))


def test_the_default_chain_runs_and_one_that_the_last_release_began_ends_as_it_would_have(cluster, released):
    command = "checkout/slurm/xlrc_chain.sh", *SHORT, "--model_name_or_path=tiny"
    begun, new = sbatch(cluster, *command), sbatch(cluster, *command, "--output_dir=new")
    assert (cluster.ended(begun), cluster.ended(new)) == ("COMPLETED",) * 2, cluster.log(begun) + cluster.log(new)

    assert re.search(r"(?s)keeps the settings.*squad is finished.*Resuming after step 2 of 4", cluster.log(begun))
    for stage in ("drcd", "cmrc"):  # the last had not begun
        assert_same_training(cluster.home / "runs/xlrc_chain" / stage, released / "whole" / stage)
    for folder, wanted in (("runs/xlrc_chain", ("published", 160, 30)), ("new", ("stable", 512, 64))):
        model = read_json(cluster.home / folder / "cmrc/model/config.json")["mrc_ds"]
        found = model["head"]["xlrc_form"], model["windows"]["max_seq_length"], model["answers"]["max_answer_length"]
        assert (found, model["languages"]) == (wanted, ["en", "ja"])
    assert re.search(r"(?s)Stage cmrc: Of the 16 answers in the set validation, 0 lie.*Step 1 ", cluster.log(new))


def test_a_cancelled_job_saves_and_a_failing_one_ends_with_its_cause(cluster):
    endless = *ONE_RUN, "--max_steps=100000", "--batch_size=4", "--output_dir=cancelled"
    cancelled = sbatch(cluster, "--ntasks=2", "checkout/slurm/train.sh", *endless)
    failing = sbatch(cluster, *CHAIN, "--output_dir=failing", "--chinese.max_seq_length=999")
    cluster.wait(lambda: "Step 3 of" in cluster.log(cancelled))
    cluster.run("scancel", cancelled)
    assert (cluster.ended(cancelled), cluster.job(cancelled)["Restarts"]) == ("CANCELLED", "0")
    status = read_json(cluster.home / "cancelled/status.json")
    assert status["state"] == "stopped", cluster.log(cancelled)
    assert (cluster.home / f"cancelled/checkpoints/step-{status['step']}/state.json").exists()
    assert cluster.ended(failing) == "FAILED"
    assert "error: stage chinese: --max_seq_length is 999" in "\n".join(cluster.log(failing).splitlines()[-3:])


def test_a_job_that_is_granted_gpus_never_trains_on_the_cpu_and_is_told_if_it_has_too_few_cpus(cluster):
    """The cluster's GPUs are empty files, which no torch can use."""
    script = "checkout/slurm/train.sh", *ONE_RUN, "--max_steps=1", "--output_dir=granted"
    starved = sbatch(cluster, "--gpus-per-node=2", *script)
    fed = sbatch(cluster, "--gpus-per-node=1", "--cpus-per-gpu=4", *script)
    for job in (starved, fed):
        assert cluster.ended(job) == "FAILED", cluster.log(job)
        assert re.search(r"error: .*Slurm granted GPUs to this job, but torch \S+ (is built|cannot)", cluster.log(job))
    assert cluster.job(fed)["ExitCode"] == "2:0"
    assert re.match(r"warning: this job has 1 CPU.* for 2 GPU.*--cpus-per-gpu=4", cluster.log(starved))
    assert "warning" not in cluster.log(fed)
    assert not (cluster.home / "granted").exists()


def test_one_job_for_each_stage_and_an_array_of_seeds(cluster):
    command = "checkout/.venv/bin/python", "-m", "mrc_ds"
    (cluster.home / "two.yaml").write_text(
        "extends: demo_chain\nstages: [{name: english}, {name: japanese, sbatch: -N2}]"
    )
    flags = "--model_name_or_path=tiny", "--max_steps=2"
    first, second = re.findall(
        r"\d+", cluster.run(*command, "chain", "two.yaml", *flags, "--submit", "--sbatch=--time=30")
    )
    assert cluster.job(second)["Dependency"].startswith(f"afterok:{first}")
    (cluster.home / "one.yaml").write_text(ONE_STAGE_ON_CARRIED_LABELS)
    table = *command, "reproduce", "one.yaml", "--seeds=1,2", *flags
    array, _, preparing = re.findall(r"\d+", cluster.run(*table, "--submit"))
    assert cluster.job(array)["Dependency"].startswith(f"afterok:{preparing}")
    assert [cluster.ended(id) for id in (first, second, f"{array}_0", f"{array}_1")] == ["COMPLETED"] * 4
    assert [(cluster.job(id)["NumNodes"], cluster.job(id)["TimeLimit"]) for id in (first, second)] == [
        ("1", "00:30:00"),
        ("2", "00:30:00"),
    ]
    assert cluster.run(*command, "status", "runs/two").count("finished") == 2
    assert "Step" not in cluster.log(f"{preparing}_0")
    assert "2 of 2" in cluster.run(*table, "--table")


@pytest.mark.full
def test_slurm_itself_warns_a_job_of_its_time_limit(cluster):
    """The script asks for the warning 3 minutes before the end, and Slurm may send it a minute earlier."""
    job = sbatch(cluster, "--time=5", "checkout/slurm/train.sh", *ONE_RUN, "--max_steps=100000", "--output_dir=timed")
    cluster.wait(lambda: "Resuming after step" in cluster.log(job))
    cluster.run("scancel", job)
    assert "stopped by SIGUSR1" in cluster.log(job)
    assert cluster.job(job)["Restarts"] == "1"
