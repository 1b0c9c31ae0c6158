"""A shallower model, made of evenly spaced layers of a deeper one."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from mrc_ds.system.errors import UserError, first_line

_NUMBERED = re.compile(r"(.*?\.)(\d+)(\..+)")  # such as encoder.layer. + 3 + .output.dense.weight
_NO_LAYERS = re.compile(r"(head|embeddings)\.")  # whose lists may have as many members by chance


def evenly_spaced(config: Any, count: int, within: float) -> tuple[int, ...]:
    """Over the lowest share of the layers, or as many more as are needed. Only layer 0 is used to the embeddings.

    A student makes up for missing top layers sooner than for gaps further down, on which all the layers above depend.
    """
    if count > config.num_hidden_layers:
        raise UserError(f"--keep_layers is {count}, but this model has only {config.num_hidden_layers} layers.")
    depth = max(within * config.num_hidden_layers, count)
    return tuple(int(number * depth / count) for number in range(count))


def keep_layers(config: Any, kept: Sequence[int]) -> None:
    """Each layer keeps what the configuration says of it, such as whether it attends locally."""
    by_layer = {
        name: [values[number] for number in kept]
        for name, values in vars(config).items()
        if re.search("layer|window", name) and isinstance(values, list) and len(values) == config.num_hidden_layers
    }
    config.update(by_layer | {"num_hidden_layers": len(kept)})


def keep_layers_or_refuse(config: Any, kept: Sequence[int]) -> None:
    refusal = f"--keep_layers cannot shorten a {config.model_type} model"
    if getattr(config, "is_encoder_decoder", False):
        raise UserError(f"{refusal}: it has two stacks of layers, an encoder's and a decoder's.")
    if config.model_type == "diffllama" or getattr(config, "scale_attn_by_inverse_layer_idx", False):
        raise UserError(f"{refusal}: its layers compute with their own numbers, which would change.")
    try:
        keep_layers(config, kept)
        reopened = type(config).from_dict(config.to_dict())  # as the saved model will be
    except Exception as error:  # each configuration checks itself, with errors of its own
        raise UserError(f"{refusal}: {first_line(error)}") from None
    if reopened.num_hidden_layers != len(kept):
        raise UserError(f"{refusal}: its configuration derives the number of layers from other settings.")


def renumbered(names: Iterable[str], kept: Sequence[int], layers: int) -> dict[str, str]:
    """From the names of the shallower model's weights to those of the deeper one's, which has so many `layers`."""
    parts = {name: _NUMBERED.fullmatch(name) for name in names}
    numbers: dict[str, set[int]] = {}
    for numbered in filter(None, parts.values()):
        numbers.setdefault(numbered[1], set()).add(int(numbered[2]))
    stacks = {stack for stack, own in numbers.items() if own == set(range(layers)) and not _NO_LAYERS.match(stack)}
    sources = {}
    for name, found in parts.items():
        if not found or found[1] not in stacks:
            sources[name] = name
        elif int(found[2]) in kept:
            sources[f"{found[1]}{kept.index(int(found[2]))}{found[3]}"] = name
    return sources
