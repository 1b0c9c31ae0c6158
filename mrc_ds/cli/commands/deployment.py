"""Commands that take a model into production."""

import os
from functools import partial
from pathlib import Path
from typing import Any, Literal

from mrc_ds.cli.registry import command, open_index, open_reader, show, take
from mrc_ds.settings.groups import AnswerSettings, FileSettings, MetricSettings, Precision, WindowSettings
from mrc_ds.system.errors import UserError
from mrc_ds.system.extras import require_extra
from mrc_ds.system.outputs import require_empty

_WINDOWS_IN_A_CPU_PASS = 4  # A short request waits for the running pass, and one of 32 takes a CPU seconds.


@command(FileSettings, MetricSettings)
def export(
    model: str,
    *,
    output_dir: str,
    format: Literal["transformers", "onnx"] = "transformers",
    int8: bool = False,
    data: tuple[str, ...] = (),
    max_eval_samples: int | None = None,
    model_revision: str | None = None,
    trust_remote_code: bool = False,
    **flags: str,
) -> None:
    """Write a model for ONNX Runtime, or a span model for AutoModelForQuestionAnswering.

    Args:
        model: A run's model/ or checkpoint. For ONNX, also a transformers question-answering model.
        output_dir: A new or empty folder.
        format: transformers or onnx.
        int8: Give the ONNX model's linear layers 8-bit weights, which is faster on a CPU.
        data: Questions with answers. An ONNX model that loses more than 1 F1 on them is refused.
        max_eval_samples: Use only the first so many of them.
        model_revision: The branch, tag or commit of a Hub model.
        trust_remote_code: Let the model's own Python code run.
    """
    reading, metric, output = take(flags, FileSettings).reading(), take(flags, MetricSettings), Path(output_dir)
    if format == "transformers" and (int8 or data):
        raise UserError("--int8 and --data are for ONNX. Pass --format onnx.")
    require_empty(output)
    from mrc_ds.answering.reader import opened

    if format == "transformers":
        from mrc_ds.answering.export import transformers_folder as plain
        from mrc_ds.system.hub import model_folder

        with opened(model, trust_remote_code) as name:
            plain.export(model_folder(name, model_revision), output, trust_remote_code)
        return
    require_extra("onnx", "onnx", "onnxscript", "onnxruntime")
    from mrc_ds.answering import prediction
    from mrc_ds.answering.export import onnx_folder
    from mrc_ds.data.reading.files import Use, read_files

    prediction.check_limit(max_eval_samples)

    def read(**changes: Any) -> list[Any]:
        return read_files(data, Use.SCORE, **reading | changes).examples[:max_eval_samples]

    options: Any = {"int8": int8, "examples": read(), "metric": metric}
    options["as_parts"] = partial(read, several_answers=True) if reading["several_answers"] is None else None
    with opened(model, trust_remote_code) as name:
        show(onnx_folder.export_onnx(name, model_revision, output, trust_remote_code=trust_remote_code, **options))


@command(WindowSettings, AnswerSettings)
def serve(
    model: str,
    *,
    index: str | None = None,
    top_passages: int | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    allowed_hosts: tuple[str, ...] = (),
    max_body_bytes: int = 1_000_000,
    max_passages: int = 100,
    max_windows: int = 256,
    max_queue: int = 64,
    per_device_eval_batch_size: int | None = None,
    precision: Precision | None = None,
    model_revision: str | None = None,
    trust_remote_code: bool = False,
    **flags: str,
) -> None:
    """Answer over HTTP, with a page to try it on. Prints its address once the model is loaded.

    If MRC_SERVE_TOKEN is set, requests need it as their bearer token. If it is not, and --host lets other machines
    in, a token is made and printed.
    The window and answer settings below default to those stored with the model.

    Args:
        model: A run's model/ or checkpoint, an ONNX export, or a transformers QA model; a folder or a Hub name.
        index: A folder of `mrc-ds index`, in which a question that comes without passages is searched.
        top_passages: How many of those are read. The default is 10, or what `tune` has found.
        host: The address to listen on. 0.0.0.0 lets other machines in.
        port: 0 takes a free one.
        allowed_hosts: The names under which clients reach it through a proxy, as qa.example.org.
        max_body_bytes: A larger request gets the status 413.
        max_passages: A request with more gets the status 422.
        max_windows: A request whose text makes more windows gets the status 422.
        max_queue: While so many requests wait, a further one gets the status 503.
        per_device_eval_batch_size: Windows in one pass. The default is 32 on a GPU and 4 on a CPU.
        precision: fp16, bf16 or fp32. The default is half precision on a GPU.
        model_revision: The branch, tag or commit of a Hub model.
        trust_remote_code: Let the model's own Python code run.
    """
    require_extra("serve", "fastapi", "uvicorn")
    from mrc_ds.answering.access import Access
    from mrc_ds.answering.listener import Server, address_of, listen
    from mrc_ds.answering.server import make_app
    from mrc_ds.answering.service import Limits

    limits = Limits(max_body_bytes, max_passages, max_queue, max_windows)
    loading: dict[str, Any] = {"revision": model_revision, "precision": precision}
    if per_device_eval_batch_size is not None:
        loading["batch_size"] = per_device_eval_batch_size
    with listen(host, port) as listener:
        access = Access.for_address(host, listener.getsockname()[0], allowed_hosts)
        collection = open_index(index, top_passages, trust_remote_code)
        reader = open_reader(model, flags, trust_remote_code, **loading)
        if per_device_eval_batch_size is None and str(reader.device) == "cpu":
            reader.batch_size = _WINDOWS_IN_A_CPU_PASS
        show(address_of(listener))
        Server(make_app(reader, limits, access, _shown_name(model), collection, top_passages)).run([listener])


def _shown_name(model: str) -> str:
    """A Hub name, or a folder's. Every run calls its own `model`, so the folder above it is named too."""
    from mrc_ds.data.reading.repairs import whole_characters

    if not os.path.isdir(model):
        return model
    path = Path(os.path.abspath(model))
    above = 1 if path.name == "model" else 2 if path.parent.name == "checkpoints" else 0
    return whole_characters("/".join(path.parts[-1 - above :]))
