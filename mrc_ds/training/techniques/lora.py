"""LoRA (Hu et al. 2021, "Low-Rank Adaptation of Large Language Models"): a large encoder trains on a small card.

The encoder is frozen, and each of its linear layers computes W x + (α / r) · B A x, with α = 2r. Only A, B and the head
train, so only they have gradients, a state in the optimizer and a place in the checkpoints. At the end B A is added to
W, so `model/` is an ordinary model, and `adapter/` has the same in PEFT's format:

    mrc-ds train --lora_rank 16 --model_name_or_path Qwen/Qwen2.5-7B --gradient_checkpointing …
"""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_QUESTION_ANSWERING_MAPPING, AutoModelForQuestionAnswering
from transformers.pytorch_utils import Conv1D

from mrc_ds.encoders.decoders import reads_end_token
from mrc_ds.modeling.builder import ModelFolder
from mrc_ds.modeling.model import Model
from mrc_ds.settings.groups import Settings
from mrc_ds.settings.schema import Group, setting
from mrc_ds.system.adapters import Adapter, add_product
from mrc_ds.system.errors import UserError
from mrc_ds.training.techniques.contract import Technique, Tensors

log = logging.getLogger(__name__)

SCALE = 2  # α / r


@dataclass(frozen=True, kw_only=True)
class LoRASettings(Group):
    """LoRA"""

    lora_rank: int | None = setting(
        None, "Freeze the encoder, and train adapters of this rank and the head. 16 is usual.", at_least=1
    )


def adapt(layer: nn.Linear | Conv1D, matrices: int, rank: int) -> None:
    """Gives a linear layer an adapter for each of the n matrices that it holds, such as query, key and value."""
    outputs, inputs = (layer.nf, layer.nx) if isinstance(layer, Conv1D) else layer.weight.shape
    start = torch.empty(matrices * rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5)
    layer.lora_A = nn.Parameter(start)  # [n r, in]
    layer.lora_B = nn.Parameter(torch.zeros(outputs, rank))  # [out, r]. So step 0 is the pretrained model
    owns = torch.eye(matrices, dtype=torch.bool).repeat_interleave(outputs // matrices, 0)  # each output's adapter
    layer.register_buffer("lora_owns", owns[:, :, None] if matrices > 1 else None, persistent=False)  # [out, n, 1]
    # A hook leaves the layer what it was, for the models that read its attributes or have a subclass of their own.
    layer.register_forward_hook(_add_adapters)


def _add_adapters(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """Two thin products serve all n adapters, as the B's are set along the diagonal of one matrix."""
    low = inputs[0] @ layer.lora_A.T  # [T, n r]
    up = layer.lora_B if layer.lora_owns is None else (layer.lora_B[:, None] * layer.lora_owns).flatten(1)  # [out, n r]
    if output.dim() == 2:  # packed rows, into which the second product adds without another pass over them
        return output.addmm_(low, up.T, alpha=SCALE)
    return output.add(low @ up.T, alpha=SCALE)


class LoRA(Technique):
    settings_group = LoRASettings
    switch = "lora_rank", 16
    default_learning_rate = 5e-4
    can_be_replayed = True
    folder: str | None = "adapter"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.base = settings.model_name_or_path
        if settings.keep_layers:
            log.info("No adapter/ is saved, as with --keep_layers it would not fit the starting model.")
            self.folder = None
        self.transposed: set[str] = set()  # GPT-2 and its kin store a W as [in, out]

    def change_model(self, model: Model) -> None:
        self.model, encoder = model, model.encoder
        encoder.requires_grad_(False)
        layers = {path: layer for path, layer in encoder.named_modules() if isinstance(layer, nn.Linear | Conv1D)}
        # A few readers of transformers have further layers before their span layer, for which PEFT has other names.
        layers = {path: layer for path, layer in layers.items() if not path.startswith("answer_layers.")}
        if not layers:
            raise UserError("--lora_rank adapts linear layers, and this encoder has none.")
        for path, layer in layers.items():
            names = encoder.stored_names(f"{path}.weight")
            self.transposed.update(names if isinstance(layer, Conv1D) else ())
            adapt(layer, len(names), self.settings.lora_rank)

    def finish(self, weights: Tensors) -> Tensors:
        self.pairs: dict[str, tuple[Tensor, Tensor]] = {}  # A and B, by the name of the stored matrix
        for path in [name.removesuffix(".lora_A") for name in weights if name.endswith(".lora_A")]:
            names = self.model.stored_names(f"{path}.weight")
            downs, ups = (weights.pop(f"{path}.lora_{letter}").chunk(len(names)) for letter in "AB")
            self.pairs |= dict(zip(names, zip(downs, ups, strict=True), strict=True))
        for name, (down, up) in self.pairs.items():
            add_product(weights[name], down, up, SCALE, transposed=name in self.transposed)
        return weights

    def save(self, folder: Path, weights: Tensors, start: ModelFolder, saved: ModelFolder) -> None:
        layout = self.model.layout
        in_encoder = {slot.name for name in layout if name.startswith("encoder.") for slot in layout[name]}
        head = {name: weight for name, weight in weights.items() if name not in in_encoder}
        adapter = Adapter(self.base, start.path, self.pairs, SCALE, self.transposed, head)
        adapter.write(folder, saved.path, _question_answering_prefix(saved, weights))


def _question_answering_prefix(saved: ModelFolder, weights: Tensors) -> str | None:
    """Where transformers' question-answering class keeps its encoder. None unless that class would answer as we do."""
    config = saved.config
    if reads_end_token(config) or type(config) not in MODEL_FOR_QUESTION_ANSWERING_MAPPING:
        return None
    with torch.device("meta"):
        reader = AutoModelForQuestionAnswering.from_config(config, trust_remote_code=saved.trust_remote_code)
    prefix: str = reader.base_model_prefix
    theirs = {name.removeprefix(f"{prefix}.").replace("qa_outputs.", "head.span.") for name in reader.state_dict()}
    # It has the same weights, or else one of us has more: a head such as ESP, or layers before the span layer.
    return prefix if all(name.startswith("pooler.") for name in theirs ^ weights.keys()) else None
