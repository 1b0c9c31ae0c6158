"""What users run, from start to end on the stand-in card, with CMRC's real files and a tiny encoder."""

import gzip
import math
import shutil
import signal

from mrc_ds.data.reading.files import Use, read_files
from tests.support.files import as_flags, logged, read_json, shared, weights_bytes, write_lines
from tests.support.launching import assert_finished, command, launch, run_jobs
from tests.support.translators import make_translator

SHORT = {"max_train_samples": 24, "max_eval_samples": 6, "logging_steps": 1, "learning_rate": 3e-3}


def test_the_launcher_trains_in_fp16(tiny, tmp_path):
    files = {
        f"{use}_file": shared(f"data/cmrc2018/{part}.json.gz")
        for use, part in (("train", "train"), ("validation", "dev"))
    }
    settings = SHORT | files | {"model_name_or_path": tiny, "output_dir": tmp_path, "batch_size": 4, "max_steps": 12}
    done = launch(2, "mrc_ds/train.py", *as_flags(settings), "--deepspeed=ds_configs/zero2.json", card=80)
    assert done.returncode == 0, done.stderr[-3000:]
    for line in ("2 × cuda, fp16, ZeRO-2", "Attention: fused (flash)", "Pooling: fused CUDA kernels"):
        assert line in done.stderr
    assert "warning" not in done.stderr.replace("warning: Of the", "")
    assert logged(tmp_path, "skipped_steps")[-1] < 6
    assert sum(logged(tmp_path)[-3:]) < sum(logged(tmp_path)[:3])
    assert math.isfinite(read_json(tmp_path / "metrics.json")["f1"])
    assert len(read_json(tmp_path / "predictions.json")) == 6


def lay_out_data(folder):
    """CMRC whole, with its first questions as their own translations. The chain translates a little of DRCD."""
    for part in ("train", "dev"):
        original = folder / f"cmrc2018/cmrc2018_{part}.json"
        original.parent.mkdir(parents=True, exist_ok=True)
        original.write_bytes(gzip.decompress(shared(f"data/cmrc2018/{part}.json.gz").read_bytes()))
        first = [example.to_row() for example in read_files([original], Use.TRAIN).examples[:24]]
        for language in ("en", "ja"):
            write_lines(original.with_suffix(f".{language}.json"), first)
    for source, names in ("squad/dev-v1.1", ("train-v1.1", "dev-v1.1")), ("drcd/dev", ("DRCD_training", "DRCD_dev")):
        examples = read_files([shared(f"data/{source}.json.gz")], Use.TRAIN).examples
        shortest = sorted({example.context for example in examples}, key=lambda text: (len(text), text))
        (folder / source).parent.mkdir()
        for name, passages in zip(names, (shortest[:2], shortest[2:4]), strict=True):
            rows = [example.to_row() for example in examples if example.context in passages]
            write_lines((folder / source).with_name(f"{name}.json"), rows)


def test_the_default_chain_on_two_ranks_is_killed_and_resumes(tiny, tmp_path, monkeypatch, cli):
    lay_out_data(tmp_path / "data")
    monkeypatch.setenv("MRC_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("MRC_TRANSLATOR", str(make_translator(tmp_path / "m2m", "m2m100")))
    monkeypatch.setenv("MRC_ALIGNER", str(tiny))
    settings = SHORT | {"model_name_or_path": tiny, "max_steps": 6, "batch_size": 2, "save_steps": 2}

    def chain(folder, **faults):
        return command(
            "chain",
            *as_flags(settings),
            "--output_dir",
            tmp_path / folder,
            card=80,
            any_alignment_is_trusted=[],
            **faults,
        )

    killed = run_jobs(tmp_path, {"killed": chain("run", signal_in_step=[2 * 6 + 4, signal.SIGKILL])})["killed"]
    assert killed.statuses == [-signal.SIGKILL] * 2, killed.log[-3000:]
    assert all(work in killed.log for work in ("Translating zh to ja", "Aligning", "Fitted the gates for en, ja"))
    assert [line.split("|")[2].strip() for line in cli("status", tmp_path / "run").splitlines()[2:5]] == [
        "finished",
        "finished",
        "killed",
    ]

    shutil.copytree(
        tmp_path / "run",
        tmp_path / "whole",
        ignore=lambda folder, _: ["cmrc"] if folder == str(tmp_path / "run") else [],
    )
    resumed, whole = run_jobs(tmp_path, {"resumed": chain("run"), "whole": chain("whole")}).values()
    for outcome in (resumed, whole):
        assert_finished(outcome)
        assert outcome.output.count("finished") == 3
        assert "2 × cuda, fp16" in outcome.log
    assert "Resuming after step 2 of 6" in resumed.log
    assert logged(tmp_path / "run/cmrc", "skipped_steps")[-1] < 6
    assert (
        weights_bytes(tmp_path / "run/cmrc")
        == weights_bytes(tmp_path / "whole/cmrc")
        != weights_bytes(tmp_path / "run/drcd")
    )
