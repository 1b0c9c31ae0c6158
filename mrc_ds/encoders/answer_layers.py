"""The layers that two question-answering classes of transformers have between their encoder and their span layer.

We run them as the encoder's last part, so any head can follow them.
"""

from typing import Any, ClassVar

from torch import Tensor, nn
from transformers.activations import ACT2FN


class ModernBertAnswerLayers(nn.Module):
    # The names of the modules in transformers, and those under which we store them.
    RENAMES: ClassVar[dict[str, str]] = {
        "head.dense": "answer_layers.dense",
        "head.norm": "answer_layers.norm",
        "classifier": "head.span",
    }

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size, config.classifier_bias)
        self.activation = ACT2FN[config.classifier_activation]
        self.norm = nn.LayerNorm(config.hidden_size, config.norm_eps, bias=config.norm_bias)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = self.norm(self.activation(self.dense(hidden)))
        return hidden


class BigBirdAnswerLayers(nn.Module):
    RENAMES: ClassVar[dict[str, str]] = {
        "qa_classifier.intermediate.dense": "answer_layers.up",
        "qa_classifier.output.dense": "answer_layers.down",
        "qa_classifier.output.LayerNorm": "answer_layers.norm",
        "qa_classifier.qa_outputs": "head.span",
    }

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.up = nn.Linear(config.hidden_size, config.intermediate_size)
        self.activation = ACT2FN[config.hidden_act]
        self.down = nn.Linear(config.intermediate_size, config.hidden_size)
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = self.norm(hidden + self.down(self.activation(self.up(hidden))))
        return hidden


ANSWER_LAYERS: dict[str, type[ModernBertAnswerLayers | BigBirdAnswerLayers]] = {
    "modernbert": ModernBertAnswerLayers,
    "big_bird": BigBirdAnswerLayers,
}


def answer_layers_of(config: Any) -> nn.Module:
    return ANSWER_LAYERS[config.model_type](config) if getattr(config, "has_answer_layers", False) else nn.Identity()


def renames_for(config: Any) -> dict[str, str]:
    """From the names in the model's question-answering class to ours, for all that follows the encoder."""
    if getattr(config, "has_answer_layers", False):
        return ANSWER_LAYERS[config.model_type].RENAMES
    return {"qa_outputs": "head.span"}
