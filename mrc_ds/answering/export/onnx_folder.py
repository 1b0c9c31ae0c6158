"""`mrc-ds export --format onnx`: writes the folder, and holds it to the model that it came from."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mrc_ds.answering.export.comparison import SAMPLE_LANGUAGES, Comparison, logits_of, sample_questions
from mrc_ds.answering.export.onnx_graph import write_graph
from mrc_ds.answering.export.onnx_int8 import profile, quantize
from mrc_ds.answering.reader import Reader
from mrc_ds.data.examples import Example
from mrc_ds.modeling.onnx_model import GRAPH, OnnxModel, is_exported
from mrc_ds.runs.spec import read_config
from mrc_ds.settings.groups import MetricSettings
from mrc_ds.system.errors import Failure, UserError, first_line
from mrc_ds.system.files import lack_of_room, remove
from mrc_ds.system.hub import model_folder
from mrc_ds.system.outputs import new_folder

log = logging.getLogger(__name__)

_MOST_DIFFERENCE = 0.01  # between two logits in fp32
_MOST_STRETCH = 3.0  # of a layer's input by a few of its tokens, beyond which each token is scaled apart


def export_onnx(
    name: str,
    revision: str | None,
    output: Path,
    *,
    int8: bool,
    examples: Sequence[Example],
    metric: MetricSettings,
    as_parts: Callable[[], Sequence[Example]] | None = None,
    trust_remote_code: bool,
) -> dict[str, Any]:
    """Returns what the checks found, with the change in the scores if there are `examples`.

    `as_parts` reads those again with their listed answers as parts, if the user has left that to the model.
    """
    source = model_folder(name, revision)
    if is_exported(source):
        raise UserError(f"{name} is an ONNX model already. Name the model that it was exported from.")
    original = Reader.from_pretrained(
        name, revision=revision, device="cpu", trust_remote_code=trust_remote_code, xlrc_carry=False
    )
    if original.spec.languages:
        raise UserError(f"{name} reads translations, which an ONNX model cannot. Use it as it is, with mrc_ds.Reader.")
    if read_config(source).get("mrc_ds", {}).get("answers", {}).get("xlrc_carry"):
        log.warning("An ONNX model cannot carry answers, so it and the scores here are without --xlrc_carry.")
    if as_parts and original.reads_lists_as_parts(examples):
        examples = as_parts()

    with new_folder(output) as folder:
        exact = folder.with_name("fp32") if int8 else folder
        found = {"output_dir": str(output), "largest_difference_in_fp32": _write_exact(name, original, exact)}
        if int8:
            found |= _write_int8(original, exact, folder, Comparison(original, examples, metric))
        elif examples:
            verdict = Comparison(original, examples, metric).judge(_opened(folder, original))
            if verdict.fault:
                raise Failure(f"The exported model {verdict.fault}, so nothing was written.")
            found |= verdict.facts
        (folder / "tokenizer.json").write_text(original.windower.tokenizer.definition, encoding="utf-8")
        original.spec.write(folder, read_config(source))
    return found


def _write_exact(name: str, original: Reader, folder: Path) -> float:
    """Writes the graph in fp32, and gives the largest difference of its logits from the original's."""
    probes = _probes()
    wanted = _numbers(original, probes)
    folder.mkdir()
    try:
        write_graph(original.model, next(original.windower.cut(probes)), folder / GRAPH)
        difference = float(np.abs(_numbers(_opened(folder, original), probes) - wanted).max())
    except Exception as error:  # the exporter's and the runtime's share no other base
        if isinstance(error, OSError) or lack_of_room(error):
            raise
        raise UserError(f"{name} cannot be exported to ONNX: {first_line(error.__cause__ or error)}") from None
    if difference > _MOST_DIFFERENCE:
        raise Failure(f"The exported logits differ from the original's by {difference:.3g}, so nothing was written.")
    return difference


def _write_int8(original: Reader, exact: Path, folder: Path, comparison: Comparison) -> dict[str, Any]:
    """Scaling each token apart takes time, so all layers get it only if the stretched ones alone are not enough."""
    probes = _probes()
    layers, divisors = profile(exact / GRAPH, list(original.windower.cut(probes)))
    stretched = {layer for layer, stretch in layers.items() if stretch > _MOST_STRETCH}
    for per_token in dict.fromkeys(map(frozenset, (stretched, layers))):
        remove(folder)  # The quantizer would append to an earlier file of weights.
        folder.mkdir()
        quantize(exact / GRAPH, folder / GRAPH, per_token, divisors)
        exported = _opened(folder, original)
        verdict = comparison.judge(exported)
        if not verdict.fault:
            correlation = np.corrcoef(_numbers(exported, probes), _numbers(original, probes))[0, 1]
            return {"correlation_in_int8": correlation, "layers_scaled_per_token": len(per_token), **verdict.facts}
        log.info("With %d of %d layers scaled per token, int8 %s.", len(per_token), len(layers), verdict.fault)
    raise Failure(f"In int8 the model {verdict.fault}, so nothing was written. Leave out --int8, or {verdict.cure}.")


def _opened(folder: Path, original: Reader) -> Reader:
    return Reader(OnnxModel(folder, original.spec), original.windower.tokenizer)


def _probes() -> list[Example]:
    """In three scripts, from an empty passage to one of several windows."""
    sets = [sample_questions("dev", language) for language in SAMPLE_LANGUAGES]
    long = " ".join(dict.fromkeys(example.context for examples in sets for example in examples))
    probes = [example for examples in sets for example in examples[:2]]
    return [*probes, replace(probes[0], context=""), replace(probes[0], context=long[:2000])]


def _numbers(reader: Reader, examples: Sequence[Example]) -> np.ndarray:
    logits = logits_of(reader, examples)
    further = (values.ravel() for values in logits.arrays.values() if values.dtype.kind == "f")
    return np.concatenate([logits.spans.ravel(), logits.null, *further])
