import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, load, numpy_helper, save

from mrc_ds import Reader, Settings, UserError, fit, pipeline
from mrc_ds.answering.export import onnx_folder, onnx_graph, onnx_int8
from mrc_ds.data.examples import Example
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.data.windows.windower import Window
from mrc_ds.modeling.onnx_model import open_session
from mrc_ds.runs.spec import ModelSpec
from tests.support.files import SAMPLE, XLRC, quick_settings, read_json, write_lines
from tests.support.hub import mock_hub

DEV = SAMPLE / "dev.zh.json"
QUESTION, CONTEXT = "桥有多长？", "这座桥用花岗岩建成，全长120米。"


def assert_same_logits(original, exported):
    examples = [Example(str(n), QUESTION, (CONTEXT * 9)[:n]) for n in (0, 1, 20, 150)]
    wanted, found = (Reader.from_pretrained(folder).logits(examples) for folder in (original, exported))
    for name in ("spans", "null", "char_starts", "window_question"):
        np.testing.assert_allclose(getattr(found, name), getattr(wanted, name), atol=1e-4)
    for name in {*wanted.arrays, *found.arrays}:
        np.testing.assert_allclose(found.arrays[name], wanted.arrays[name], atol=1e-4)


def assert_int8_with_every_layer_scaled_is_close(exported):
    int8, exact = shutil.copytree(exported, exported.with_name("scaled")), Reader.from_pretrained(exported)
    examples = [Example("", QUESTION, CONTEXT)]
    layers, divisors = onnx_int8.profile(exported / "model.onnx", list(exact.windower.cut(examples)))
    onnx_int8.quantize(exported / "model.onnx", int8 / "model.onnx", layers, divisors)
    found, wanted = (reader.logits(examples).spans.ravel() for reader in (Reader.from_pretrained(int8), exact))
    assert 0.99 < np.corrcoef(found, wanted)[0, 1] < 1


def test_an_esp_model_with_yes_and_no_answers_as_before(tiny, tmp_path, cli):
    yes = write_lines(tmp_path / "yes.jsonl", [{"id": "y", "question": "是吗？", "context": "是的。", "answer": "YES"}])
    fit(Settings(**quick_settings(tiny, tmp_path / "run", train_file=f"{SAMPLE}/train.zh.json,{yes}")))
    model, onnx = tmp_path / "run/model", tmp_path / "onnx"
    found = json.loads(cli("export", model, "--format", "onnx", "--output_dir", onnx, "--data", DEV))
    assert (found["changed_answers"], found["change"]) == (0, {"exact_match": 0, "f1": 0})
    assert found["original"]["f1"] == read_json(tmp_path / "run/metrics.json")["f1"]
    assert_same_logits(model, onnx)
    assert_int8_with_every_layer_scaled_is_close(onnx)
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


def one_layer(path, table, bias=(), gains=None):
    """Saves a graph that looks tokens up, norms them if given `gains`, and applies a linear layer."""
    arrays = {"table": table, "weight": np.random.default_rng(1).normal(size=(8, 32)), "bias": np.full(8, 5.0)}
    nodes = [helper.make_node("Gather", ["table", "ids"], ["tokens"])]
    if gains is not None:
        arrays["gains"] = gains
        nodes.append(helper.make_node("LayerNormalization", ["tokens", "gains"], ["normed"]))
    nodes.append(helper.make_node("Gemm", [nodes[-1].output[0], "weight", *bias], ["logits"], "layer", transB=1))
    graph = helper.make_graph(
        nodes,
        "one layer",
        [helper.make_tensor_value_info("ids", TensorProto.INT64, ["T"])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["T", 8])],
        [numpy_helper.from_array(array.astype(np.float32), name) for name, array in arrays.items()],
    )
    save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)]), path)
    ids = np.arange(len(table))
    return onnx_int8.profile(path, [Window(0, ids, ids, np.array([0, len(ids)]))])


def int8_errors(path, per_token=(), divisors=None):
    onnx_int8.quantize(path, path.with_name("int8"), per_token, divisors or {})
    found, wanted = (open_session(own).run(None, {"ids": np.arange(64)})[0] for own in (path.with_name("int8"), path))
    return np.abs(found - wanted)


@pytest.mark.parametrize("bias", [["bias"], []])
def test_one_huge_token_does_not_cost_the_others_their_precision(tmp_path, bias):
    table, path = np.random.default_rng(0).normal(size=(64, 32)), tmp_path / "fp32"
    assert one_layer(path, table, bias).stretches["logits"] < 3
    table[0] *= -300
    table[1] = 0
    assert one_layer(path, table, bias).stretches["logits"] > 100
    assert int8_errors(path, {"logits"})[1:].max() < 0.5 < 5 < int8_errors(path)[1:].max()


def test_nor_does_one_huge_channel(tmp_path):
    table, path = np.random.default_rng(0).normal(size=(64, 32)), tmp_path / "fp32"
    divisors = one_layer(path, table, gains=np.array([30.0] + [1.0] * 31)).divisors
    assert int8_errors(path, divisors=divisors).mean() < int8_errors(path).mean() / 1.5


@pytest.mark.full
def test_int8_keeps_the_answers_of_roberta(tmp_path, cli):
    """With one range for a whole window, its answers change enough for this export to be refused."""
    flags = "--format=onnx", "--int8", "--output_dir", tmp_path / "int8"
    found = json.loads(cli("export", "deepset/roberta-base-squad2", *flags))
    assert 0 < found["layers_scaled_per_token"] < 25


@pytest.fixture(scope="module")
def graph(trained, tmp_path_factory):
    """The fp32 graph of the `span` model, as writing it is the slow part of an export."""
    folder, reader = tmp_path_factory.mktemp("graph"), Reader.from_pretrained(trained(head="span") / "model")
    onnx_graph.write_graph(reader.model, next(reader.windower.cut([Example("", QUESTION, CONTEXT)])), folder / "graph")
    return folder / "graph"


@pytest.fixture
def quick_export(graph, monkeypatch):
    monkeypatch.setattr(onnx_folder, "write_graph", lambda _model, _sample, path: shutil.copy(graph, path))


@pytest.mark.usefixtures("quick_export")
def test_int8_that_answers_worse_gets_more_scaling_and_then_is_refused(trained, tmp_path, cli, monkeypatch):
    model, tried = trained(head="span") / "model", []
    reader, questions = Reader.from_pretrained(model), read_files([DEV], Use.SCORE).examples
    rows = [{"question": e.question, "context": e.context} for e in questions]
    data = write_lines(tmp_path / "data.jsonl", [row | {"answer": reader.answer(**row).text} for row in rows])

    def quantize(source, target, per_token, _divisors):
        """The first `spoilt` tries scramble the last layer, and the others lose nothing."""
        tried.append(len(per_token))
        written = load(source)
        if len(tried) <= spoilt:
            (last,) = (node for node in written.graph.node if node.output[0] == "logits")
            weight = next(tensor for tensor in written.graph.initializer if tensor.name == last.input[1])
            weight.CopyFrom(numpy_helper.from_array(np.flip(numpy_helper.to_array(weight)) * -1, weight.name))
        save(written, target)

    monkeypatch.setattr(onnx_folder, "quantize", quantize)
    words = "export", model, "--format=onnx", "--int8", "--output_dir", tmp_path / "int8"
    spoilt = 2
    for flags, fault in ((["--data", data], "loses more than 1 F1, from 100.00 to"), ([], "changes the answers to")):
        tried.clear()
        assert fault in cli(*words, *flags, status=1)
        assert list(tmp_path.iterdir()) == [data]
    spoilt = 1
    tried.clear()
    found = json.loads(cli(*words, "--data", data))
    assert (found["change"]["f1"], tried[0] < tried[1] == found["layers_scaled_per_token"]) == (0, True)


@pytest.mark.usefixtures("quick_export")
def test_a_revision_is_exported_from_the_hub_and_the_export_loads_from_there(trained, tmp_path, cli, monkeypatch):
    revisions = {"main": trained(**XLRC) / "model", "v2": trained(head="span") / "model"}
    with mock_hub(monkeypatch, tmp_path / "hub", revisions):
        for kind in ("transformers", "onnx"):
            cli("export", "team/reader", "--model_revision=v2", "--format", kind, "--output_dir", tmp_path / kind)
    with mock_hub(monkeypatch, tmp_path / "hub", {"main": tmp_path / "onnx"}):
        assert not Reader.from_pretrained("team/exported").uses_torch
        assert_same_logits(revisions["v2"], "team/exported")


@pytest.mark.usefixtures("quick_export")
@pytest.mark.parametrize("flags", [[], ["--format=onnx"], ["--format=onnx", "--int8"]], ids=" ".join)
def test_the_output_folder_stays_the_users(trained, tmp_path, cli, monkeypatch, flags):
    words, write = ("export", trained(head="span") / "model", *flags, "--output_dir"), ModelSpec.write
    for name in ("here", "target"):
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to("target")
    monkeypatch.chdir(tmp_path / "here")
    for output in (Path(), tmp_path / "link"):
        monkeypatch.setattr(ModelSpec, "write", lambda *given, at=output: (at / "notes.txt").touch() or write(*given))
        cli(*words, output)
        assert {"notes.txt", "config.json"} < {path.name for path in output.iterdir()}
        assert not list(output.glob(".*"))
        assert Reader.from_pretrained(output).answer(QUESTION, CONTEXT).text
    assert (tmp_path / "link").is_symlink()
    # The model does not exist, so this message shows that the output was checked before all else.
    assert "cannot be written" in cli("export", tmp_path / "absent", *flags, "--output_dir=notes.txt/out", status=2)


@pytest.mark.parametrize("flags", [[], ["--format=onnx", "--int8"]], ids=" ".join)
def test_a_full_disk_gives_one_message(trained, tmp_path, cli, flags):
    model, limits = trained(head="span") / "model", resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((model / "model.safetensors").stat().st_size // 2, limits[1]))
    try:
        message = cli("export", model, *flags, "--output_dir", tmp_path / "out", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"{tmp_path / 'out'}'. Make room" in message
    assert not list(tmp_path.iterdir())


@pytest.mark.full
@pytest.mark.parametrize("kind", ["modernbert", "xlm-roberta", "albert"])
def test_other_encoders_export(encoders, tmp_path, cli, kind):
    fit(Settings(**quick_settings(encoders(kind), tmp_path / "run", max_steps=2)))
    cli("export", tmp_path / "run/model", "--format", "onnx", "--output_dir", tmp_path / "onnx")
    assert_same_logits(tmp_path / "run/model", tmp_path / "onnx")
    assert_int8_with_every_layer_scaled_is_close(tmp_path / "onnx")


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
