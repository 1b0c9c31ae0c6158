import json
import subprocess
import sys

import numpy as np
import pytest

from mrc_ds import Reader, Settings, UserError, fit, pipeline
from mrc_ds.data.examples import Example
from mrc_ds.modeling import onnx_graph
from tests.support.files import SAMPLE, XLRC, quick_settings, read_json, write_lines

DEV = SAMPLE / "dev.zh.json"
QUESTION, CONTEXT = "桥有多长？", "这座桥用花岗岩建成，全长120米。"


def assert_same_logits(original, exported):
    examples = [Example(str(n), QUESTION, (CONTEXT * 9)[:n]) for n in (0, 1, 20, 150)]
    wanted, found = (Reader.from_pretrained(folder).logits(examples) for folder in (original, exported))
    for name in ("spans", "null", "kinds", "char_starts", "window_question"):
        np.testing.assert_allclose(getattr(found, name), getattr(wanted, name), atol=1e-4)


def test_an_esp_model_with_yes_and_no_answers_as_before(tiny, tmp_path, cli):
    yes = write_lines(tmp_path / "yes.jsonl", [{"id": "y", "question": "是吗？", "context": "是的。", "answer": "YES"}])
    fit(Settings(**quick_settings(tiny, tmp_path / "run", train_file=f"{SAMPLE}/train.zh.json,{yes}")))
    model, onnx = tmp_path / "run/model", tmp_path / "onnx"
    found = json.loads(cli("export", model, "--format", "onnx", "--output_dir", onnx, "--data", DEV))
    assert (found["changed_answers"], found["change"]) == (0, {"exact_match": 0, "f1": 0})
    assert found["original"]["f1"] == read_json(tmp_path / "run/metrics.json")["f1"]
    assert_same_logits(model, onnx)
    assert b"mrc_ds/heads" not in (onnx / "model.onnx").read_bytes()
    wanted = pipeline(model=model)(QUESTION, CONTEXT)
    assert pipeline(model=onnx)(QUESTION, CONTEXT) == pytest.approx(wanted, abs=1e-4)

    for settings in ({"max_seq_length": 513}, {"xlrc_carry": True}, {"device": "cuda"}):
        with pytest.raises(UserError, match=r"at most 512|cannot carry|runs on the CPU"):
            Reader.from_pretrained(onnx, **settings)
    assert "ONNX model already" in cli("export", onnx, "--format=onnx", "--output_dir", tmp_path / "x", status=2)
    (onnx / "model.onnx").write_bytes((onnx / "model.onnx").read_bytes()[:5000])
    with pytest.raises(UserError, match="Export it again"):
        Reader.from_pretrained(onnx)


def test_an_int8_model_predicts_and_is_tuned_where_torch_cannot_be_imported(trained, tmp_path, cli):
    int8, out = tmp_path / "int8", tmp_path / "out"
    flags = "--format", "onnx", "--int8", "--output_dir", int8, "--data", DEV
    found = json.loads(cli("export", trained(head="span") / "model", *flags))
    assert 0.99 < found["correlation_in_int8"] < 1
    assert b"MatMulInteger" in (int8 / "model.onnx").read_bytes()
    assert {path.name for path in tmp_path.rglob("*")} == {"int8", "model.onnx", "config.json", "tokenizer.json"}
    commands = [["predict", int8, DEV, "--output_dir", out], ["tune", out, "--model", int8]]
    code = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None\nfrom mrc_ds.cli import main\n"
    code += "".join(f"main({list(map(str, words))})\n" for words in commands)
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[0])["f1"] == found["exported"]["f1"]
    assert Reader.from_pretrained(int8).spec.calibration


@pytest.mark.full
@pytest.mark.parametrize("kind", ["modernbert", "xlm-roberta", "albert"])
def test_other_encoders_export(encoders, tmp_path, cli, kind):
    fit(Settings(**quick_settings(encoders(kind), tmp_path / "run", max_steps=2)))
    cli("export", tmp_path / "run/model", "--format", "onnx", "--output_dir", tmp_path / "onnx")
    assert_same_logits(tmp_path / "run/model", tmp_path / "onnx")


def test_an_export_that_differs_is_not_written(trained, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(onnx_graph, "_attention", lambda query, *_, **__: 50 * query)
    flags = "--format", "onnx", "--output_dir", tmp_path / "onnx"
    assert "differ from the original's" in cli("export", trained(head="span") / "model", *flags, status=1)
    assert not list(tmp_path.iterdir())


def test_refusals_say_what_to_do(trained, tmp_path, cli, monkeypatch):
    model, flags = trained() / "model", ("--output_dir", tmp_path / "onnx")
    assert "reads translations" in cli("export", trained(**XLRC) / "model", "--format=onnx", *flags, status=2)
    assert "Pass --format onnx" in cli("export", model, "--int8", *flags, status=2)
    for module in ("onnxscript", "uvicorn"):
        monkeypatch.setitem(sys.modules, module, None)
    assert "pip install 'mrc-ds[onnx]'" in cli("export", model, "--format=onnx", *flags, status=2)
    assert "pip install 'mrc-ds[serve]'" in cli("serve", model, status=2)
