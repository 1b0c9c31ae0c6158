"""An exported model on ONNX Runtime, on the CPU. It needs no torch.

The graph reads one window at a time. So nothing is padded, and int8's ranges never depend on other questions.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from mrc_ds.data.windows.windower import Window
from mrc_ds.modeling.rows import Row, joined
from mrc_ds.outputs.lookup import outputs_of
from mrc_ds.runs.logits import Logits
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.system.errors import Failure, UserError, check_format, first_line
from mrc_ds.system.extras import require_extra
from mrc_ds.system.progress import progress

GRAPH = "model.onnx"
GRAPH_FORMAT = 3  # of its inputs and outputs. Version 2 adds the tags, and 3 users' outputs
_WINDOWS_WITHOUT_PROGRESS = 100


def graph_inputs(window: Window) -> dict[str, np.ndarray]:
    lengths = np.diff(window.segments)
    return {
        "ids": window.ids.astype(np.int64),
        "types": window.types.astype(np.int64),
        "segment_offsets": window.segments.astype(np.int32),
        "segment_numbers": np.repeat(np.arange(len(lengths)), lengths),
    }


def graph_outputs(spec: ModelSpec) -> list[str]:
    """The span logits [T, 2], and the array of each further output."""
    return ["logits", *(output.name for output in outputs_of(spec))]


def is_exported(folder: Path) -> bool:
    """Other people's folders may hold a graph of their own beside the weights."""
    return (folder / GRAPH).exists() and ModelSpec.read(folder) is not None


class OnnxModel:
    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        require_extra("onnx", "onnxruntime")
        if spec.answers.xlrc_carry:
            raise UserError(f"{folder} is an ONNX model, which cannot carry answers. Leave out --xlrc_carry.")
        try:
            self._session = open_session(folder / GRAPH)
        except Exception as error:  # its errors share no other base
            raise UserError(f"{folder / GRAPH} cannot be loaded: {first_line(error)} Export it again.") from None
        facts = self._session.get_modelmeta().custom_metadata_map
        check_format(int(facts.get("format_version", 0)), GRAPH_FORMAT, folder / GRAPH)
        self.spec, self.max_length = spec, int(facts["max_length"]) or None
        self._inputs = [item.name for item in self._session.get_inputs()]
        if self.max_length and (length := spec.windows.max_seq_length) > self.max_length:
            raise UserError(f"--max_seq_length is {length}, but this encoder reads at most {self.max_length} tokens.")

    def read(self, windows: Sequence[Window], ids: list[str], before_pass: Callable[[], None] = lambda: None) -> Logits:
        rows, many = [], len(windows) > _WINDOWS_WITHOUT_PROGRESS
        with progress("predicting", len(windows), "windows") if many else nullcontext(lambda _: None) as advance:
            for window in windows:
                before_pass()
                inputs = graph_inputs(window)
                spans, *further = self._session.run(None, {name: inputs[name] for name in self._inputs})
                rows.append(Row.of(window, spans, zip(outputs_of(self.spec), further, strict=True)))
                advance(1)
        if not all(row.is_finite() for row in rows):
            raise Failure("The exported model's logits are not finite. Try the model that it was exported from.")
        return joined(rows, ids, self.spec.abstains, self.spec.outputs)


def open_session(graph: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Left alone, it starts a thread on each of the node's cores, also on those that belong to other jobs.
    options.intra_op_num_threads = _threads()
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def _threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal():
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
