"""Which outputs a model has beside the span: the shipped ones first, then the user's."""

from collections.abc import Sequence
from dataclasses import fields
from functools import cache
from typing import get_args

from mrc_ds.outputs.contract import Output
from mrc_ds.outputs.kind import KindOfAnswer
from mrc_ds.outputs.parts import Parts
from mrc_ds.runs.logits import LAYOUT, Level, Logits
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.system.code import import_class
from mrc_ds.system.errors import UserError

SHIPPED_OUTPUTS: dict[str, Output] = {"yes_no": KindOfAnswer(), "tagger": Parts()}  # by their switches in the spec
_TAKEN = {
    *(name for output in SHIPPED_OUTPUTS.values() for name in (output.name, output.loss_name)),
    *(item.name for item in fields(Logits)),
    *LAYOUT,
    *("logits", "span", "types", "segment_offsets", "segment_numbers"),
}


def outputs_of(spec: ModelSpec) -> list[Output]:
    return [
        *(output for switch, output in SHIPPED_OUTPUTS.items() if getattr(spec, switch)),
        *users_outputs(spec.outputs),
    ]


def outputs_in(logits: Logits) -> list[Output]:
    shipped = [output for output in SHIPPED_OUTPUTS.values() if output.name in logits.arrays]
    return [*shipped, *users_outputs(logits.outputs)]


@cache
def users_outputs(paths: Sequence[str]) -> tuple[Output, ...]:
    found: dict[str, Output] = {}
    for path in paths:
        output = import_class(path, "output")
        if not (isinstance(output, type) and issubclass(output, Output)):
            raise UserError(f"The output {path} is not a subclass of {Output.__module__}.Output.")
        if not (name := getattr(output, "name", "")).isidentifier() or name in (*_TAKEN, *found):
            raise UserError(f"The output {path} needs a `name` of its own, of letters, digits and _, not {name!r}.")
        if output.rows not in get_args(Level):
            raise UserError(f"The output {path} has rows = {output.rows!r}. Choose {', '.join(get_args(Level))}.")
        found[name] = output()
    return tuple(found.values())
