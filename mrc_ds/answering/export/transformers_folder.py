"""A `span` model for `AutoModelForQuestionAnswering`."""

import logging
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForQuestionAnswering

from mrc_ds.data.examples import Example
from mrc_ds.data.windows.tokens import TextTokenizer, tokenizer_of
from mrc_ds.data.windows.windower import Windower
from mrc_ds.encoders.answer_layers import renames_for
from mrc_ds.encoders.conventions import noted, reads_token_types
from mrc_ds.encoders.decoders import reads_end_token
from mrc_ds.modeling.builder import ModelFolder, build_model
from mrc_ds.modeling.model import Model
from mrc_ds.modeling.writer import named_weights
from mrc_ds.runs.spec import ModelSpec, read_config
from mrc_ds.settings.groups import WindowSettings
from mrc_ds.system.errors import UserError, first_line
from mrc_ds.system.outputs import new_folder

log = logging.getLogger(__name__)

_PROBE = Example("", "Where?", "It is in the north.")
_MOST_DIFFERENCE = 0.01  # between two logits


def export(folder: Path, output: Path, trust_remote_code: bool) -> None:
    source = ModelFolder.open(folder, trust_remote_code)
    config, spec = source.config, source.spec
    if spec is None:
        raise UserError(f"{folder} is a transformers model already. For ONNX, pass --format onnx.")
    if lacks := _what_transformers_lacks(config, spec):
        raise UserError(f"{folder} has {lacks}, which transformers cannot run. Pass --format onnx.")
    model, tokenizer = build_model(source, spec)[0].eval(), tokenizer_of(folder, trust_remote_code)
    weights, windower = named_weights(model), Windower(TextTokenizer.of(source.tokenizer()), WindowSettings())
    if config.model_type == "modernbert" and not noted(config, "has_answer_layers"):
        _add_answer_layers(config, weights)
    try:
        config.num_labels = 2
        target = AutoModelForQuestionAnswering.from_config(
            config, trust_remote_code=trust_remote_code, dtype=torch.float32
        )
    except ValueError as error:
        raise UserError(f"transformers has no question-answering model for {folder}: {first_line(error)}") from None
    if missing := _load(target.eval(), weights):
        raise UserError(
            f"{type(target).__name__} needs {missing[0]}, which {folder} does not have. Pass --format onnx."
        )

    # The tokenizer must give token types if, and only if, the model was trained with them.
    typed = reads_token_types(config)
    names = ["input_ids", *["token_type_ids"] * typed, "attention_mask"]
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names
    if (difference := _difference(model, windower, target, tokenizer)) > _MOST_DIFFERENCE:
        raise UserError(
            f"In transformers the logits of {folder} would differ by {difference:.3g}, so nothing was written. "
            "Pass --format onnx."
        )
    with new_folder(output) as aside, redirect_stdout(sys.stderr):  # saving imports libraries that print
        target.save_pretrained(aside)
        tokenizer.save_pretrained(aside)
        spec.write(aside, read_config(aside))
    log.info("Wrote %s. Load it with AutoModelForQuestionAnswering.from_pretrained.", output)


def _what_transformers_lacks(config: Any, spec: ModelSpec) -> str | None:
    found = {
        f"the {spec.head.head} head": spec.head.head != "span",
        "a yes / no classifier": spec.yes_no,
        "a tagging layer": spec.tagger,
        f"the output {', '.join(spec.outputs)}": spec.outputs,
        "a decoder that is read at its end token": reads_end_token(config),
    }
    return next((what for what, holds in found.items() if holds), None)


def _add_answer_layers(config: Any, weights: dict[str, Tensor]) -> None:
    """ModernBERT's class has a linear layer, an activation and a norm before the span layer. These change nothing.

    To normalise twice is to normalise once, so the new norm takes over the scale and the shift of the encoder's last.
    """
    config.update({"has_answer_layers": True, "classifier_activation": "linear", "classifier_bias": False})
    weights["answer_layers.dense.weight"] = torch.eye(config.hidden_size)
    for kind, neutral in (("weight", torch.ones_like), ("bias", torch.zeros_like)):
        if (value := weights.get(f"final_norm.{kind}")) is not None:
            weights |= {f"answer_layers.norm.{kind}": value, f"final_norm.{kind}": neutral(value)}


def _load(target: Any, weights: dict[str, Tensor]) -> list[str]:
    """Returns the names of the parameters for which there is no weight. A pooler needs none, as nothing reads it."""
    renames, own = renames_for(target.config), target.state_dict(keep_vars=True)
    loaded = set()  # a tied weight has several names, and one of them is enough
    for name, tensor in own.items():
        module, _, kind = name.removeprefix(f"{target.base_model_prefix}.").rpartition(".")
        ours = ".".join(filter(None, [renames.get(module, module), kind]))
        if ours in weights:
            tensor.data.copy_(weights[ours])
            loaded.add(tensor)
    return [name for name, weight in target.named_parameters() if weight not in loaded and ".pooler." not in name]


@torch.no_grad()
def _difference(model: Model, windower: Windower, target: Any, tokenizer: Any) -> float:
    """The largest between our logits for a passage and those that a user of transformers would get."""
    window = next(windower.cut([_PROBE]))
    ours = model(model.pack([window])).logits[window.passage]
    texts = [_PROBE.question, _PROBE.context][:: -1 if noted(target.config, "reads_passage_first") else 1]
    inputs = tokenizer(*texts, return_tensors="pt")
    output = target(**inputs)
    passage = [text == texts.index(_PROBE.context) for text in inputs.sequence_ids()]
    return float((torch.stack([output.start_logits[0], output.end_logits[0]], 1)[passage] - ours).abs().max())
