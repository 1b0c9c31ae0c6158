"""A `span` model for `AutoModelForQuestionAnswering`."""

import logging
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch
from transformers import AutoModelForQuestionAnswering

from mrc_ds.encoders.decoders import reads_end_token
from mrc_ds.modeling.builder import ModelFolder, build_model
from mrc_ds.modeling.writer import named_weights
from mrc_ds.runs.spec import read_config
from mrc_ds.system.errors import UserError, first_line
from mrc_ds.system.outputs import new_folder

log = logging.getLogger(__name__)


def export(folder: Path, output: Path, trust_remote_code: bool) -> None:
    source = ModelFolder.open(folder, trust_remote_code)
    spec = source.spec
    if spec is None:
        raise UserError(f"{folder} is a transformers model already. For ONNX, pass --format onnx.")
    if spec.head.head != "span" or spec.yes_no:
        needs = "a yes / no classifier" if spec.head.head == "span" else f"the {spec.head.head} head"
        raise UserError(f"{folder} has {needs}, which transformers cannot run. Pass --format onnx.")
    if reads_end_token(source.config):
        raise UserError(
            f"{folder} is a decoder that is read at its end token, which transformers does not do, so its answers "
            "there could differ. Pass --format onnx."
        )
    try:
        source.config.num_labels = 2
        target = AutoModelForQuestionAnswering.from_config(
            source.config, trust_remote_code=trust_remote_code, dtype=torch.float32
        )
    except ValueError as error:
        raise UserError(f"transformers has no question-answering model for {folder}: {first_line(error)}") from None
    weights = named_weights(build_model(source, spec)[0])
    target.qa_outputs.load_state_dict({kind: weights.pop(f"head.span.{kind}") for kind in ("weight", "bias")})
    unused_pooler = {
        name: value for name, value in target.base_model.state_dict().items() if name.startswith("pooler.")
    }
    target.base_model.load_state_dict(weights | unused_pooler)
    with new_folder(output) as aside, redirect_stdout(sys.stderr):  # saving imports libraries that print
        target.save_pretrained(aside)
        source.tokenizer().save_pretrained(aside)
        spec.write(aside, read_config(aside))
    log.info("Wrote %s. Load it with AutoModelForQuestionAnswering.from_pretrained.", output)
