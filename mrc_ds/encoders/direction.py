"""Whether a decoder that runs padded can read in both directions. Some ignore `is_causal`, so we try it."""

import copy
import re
from typing import Any

import torch
from transformers import AutoModel

from mrc_ds.encoders.layers import keep_layers
from mrc_ds.system.errors import first_line

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_SMALL = 16


def why_only_causal(config: Any, trust_remote_code: bool) -> str | None:
    """`config` already asks for both directions."""
    if others := sorted(set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS):
        return f"its {others[0]} layers read only from left to right"
    if config.model_type in ("bloom", "mpt") or getattr(config, "alibi", False):
        return "its ALiBi positions would draw every token's attention to the end of the window"
    ids = torch.tensor([[3, 4, 5, 6, 0], [3, 4, 5, 7, 0]])  # two windows that differ in their last token, and padding
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            model = AutoModel.from_config(_one_small_layer(config), trust_remote_code=trust_remote_code).float().eval()
            padded = model(input_ids=ids, attention_mask=(ids > 0).long())[0][:, 0]
            whole = model(input_ids=ids[:, :-1], attention_mask=torch.ones_like(ids[:, :-1]))[0][:, 0]
    except Exception as error:  # each model has errors of its own
        return f"a trial of one layer failed with: {first_line(error)}"
    # A mask with no padding in it often takes another path, so both must let the first token see the last.
    if any(torch.allclose(firsts[0], firsts[1], rtol=0, atol=1e-7) for firsts in (padded, whole)):
        return "its code in transformers lets no token see a later one, whatever it is told"
    return None


def _one_small_layer(config: Any) -> Any:
    small = copy.deepcopy(config)
    keep_layers(small, [0])
    inner = [name for name in vars(small) if re.search("intermediate_size|ffn_dim|n_inner", name)]
    small.update({name: _SMALL for name in [*inner, "vocab_size"] if isinstance(getattr(small, name, None), int)})
    small.update({"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False})
    return small
