import pytest

from mrc_ds.system.launchers import place, rendezvous


@pytest.fixture(autouse=True)
def _no_other_launcher(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)


def test_a_slurm_step_is_ranks_and_a_batch_shell_is_not(monkeypatch):
    for name, value in {"PROCID": 5, "NTASKS": 8, "LOCALID": 1, "JOB_ID": 77}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert place() == (0, 1, 0)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    assert place() == (5, 8, 1)


def test_jobs_steps_and_restarts_meet_on_different_ports(monkeypatch):
    ports = set()
    for job in range(10**7, 10**7 + 200):
        for step, restart in ((0, 0), (1, 0), (0, 1)):
            for name, value in {"JOB_ID": job, "STEP_ID": step, "RESTART_COUNT": restart}.items():
                monkeypatch.setenv(f"SLURM_{name}", str(value))
            ports.add(rendezvous()[1])
    assert len(ports) == 600
    assert 1024 < min(ports) < max(ports) < 29500
