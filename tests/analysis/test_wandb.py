"""Real W&B, offline: what runs log, the dashboard that reads it, and the sweep."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time

import pytest
import wandb
import yaml
from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args

from mrc_ds import Settings, fit
from mrc_ds.analysis.dashboard import GROUPED_BY, build_workspace, panel_keys
from mrc_ds.data.formats.output import write_examples
from mrc_ds.training.tracking import Tracker, has_login, wandb_mode
from mrc_ds.training.zero.engine import Engine
from tests.support.files import ROOT, SAMPLE, logged, quick_settings, read_json, write_lines
from tests.support.lists import shopping
from tests.support.offline import read_offline_run
from tests.support.serving import serving
from tests.support.wandb_server import wandb_server

SECRET = "5ec2e7" * 6 + "abcd"


@pytest.fixture(autouse=True)
def _no_login(monkeypatch, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(home))
    monkeypatch.setenv("NETRC", str(home / "netrc"))
    monkeypatch.chdir(home)  # `wandb offline` writes under the current folder
    wandb.teardown()  # W&B reads its settings once
    yield
    wandb.teardown()


def shell(line):
    """Runs a command of W&B's, and has this process read W&B's settings again."""
    done = subprocess.run([sys.executable, "-m", *shlex.split(line)], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    wandb.teardown()


def offline_runs(run):
    return [read_offline_run(folder) for folder in sorted(run.glob("wandb/offline-run-*"))]


def texts_of(language):
    """The sample's validation questions and the starts of its passages, as they are and as JSON escapes them."""
    paragraphs = [p for article in read_json(SAMPLE / f"dev.{language}.json")["data"] for p in article["paragraphs"]]
    texts = [qa["question"] for p in paragraphs for qa in p["qas"]] + [p["context"][:16] for p in paragraphs]
    return texts + [json.dumps(text)[1:-1] for text in texts]


def test_a_chain_is_a_group_whose_keys_are_the_dashboards(tiny, tmp_path, cli, caplog, monkeypatch):
    monkeypatch.setenv("WANDB_LOG_MODEL", "true")
    monkeypatch.setenv("HF_TOKEN", f"hf_{SECRET}")
    yes = write_lines(tmp_path / "yes.jsonl", [{"question": "Is it?", "context": "It is.", "answer": "YES"}])
    flags = ["--model_name_or_path", tiny, "--max_steps=4", "--logging_steps=1", "--head=esp+xlrc"]
    flags += ["--chinese.xlrc_carry=true", "--chinese.log_predictions=true", "--chinese.teacher=japanese"]
    flags += ["--japanese.can_give_several_spans=false"]  # as a teacher may not
    write_examples(lists := tmp_path / "lists.jsonl", shopping(6))
    command = (
        "chain",
        "demo_chain",
        "--output_dir",
        tmp_path / "run",
        *flags,
        f"--english.train_file={SAMPLE}/train.en.json,{yes},{lists}",
    )
    step, calls = Engine.step, iter(range(1, 100))
    monkeypatch.setattr(
        Engine, "step", lambda *a: (next(calls) == 6 and os.kill(os.getpid(), signal.SIGTERM)) or step(*a)
    )
    cli(*command, status=128 + signal.SIGTERM)
    cli(*command)
    assert "wandb sync" in caplog.text

    (first,), (stopped, resumed), (last,) = (
        offline_runs(tmp_path / "run" / s) for s in ("english", "japanese", "chinese")
    )
    assert len({run.run_group for run, *_ in (first, stopped, resumed, last)} - {""}) == 1
    assert first[0].run_id != stopped[0].run_id == resumed[0].run_id != last[0].run_id
    rows = [row for row in stopped[1] + resumed[1] if "train/loss" in row]
    assert [(row["step"], row["chain_step"]) for row in rows] == [(1, 5), (2, 6), (3, 7), (4, 8)]
    assert [row["train/loss"] for row in rows] == logged(tmp_path / "run/japanese")
    (model,) = [artifact for artifact in last[2] if artifact.type == "model"]
    assert json.loads(model.metadata)["started_from"] == f"model-{resumed[0].run_id}"

    workspace = build_workspace("team", "project")
    assert "train/loss_sentence" in workspace._to_model().model_dump_json()  # what would be sent to the server
    logged_keys = {key for row in first[1] + last[1] for key in row}
    assert {key for _, keys in panel_keys(workspace) for key in keys} <= logged_keys
    assert set(GROUPED_BY) <= {item.key for item in first[0].config.update}
    assert all(part in cli("dashboard", "--dry_run") for part in ("train/loss_scale", "--log_predictions"))
    assert "wandb login" in cli("dashboard", status=2)

    for stage, language in (("english", "en"), ("japanese", "ja"), ("chinese", "zh")):
        files = filter(os.path.isfile, tmp_path.glob(f"run/{stage}/wandb/**/*"))
        stored = b"".join(file.read_bytes() for file in files)
        assert any(text.encode() in stored for text in texts_of(language)) == (stage == "chinese")
    (table,) = (tmp_path / "run").glob("*/wandb/offline*/files/media/table/*.json")  # only one stage asked for it
    row = dict(zip(read_json(table)["columns"], read_json(table)["data"][0], strict=True))
    assert f"⟦{read_json(tmp_path / 'run/chinese/predictions.json')[row['id']]}⟧" in row["in_context"]
    assert row["error_type"].endswith(("answer", "correct"))
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


CALLER = """# @wandb{{id=private_label}}
import json, logging, sys
from mrc_ds import Settings, fit
from mrc_ds.training.zero.engine import Engine

step = Engine.step

def quoting(*arguments):
    print({question!r}, file=sys.stderr)
    logging.getLogger("mrc_ds").warning({question!r})
    return step(*arguments)

def failing(*arguments):
    raise ValueError({question!r})

for name, Engine.step in (("finished", quoting), ("failed", failing)):
    fit(Settings(**json.loads(sys.argv[1]), output_dir=name))
"""


def test_by_default_wandb_gets_no_text_no_code_and_nothing_of_the_machine(tiny, tmp_path):
    """From a script in a repository with uncommitted changes, for an account that has chosen to save code."""
    private = texts_of("zh")
    question = private[0]
    private += ["private_label", "private-remote", "private-argument", "private-job", "private-host", "def quoting"]
    (tmp_path / "caller.py").write_text("")
    for line in ("init", "add .", "-c user.name=a -c user.email=a@b commit -m a", "remote add origin /private-remote"):
        subprocess.run(["git", *line.split()], cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "caller.py").write_text(CALLER.format(question=question))
    settings = quick_settings(tiny, "", max_steps=2, output_dir=None)
    with wandb_server() as server:
        env = {"WANDB_API_KEY": SECRET, "WANDB_BASE_URL": server.url, "WANDB_HOST": "private-host"}
        env |= {"SLURM_JOB_NAME": "private-job", "PYTHONPATH": str(ROOT)}
        env["WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"] = server.url  # W&B may ask no other address
        command = [sys.executable, "caller.py", json.dumps(settings), "private-argument"]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True)
    assert f"ValueError: {question}" in done.stderr
    assert [len(history) > 2 for history in server.histories.values()] in ([True], [True, False])

    # Online too, W&B writes the log that an offline run would upload later, and the files that go with it.
    logs, files = list(tmp_path.glob("*/wandb/run-*/*.wandb")), list(tmp_path.glob("*/wandb/run-*/files/**/*.*"))
    assert len(logs) == 2
    assert {file.name for file in files} <= {"config.yaml", "wandb-summary.json"}
    sent = b"".join([*server.bodies, *(file.read_bytes() for file in (*logs, *files))])
    assert b"eval/f1" in sent
    assert b"learning_rate" in sent
    assert [text for text in private if text.encode() in sent] == []


def test_the_dashboard_updates_its_view(cli, monkeypatch):
    with wandb_server() as server:
        monkeypatch.setenv("WANDB_API_KEY", SECRET)
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        address = cli("dashboard")
        (view,) = server.views.values()
        view["spec"] = "of an earlier release"
        assert cli("dashboard") == address
        wandb.teardown()
    (view,) = server.views.values()
    assert address.strip().startswith(f"{server.url}/team/mrc-ds?nw=")
    assert "--log_predictions" in view["spec"]


def test_a_self_hosted_login_and_wandb_offline_are_honoured_and_restarts_upload_as_one_history(tmp_path, caplog):
    settings = Settings(**quick_settings("unused", tmp_path / "my run's folder"))
    os.mkdir(settings.output_dir)

    def job(*steps):
        time.sleep(1)  # W&B names a job's folder by the second in which it starts
        tracker = Tracker(settings, "run7", None)
        for step in steps:
            tracker.log(step, {"train/loss": 1 / step})
        tracker.finish(failed=False)

    assert (has_login(), wandb_mode()) == (False, "offline")
    with wandb_server() as server:
        url, histories = server.url, server.histories
        shell(f"wandb login --host {url} {SECRET}")
        assert (has_login(), wandb_mode()) == (True, "online")
        job(1, 2)
        assert f"W&B: {url}/" in caplog.text

        shell("wandb offline")
        assert (has_login(), wandb_mode()) == (True, "offline")
        job(3, 4)
        job(5, 6)
        assert len(histories["run7"]) == 2

        (command,) = set(re.findall("To upload: (.*)", caplog.text))
        shell(command)
        shell(command)  # adds nothing
    rows = [json.loads(line) for line in histories.pop("run7")]
    assert [(row["_step"], row["step"], row["train/loss"]) for row in rows] == [(n - 1, n, 1 / n) for n in range(1, 7)]
    assert not histories
    assert "W&B failed" not in caplog.text


def test_a_malformed_key_or_setting_stops_nothing(tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", SECRET[:20])
    assert wandb_mode() == "offline"
    assert "credentials are malformed" in caplog.text
    wandb.teardown()
    monkeypatch.setenv("WANDB_MODE", "ofline")
    Tracker(Settings(**quick_settings("unused", tmp_path)), "run7", None).log(1, {"train/loss": 1})
    assert "W&B failed to read its settings" in caplog.text
    assert SECRET[:20] not in caplog.text


def test_a_server_that_refuses_stops_nothing_and_shows_no_key(tiny, tmp_path, monkeypatch, caplog):
    with serving(lambda _: (401, b"")) as url:
        for name, value in {"WANDB_API_KEY": SECRET, "WANDB_BASE_URL": url, "WANDB_INIT_TIMEOUT": "2"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("wandb.sdk.wandb_run.Run.log", lambda *_: 1 / 0)
        assert fit(Settings(**quick_settings(tiny, tmp_path)))["total"] == 16
    assert caplog.text.count("W&B failed") == 1
    assert "W&B logs offline" in caplog.text
    assert SECRET not in caplog.text
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def test_a_trial_of_the_sweep_runs_in_its_own_folder_and_logs_the_goal(tiny, tmp_path):
    """The command is built by W&B's own functions, from a trial as a server would hand it to an agent."""
    sweep = yaml.safe_load((ROOT / "sweeps/esp.yaml").read_text())
    trial = {
        name: spec.get("value") or spec.get("min") or spec["values"][0] for name, spec in sweep["parameters"].items()
    }
    for name in ("train_file", "validation_file"):
        (tmp_path / trial[name]).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / trial[name]).write_bytes((SAMPLE / "dev.zh.json").read_bytes())
    trial["model_name_or_path"] = str(tiny)
    macros = create_sweep_command_args({"args": {name: {"value": value} for name, value in trial.items()}})
    macros |= {"env": ["env"], "interpreter": [sys.executable], "program": [sweep["program"]]}
    command = [part for word in create_sweep_command(sweep["command"]) for part in macros.get(word[2:-1], [word])]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"WANDB_RUN_ID": "trial7"}, check=True, capture_output=True)
    ((run, history, _),) = offline_runs(tmp_path / "runs/sweep/trial7")
    assert run.run_id == "trial7"
    assert any(sweep["metric"]["name"] in row for row in history)
