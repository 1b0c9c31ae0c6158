"""A user's file adds an output, and it reaches every place that answers."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient

from mrc_ds import Reader, UserError
from mrc_ds.answering.access import Access
from mrc_ds.answering.server import make_app
from mrc_ds.answering.service import Limits
from mrc_ds.data.buckets import Ladder
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.modeling.onnx_model import open_session
from mrc_ds.outputs.contract import labels_of
from mrc_ds.outputs.lookup import users_outputs
from mrc_ds.runs.logits import Logits
from mrc_ds.training.objective import Objective
from tests.support.files import ROOT, SAMPLE, as_flags, logged, quick_settings, read_json, read_lines

(MANUAL,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-output.md").read_text(), re.DOTALL)
OTHERS = """
import numpy as np
from mrc_ds.outputs.contract import Output

class Digits(Output):
    name = "digits"

    def labels(self, example, window, passage):
        labels = np.full(len(window.ids), -1)
        labels[window.passage] = [example.context[start].isdigit() for start in window.char_starts]
        return labels

    def describe(self, answer, rows, context):
        return sorted({context[start:end] for start, end in rows.places[rows.values[:, 0] > 0]})

class Holds(Output):
    name, rows, columns = "holds", "window", 2

    def labels(self, example, window, passage):
        return [window.start > 0]

    def describe(self, answer, rows, context):
        return rows.places.tolist()

class Short(Digits):
    def labels(self, example, window, passage):
        return [0]

class Taken(Output):
    name = "tags"
"""
LEARNT = read_files([SAMPLE / "train.zh.json"], Use.SCORE).examples  # a tiny random encoder learns only by heart


@pytest.fixture(autouse=True)
def _in_the_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("my_output.py").write_text(MANUAL)
    Path("more_outputs.py").write_text(OTHERS)


def test_the_manuals_output_is_learnt_and_reaches_every_way_to_answer(tiny, cli):
    outputs = "my_output:Evidence,more_outputs:Digits,more_outputs:Holds"
    settings = quick_settings(tiny, "run", outputs=outputs, max_steps=300, batch_size=16, logging_steps=20)
    cli("train", *as_flags(settings), "--keep_checkpoints")
    for name in ("evidence", "digits", "holds"):
        assert logged("run", f"loss_{name}")[-1] < logged("run", f"loss_{name}")[0] * 0.7, name
    assert read_json("run/model/config.json")["format_version"] == 4

    reader = Reader.from_pretrained("run/model")
    answers = reader.answer([e.question for e in LEARNT], [e.context for e in LEARNT])
    assert np.mean([e.label.text in a.outputs["evidence"]["text"] for e, a in zip(LEARNT, answers, strict=True)]) > 0.6
    for example, answer in zip(LEARNT, answers, strict=True):
        assert (answer.outputs["holds"][0][0], answer.outputs["holds"][-1][1]) == (0, len(example.context))
    assert np.mean([text[0].isdigit() for answer in answers for text in answer.outputs["digits"]]) > 0.9

    def evidence(answer):
        return answer["outputs"]["evidence"]["text"]

    wanted, first = [evidence(answer.to_dict()) for answer in answers], LEARNT[0]
    cli("export", "run/model", "--format", "onnx", "--output_dir", "onnx")
    names = [output.name for output in open_session(Path("onnx/model.onnx")).get_outputs()]
    assert names == ["logits", "evidence", "digits", "holds"]
    for model in ("run/model", "onnx", "run/checkpoints/step-300"):
        cli("predict", model, SAMPLE / "train.zh.json", "--output_dir", "out")
        assert [evidence(row["candidates"][0]) for row in read_lines("out/nbest.jsonl")] == wanted
    assert {"evidence", "digits", "holds"} < Logits.load(Path("out/logits.safetensors")).arrays.keys()
    assert (
        evidence(json.loads(cli("ask", "onnx", "--question", first.question, "--context", first.context))) == wanted[0]
    )
    client = TestClient(make_app(reader, Limits(10**6, 9, 9, 99), Access()), "http://localhost")
    reply = client.post("/answer", json={"question": first.question, "passages": [first.context]}).json()
    assert evidence(reply["answers"][0]) == wanted[0]
    cli("tune", "run", "--calibration_questions", 5)

    objective = Objective(reader.model)
    labeller = lambda *given: labels_of(reader.model.outputs, *given)  # noqa: E731
    windows = list(reader.windower.cut(LEARNT[:4], labeller=labeller))
    ((_, padded),) = Ladder.plan([windows], objective.pack, languages=0, longest=48, max_segments=48).pieces(windows)
    torch.testing.assert_close(objective.losses(padded), objective.losses(objective.pack(windows)))

    cli("train", *as_flags(quick_settings("run/model", "next", max_steps=1)))
    assert "evidence" in Reader.from_pretrained("next/model").answer(first.question, first.context).outputs


def test_a_faulty_output_is_refused_and_one_that_came_with_a_model_does_not_run(tiny, cli):
    def train(outputs, status=2):
        return cli(
            "train", *as_flags(quick_settings(tiny, "run", head="span", outputs=outputs, max_steps=1)), status=status
        )

    assert "package.module:Class" in train("evidence")
    assert "not a subclass" in train("pathlib:Path")
    assert "`name` of its own" in train("more_outputs:Taken")
    assert "one number for each token" in train("more_outputs:Short")
    Path("their_output.py").write_text(MANUAL)
    train("their_output:Evidence", status=0)
    assert "the output their_output" in cli("export", "run/model", "--output_dir", "plain", status=2)
    users_outputs.cache_clear()
    shutil.move("their_output.py", "run/model")
    sys.path.append("run/model")
    with pytest.raises(UserError, match="came with it"):
        Reader.from_pretrained("run/model")
