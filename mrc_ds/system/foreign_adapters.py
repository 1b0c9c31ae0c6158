"""Other people's adapters, which `peft` merges with their base."""

import warnings
from pathlib import Path
from typing import Any

from mrc_ds.system.errors import UserError, first_line
from mrc_ds.system.extras import require_extra

_CLASSES = {
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}


def merge_with_peft(adapter: Path, config: dict[str, Any], tensors: dict[str, Any], base: Path, target: Path) -> None:
    """Writes the merged model's `config.json` and weights, in fp32. `config` and `tensors` are the adapter's."""
    require_extra("adapters", "peft")
    import peft

    try:
        with warnings.catch_warnings(action="ignore"):  # the one that matters, of missing weights, is checked here
            model = _base_model(config, tensors, base)
            adapted = peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu")
            wanted = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
            missing = sorted(wanted.keys() - tensors.keys())
            homeless = sorted(name for name in tensors.keys() - wanted.keys() if ".lora_" in name)
            if missing or homeless:
                cause = f"it lacks {missing[0]}" if missing else f"the base has no place for {homeless[0]}"
                raise UserError(f"The adapter {adapter} does not fit its base {base}: {cause}.")
            _untie(model)
            merged = adapted.merge_and_unload(safe_merge=True)
    except (RuntimeError, ValueError, KeyError, TypeError, AttributeError, NotImplementedError) as error:
        raise UserError(f"peft cannot merge the adapter {adapter} with its base {base}: {first_line(error)}") from None
    for ours in ("mrc_ds", "format_version"):  # if the base is a reader of ours, its head is not in this class
        vars(merged.config).pop(ours, None)
    merged.save_pretrained(target)


def _base_model(config: dict[str, Any], tensors: dict[str, Any], base: Path) -> Any:
    """In the class for which the adapter was made, with any tokens that were added for it."""
    import torch
    import transformers

    named = _CLASSES.get(config.get("task_type", ""), (config.get("auto_mapping") or {}).get("base_model_class", ""))
    loader = getattr(transformers, named, transformers.AutoModel)
    model = loader.from_pretrained(base, dtype=torch.float32, trust_remote_code=False)
    by_word = model.get_input_embeddings(), model.get_output_embeddings()  # of two that are tied, peft may save either
    weights = {f"base_model.model.{name}.weight" for name, module in model.named_modules() if module in by_word}
    for name, tensor in tensors.items():
        if name.replace(".base_layer.", ".") in weights:
            model.resize_token_embeddings(len(tensor), mean_resizing=False)
    return model


def _untie(model: Any) -> None:
    """While it trained, an adapter on the output layer left the embeddings alone. Tied, the merge would not."""
    import torch

    output = model.get_output_embeddings()
    if isinstance(layer := getattr(output, "base_layer", output), torch.nn.Linear):
        layer.weight = torch.nn.Parameter(layer.weight.detach().clone())
    model.config.tie_word_embeddings = False
