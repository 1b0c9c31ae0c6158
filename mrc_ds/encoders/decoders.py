"""How a decoder becomes a reader: its weights stay, and its attention loses the causal mask.

BehnamGhader et al. 2024, "LLM2Vec". A window is the start token, the question, a blank line, the passage and the end
token. A decoder's first token soaks up attention and says nothing of the text, so the head is handed the end token's
state in its place. The model's configuration notes both choices, and transformers itself obeys the first.
"""

from typing import Any

from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from mrc_ds.data.batches import Ragged

# These can write text, but read in both directions unless they are told otherwise.
_ENCODERS_TOO = {*MODEL_FOR_MASKED_LM_MAPPING_NAMES, "bert-generation", "xlnet"}


def is_decoder(config: Any) -> bool:
    """Whether the model was pretrained to see only the tokens before each."""
    if getattr(config, "is_encoder_decoder", False):
        return False
    if config.model_type in _ENCODERS_TOO:
        return bool(getattr(config, "is_decoder", False) or getattr(config, "causal", False))
    own_code = getattr(config, "auto_map", None) or {}
    writes_text = "AutoModelForCausalLM" in own_code and "AutoModelForMaskedLM" not in own_code
    return writes_text or config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def is_causal(config: Any) -> bool:
    """Of a decoder."""
    return bool(getattr(config, "is_causal", True))


def reads_end_token(config: Any) -> bool:
    """False for a decoder that is read just as transformers reads it, such as a `LlamaForQuestionAnswering`."""
    return bool(getattr(config, "reads_end_token", False))


def make_reader(config: Any, *, causal: bool) -> None:
    config.update({"is_causal": causal, "reads_end_token": True})


def end_token_first(hidden: Tensor, windows: Ragged) -> Tensor:
    """[T, h], with each window's last row copied over its first, where the heads read no answer, yes and no."""
    offsets = windows.offsets.long()
    return hidden.index_copy(0, offsets[:-1], hidden.index_select(0, offsets[1:] - 1))
