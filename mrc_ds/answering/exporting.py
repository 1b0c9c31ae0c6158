"""`mrc-ds export --format onnx`: writes the folder, and holds it to the model that it came from."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from mrc_ds.answering.reader import Reader
from mrc_ds.data.examples import Example
from mrc_ds.data.reading import Use, read_files
from mrc_ds.modeling.onnx_graph import quantize, write_graph
from mrc_ds.modeling.onnx_model import GRAPH, OnnxModel, is_exported
from mrc_ds.runs.logits import Logits
from mrc_ds.runs.spec import read_config
from mrc_ds.scoring.metrics import Score, Scorer
from mrc_ds.scoring.results import judge
from mrc_ds.settings.groups import MetricSettings
from mrc_ds.system.cache import sample_folder
from mrc_ds.system.errors import Failure, UserError, first_line
from mrc_ds.system.files import written_aside
from mrc_ds.system.hub import model_folder
from mrc_ds.system.outputs import require_empty

log = logging.getLogger(__name__)

_MOST_DIFFERENCE = 0.01  # between two logits in fp32
_LEAST_CORRELATION = 0.9  # of the logits in int8 with the original's


def export_onnx(
    name: str, output: Path, *, int8: bool, examples: Sequence[Example], metric: MetricSettings, trust_remote_code: bool
) -> dict[str, Any]:
    """Returns what the checks found, with the change in the scores if there are `examples`."""
    require_empty(output)
    source = model_folder(name)
    if is_exported(source):
        raise UserError(f"{name} is an ONNX model already. Name the model that it was exported from.")
    original = Reader.from_pretrained(name, device="cpu", trust_remote_code=trust_remote_code, xlrc_carry=False)
    if original.spec.languages:
        raise UserError(f"{name} reads translations, which an ONNX model cannot. Use it as it is, with mrc_ds.Reader.")
    if read_config(source).get("mrc_ds", {}).get("answers", {}).get("xlrc_carry"):
        log.warning("An ONNX model cannot carry answers, so it and the scores here are without --xlrc_carry.")
    probes = _probes()
    wanted = _numbers(original, probes)

    def opened(folder: Path) -> Reader:
        return Reader(OnnxModel(folder, original.spec), original.windower.tokenizer)

    with written_aside(output) as aside, TemporaryDirectory(prefix=".onnx-", dir=output.parent) as scratch:
        aside.mkdir()
        exact = Path(scratch) if int8 else aside
        try:
            write_graph(original.model, next(original.windower.cut(probes)), exact / GRAPH)
            difference = float(np.abs(_numbers(opened(exact), probes) - wanted).max())
        except OSError:
            raise
        except Exception as error:  # the exporter's and the runtime's share no other base
            raise UserError(f"{name} cannot be exported to ONNX: {first_line(error.__cause__ or error)}") from None
        if difference > _MOST_DIFFERENCE:
            raise Failure(
                f"The exported logits differ from the original's by {difference:.3g}, so nothing was written."
            )
        found: dict[str, Any] = {"output_dir": str(output), "largest_difference_in_fp32": difference}
        if int8:
            quantize(exact / GRAPH, aside / GRAPH)
            correlation = found["correlation_in_int8"] = np.corrcoef(_numbers(opened(aside), probes), wanted)[0, 1]
            if not correlation >= _LEAST_CORRELATION:
                raise Failure(
                    f"In int8 the logits correlate with the original's by {correlation:.2f}. Leave out --int8."
                )
        (aside / "tokenizer.json").write_text(original.windower.tokenizer.definition, encoding="utf-8")
        original.spec.write(aside, read_config(source))
    return found | (_change(original, Reader.from_pretrained(output), examples, metric) if examples else {})


def _probes() -> list[Example]:
    """In three scripts, from an empty passage to one of several windows."""
    files = [sample_folder() / f"dev.{language}.json" for language in ("en", "zh", "ja")]
    sets = [read_files([file], Use.PREDICT).examples for file in files]
    long = " ".join(dict.fromkeys(example.context for examples in sets for example in examples))
    probes = [example for examples in sets for example in examples[:2]]
    return [*probes, replace(probes[0], context=""), replace(probes[0], context=long[:2000])]


def _logits(reader: Reader, examples: Sequence[Example]) -> Logits:
    logits = reader.logits(examples)
    assert logits is not None
    return logits


def _numbers(reader: Reader, examples: Sequence[Example]) -> np.ndarray:
    logits = _logits(reader, examples)
    return np.concatenate([logits.spans.ravel(), logits.null, logits.kinds.ravel()])


def _change(original: Reader, exported: Reader, examples: Sequence[Example], metric: MetricSettings) -> dict[str, Any]:
    spec, scorer = original.spec, Scorer.for_data(examples, metric)
    before, after = (
        judge(examples, _logits(reader, examples), spec.answers, scorer, calibration=spec.calibration)
        for reader in (original, exported)
    )
    return {
        "total": len(examples),
        "changed_answers": sum(text != after.predictions[id] for id, text in before.predictions.items()),
        "original": {key: before.metrics[key] for key in Score._fields},
        "exported": {key: after.metrics[key] for key in Score._fields},
        "change": {key: after.metrics[key] - before.metrics[key] for key in Score._fields},
    }
