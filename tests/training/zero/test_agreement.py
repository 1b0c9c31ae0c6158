"""One rank and two, under every ZeRO stage and precision, do the same training. All through the real launcher."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support.files import DEV_TRANSLATIONS, SAMPLE, as_flags, logged, quick_settings, read_json, read_lines
from tests.support.launching import assert_finished, job, launch, run_jobs

# Two learning rates and a weight decay make four parameter groups.
EXACT = {"dropout": 0, "weight_decay": 0.1, "head_learning_rate": 1e-2, "per_device_eval_batch_size": 5}
VARIANTS = {
    "zero0": {"deepspeed": "zero0"},
    "zero1": {"deepspeed": "zero1"},
    "zero2": {"deepspeed": "ds_configs/zero2.json"},
    "zero3": {"deepspeed": "zero3"},
    "zero0_accumulating": {"deepspeed": "zero0", "per_device_train_batch_size": 3},
    "zero1_accumulating": {"deepspeed": "zero1", "per_device_train_batch_size": 1},
    "zero2_accumulating": {"deepspeed": "zero2", "per_device_train_batch_size": 2, "gradient_checkpointing": True},
    "zero3_accumulating": {"deepspeed": "zero3", "per_device_train_batch_size": 3, "gradient_checkpointing": True},
    "zero1_offload": {"deepspeed": "zero1_offload"},
    "zero2_offload": {"deepspeed": "zero2_offload", "per_device_train_batch_size": 2},
    "zero3_offload": {"deepspeed": "zero3_offload", "gradient_checkpointing": True},
    "padded": {"packed_encoder": False, "deepspeed": "zero2"},
}
HALVES = [
    ("fp16", "zero0"),
    ("fp16", "zero1"),
    ("fp16", "zero2"),
    ("fp16", "zero3"),
    ("bf16", "zero1"),
    ("bf16", "zero3"),
]


@pytest.fixture(scope="module")
def runs(tiny, encoders, tmp_path_factory):
    root = tmp_path_factory.mktemp("agreement")

    def settings(name, model=tiny, **changes):
        return quick_settings(model, root / name, **EXACT | changes)

    for language, part in (("en", slice(5)), ("ja", slice(3, 7))):  # so that many passes have no translation at all
        articles = read_json(SAMPLE / f"train.{language}.json")["data"][part]
        (root / f"{language}.json").write_text(json.dumps({"data": articles}))
    xlrc = {
        "head": "esp+xlrc",
        "train_translations": f"en={root}/en.json,ja={root}/ja.json",
        "validation_translations": DEV_TRANSLATIONS,
        "per_device_train_batch_size": 2,
    }
    xl = encoders("xlm-roberta-xl", hidden_size=16)
    large = {"train_file": SAMPLE / "train.en.json", "validation_file": SAMPLE / "dev.en.json"}
    deep = encoders("bert", small=True, num_hidden_layers=12, hidden_size=64, intermediate_size=1024)
    jobs = {name: job(settings(name, **changes)) for name, changes in VARIANTS.items()}
    for stage in (2, 3):
        jobs[f"xlrc{stage}"] = job(settings(f"xlrc{stage}", **xlrc, deepspeed=f"zero{stage}"))
    jobs["xlrc"] = job(settings("xlrc", **xlrc), ranks=1)
    carry = xlrc | {"xlrc_carry": True, "max_steps": 3}
    jobs["carry"] = job(settings("carry", **carry), ranks=1)
    for stage in (1, 2, 3):
        jobs[f"carry{stage}"] = job(settings(f"carry{stage}", **carry, deepspeed=f"zero{stage}"))
    aligned = "align", SAMPLE / "dev.en.json", SAMPLE / "dev.en.json", "--model", tiny, "--batch_size=2", "--output"
    for count in (1, 2):
        jobs[f"align{count}"] = job({}, ranks=count) | {"words": [*aligned, root / f"aligned-{count}.json"]}
    jobs["lone"] = job(settings("lone", batch_size=1), ranks=1)
    jobs["lone3"] = job(settings("lone3", batch_size=1, deepspeed="zero3"))
    jobs["xl"] = job(settings("xl", xl, **large), ranks=1)
    jobs["xl3"] = job(settings("xl3", xl, **large, deepspeed="zero3_offload", gradient_checkpointing=True))
    for name, packed in (("deep", True), ("deep_padded", False)):
        sharded = settings(name, deep, deepspeed="zero3", max_steps=1, packed_encoder=packed, validation_file=None)
        jobs[name] = job(sharded, report_shards=[root / f"{name}.shards"])
    for precision, zero in HALVES:
        half = settings(f"{precision}_{zero}", precision=precision, deepspeed=zero, max_steps=8, warmup_ratio=0)
        jobs[f"{precision}_{zero}"] = job(half, allow_fp16=[], poison=[3, 3])
    jobs["fp32_skipping"] = job(
        settings("fp32_skipping", deepspeed="zero0", max_steps=8, warmup_ratio=0), poison=[3, 3]
    )
    jobs["predict"] = job({}) | {
        "words": ["predict", root / "zero2/model", SAMPLE / "dev.zh.json", "--output_dir", root / "predict"]
    }
    outcomes = run_jobs(root, jobs)
    reference = launch(1, "mrc_ds/train.py", *as_flags(settings("one")))
    assert reference.returncode == 0, reference.stderr
    return root, outcomes, reference


def assert_same_training(run, reference):
    assert logged(run) == pytest.approx(logged(reference), abs=1e-4)
    assert logged(run, "grad_norm") == pytest.approx(logged(reference, "grad_norm"), rel=1e-3)
    found, wanted = (load_file(folder / "model/model.safetensors") for folder in (run, reference))
    assert found.keys() == wanted.keys()
    # Adam turns rounding noise into whole steps where the true gradient is 0, as for a key's bias. Those are few.
    errors = torch.cat([(found[name] - wanted[name]).abs().flatten() for name in found if "embeddings" not in name])
    assert errors.quantile(0.97) < 1e-4
    found, wanted = (read_lines(folder / "nbest.jsonl") for folder in (run, reference))
    assert [row["id"] for row in found] == [row["id"] for row in wanted]
    assert read_json(run / "predictions.json") == read_json(reference / "predictions.json")
    found, wanted = (read_json(folder / "metrics.json")["calibration"] for folder in (run, reference))
    assert found == pytest.approx(wanted, abs=0.01)


def test_the_script_trains_and_prints_its_scores(runs):
    root, _, reference = runs
    (printed,) = [line for line in reference.stdout.splitlines() if line.startswith("{")]
    assert json.loads(printed) == read_json(root / "one/metrics.json")
    assert json.loads(printed)["total"] == 16
    for path in ("Encoder: packed", "Attention: the PyTorch twin", "Pooling: the PyTorch twin, as there is no GPU"):
        assert path in reference.stderr
    assert "\r" not in reference.stderr  # no progress bar in a log file
    files = {"run.yaml", "log.jsonl", "model", "predictions.json", "nbest.jsonl", "logits.safetensors", "metrics.json"}
    assert files <= {path.name for path in (root / "one").iterdir()}
    assert not (root / "one/checkpoints").exists()


@pytest.mark.parametrize("name", VARIANTS)
def test_two_ranks_equal_one_on_an_odd_batch(runs, name):
    root, outcomes, _ = runs
    assert_finished(outcomes[name])
    assert_same_training(root / name, root / "one")
    assert outcomes[name].log.count("Step 6 of 6") == 1  # only rank 0 speaks
    assert len([line for line in outcomes[name].output.splitlines() if line.startswith("{")]) == 1


@pytest.mark.parametrize(
    ("name", "reference"),
    [("xlrc2", "xlrc"), ("xlrc3", "xlrc"), ("lone3", "lone"), ("xl3", "xl"), *((f"carry{n}", "carry") for n in "123")],
)
def test_partial_translations_idle_ranks_and_padded_encoders_agree_too(runs, name, reference):
    root, outcomes, _ = runs
    assert_finished(outcomes[name])
    assert_finished(outcomes[reference])
    assert_same_training(root / name, root / reference)


def test_aligning_on_two_ranks_writes_the_file_that_one_does(runs):
    root, outcomes, _ = runs
    assert_finished(outcomes["align2"])
    assert read_json(root / "aligned-2.json") == read_json(root / "aligned-1.json")
    assert read_json(root / "aligned-2.json")["alignment"]["counts"]["kept"] == 16


def test_coverage_and_idle_ranks_are_reported(runs):
    _, outcomes, _ = runs
    assert "en covers 20 of 80 questions" in outcomes["xlrc2"].log
    assert "2 ranks but only 1 windows" in outcomes["lone3"].log


@pytest.mark.parametrize("name", ["deep", "deep_padded"])
def test_no_rank_holds_the_whole_model_while_zero3_loads(runs, name):
    root, outcomes, _ = runs
    assert_finished(outcomes[name])
    for rank in (0, 1):
        held = read_json(root / f"{name}.shards.{rank}")
        assert held["placed"] == pytest.approx(held["total"] / 2, rel=0.001)
        assert held["peak"] < 0.75 * held["total"]  # its half, and the largest tensor


@pytest.mark.parametrize(("precision", "zero"), HALVES)
def test_half_precision_trains_and_recovers_from_an_overflow(runs, precision, zero):
    root, outcomes, _ = runs
    run, exact = root / f"{precision}_{zero}", root / "fp32_skipping"
    assert_finished(outcomes[run.name])
    assert_finished(outcomes[exact.name])
    assert logged(run, "skipped_steps") == logged(exact, "skipped_steps") == [0, 0, 1, 1, 1, 1, 1, 1]
    rates = logged(run, "learning_rate")
    assert rates[1] > rates[2] == rates[3] > rates[4]  # the skipped step does not advance the schedule
    assert logged(run, "loss_scale")[1:3] == ([2**14, 2**13] if precision == "fp16" else [1, 1])
    assert logged(run)[3:] == pytest.approx(logged(exact)[3:], abs=0.02 if precision == "fp16" else 0.1)
    weights = load_file(run / "model/model.safetensors")["head.span.weight"]
    assert weights.dtype == torch.float32
    assert not torch.equal(weights, weights.half().float())  # the optimizer's own copy, not the rounded one


def test_predicting_on_two_ranks_counts_each_question_once(runs):
    root, outcomes, _ = runs
    assert_finished(outcomes["predict"])
    assert read_json(root / "predict/predictions.json") == read_json(root / "zero2/predictions.json")
    assert read_json(root / "predict/metrics.json") == read_json(root / "zero2/metrics.json")
