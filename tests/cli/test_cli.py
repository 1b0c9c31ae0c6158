import inspect
import os
import subprocess
import sys

import pytest

from mrc_ds import Settings, UserError
from mrc_ds.cli.arguments import bind
from mrc_ds.cli.registry import COMMANDS, SETTINGS_OF
from mrc_ds.runs.settings_file import settings_from
from mrc_ds.settings.flags import FIELDS
from tests.support.files import ROOT, SAMPLE, write_lines


def parsed(*words):
    _, flags = bind(COMMANDS["train"], list(words), SETTINGS_OF["train"])
    return settings_from(flags, flags.pop("config", None))


def test_defaults_then_the_file_then_flags(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "learning_rate: 3e-4\nlanguage: no\nesp_ssl: no\nseed: 1\ndoc_step: 64\nbf16: true\n"
    )
    settings = parsed(
        "--config",
        str(tmp_path / "c.yaml"),
        "--seed=2",
        "--esp-fcl",
        "false",
        "--gradient_checkpointing",
        "--run_name",
        "2018",
    )
    assert (settings.learning_rate, settings.language, settings.seed, settings.batch_size) == (3e-4, "no", 2, 24)
    assert (settings.esp_ssl, settings.esp_fcl, settings.gradient_checkpointing) == (False, False, True)
    assert (settings.run_name, settings.precision, settings.doc_step) == ("2018", "bf16", 64)
    overridden = parsed(
        "--config", str(tmp_path / "c.yaml"), "--fp16", "--doc_stride", "32", "--null_score_diff_threshold", "-1.5"
    )
    assert (overridden.precision, overridden.doc_step, overridden.null_score_diff_threshold) == ("fp16", None, -1.5)


def test_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    (tmp_path / "a,b=c.json").touch()
    assert parsed("--train_file", "${SCRATCH}/a.json, b.csv").train_file == ("/scratch/a.json", "b.csv")
    assert parsed("--validation_file", "dev=a.json,no=b.json").validation_file == {"dev": "a.json", "no": "b.json"}
    assert Settings(validation_file=tmp_path / "a,b=c.json").validation_file == {"validation": f"{tmp_path}/a,b=c.json"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --learning_rat 1", "Did you mean --learning_rate?"),
        ("train --confg x", "Did you mean --config?"),
        ("train --gradient_accumulation_steps 2", "Set the whole batch with --batch_size"),
        ("train --do_train --seed 1", "Training always runs"),
        ("train --batch_size 2.5", "must be a whole number"),
        ("train --batch_size 0", "must be at least 1"),
        ("train --learning_rate nan", "must be a number"),
        ("train --batch_size --seed 1", "--batch_size needs a value"),
        ("train --scoring best", "one of raw, ilf, linear"),
        ("train --fp16 --bf16", "contradicts"),
        ("train --head esb", "one of span, esp"),
        ("train --train_translations a.json", "needs the language"),
        ("train --validation_file ../x=a.json,b=c.json", "cannot be a name"),
        ("train --output_dir ${MRC_UNSET}/x", "MRC_UNSET, which is not set"),
        ("train --local_rank=0 --output_dir x", "--model_name_or_path is required"),
        ("train stray", "does not expect 'stray'"),
        ("predict model data", "needs --output_dir"),
        ("predict model data --output_dir x --seed 1", "has no flag --seed"),
        ("evalute", "Did you mean evaluate?"),
    ],
)
def test_mistakes_are_refused_before_any_work(cli, words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in cli(*words.split(), status=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sed: 1", "Did you mean seed?"),
        ("seed: 1\nseed: 2", "stands twice"),
        ("- a", "key: value"),
        ("a: [", "not valid YAML"),
    ],
)
def test_mistakes_in_a_file_name_it(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=rf"c\.yaml.*{message}"):
        parsed("--config", str(tmp_path / "c.yaml"))


def test_yaml_runs_no_code_and_a_token_is_not_echoed(tmp_path, cli):
    (tmp_path / "c.yaml").write_text(f"run_name: !!python/object/apply:os.mkdir [{tmp_path}/made]")
    assert "takes one value" in cli("train", "--config", tmp_path / "c.yaml", status=2)
    assert not (tmp_path / "made").exists()
    assert "hf_secret" not in cli("train", "--token=hf_secret", status=2)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_explains_every_flag(cli, name):
    lines = [line.strip() for line in cli(name, "--help").splitlines()]
    own = [p for p in inspect.signature(COMMANDS[name]).parameters.values() if p.kind is not p.VAR_KEYWORD]
    for parameter in own:
        (said,) = [
            line.split(": ", 1)[1]
            for line in COMMANDS[name].__doc__.splitlines()
            if line.startswith(f"        {parameter.name}: ")
        ]
        assert said in lines
    if name == "train":
        assert all(any(line.startswith(item.metadata["help"]) for line in lines) for item in FIELDS.values())


def test_help_and_evaluate_do_not_load_torch(tmp_path):
    predictions = write_lines(tmp_path / "p.json", [{"tower-1": "旧城"}])
    code = "import sys, mrc_ds; from mrc_ds.cli import main; main(['train', '--help'])\n"
    code += "main(['evaluate', *sys.argv[1:]])\n"
    code += "assert not {'torch', 'transformers', 'deepspeed'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, SAMPLE / "dev.zh.json", predictions], check=True, capture_output=True)


def test_output_is_utf8_whatever_the_locale(tmp_path):
    data = write_lines(tmp_path / "d.jsonl", [{"question": "?", "context": "河", "answer": "湖"}])
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run([sys.executable, "-m", "mrc_ds", "inspect", data], env=env, capture_output=True, check=True)
    assert "湖".encode() in done.stdout


def test_mrc_cache_moves_only_the_caches_that_the_user_has_not_placed():
    code = "import os; from mrc_ds import Settings\n"
    code += "print(*map(os.getenv, ['HF_HUB_CACHE', 'TRITON_CACHE_DIR', 'WANDB_CACHE_DIR']))"
    env = {"MRC_CACHE": "/big", "TRITON_CACHE_DIR": "/mine", "PATH": os.environ["PATH"]}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split() == [
        "/big/hub",
        "/mine",
        "/big/wandb",
    ]


def test_init_writes_the_files_and_keeps_edits(cli, tmp_path):
    cli("init", tmp_path)
    assert (tmp_path / "slurm/xlrc_chain.sh").read_bytes() == (ROOT / "slurm/xlrc_chain.sh").read_bytes()
    assert (tmp_path / "recipes/common/esp_paper.yaml").exists()
    (tmp_path / "slurm/train.sh").write_text("mine")
    assert "Kept your" in cli("init", tmp_path)
    assert (tmp_path / "slurm/train.sh").read_text() == "mine"


def test_doctor_passes_and_fails_with_a_cause(cli, monkeypatch, tmp_path):
    assert "CUDA kernels" in cli("doctor")
    (tmp_path / "file").touch()
    monkeypatch.setenv("MRC_CACHE", str(tmp_path / "file/cache"))
    assert "Some checks failed" in cli("doctor", status=1)
