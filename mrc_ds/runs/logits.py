"""`logits.safetensors`: what decoding needs, so that it can be redone without the encoder."""

import json
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from mrc_ds.system.errors import UserError, check_format
from mrc_ds.system.files import written_aside

LOGITS_FORMAT = 1


@dataclass(frozen=True)
class Logits:
    """W windows, in the order of their questions, with N passage tokens among them."""

    ids: list[str]
    abstains: bool
    window_question: np.ndarray  # [W]: an index into `ids`
    window_offsets: np.ndarray  # [W + 1]: where each window's tokens start
    spans: np.ndarray  # [N, 2]: start and end logits
    char_starts: np.ndarray  # [N]
    char_ends: np.ndarray  # [N]
    null: np.ndarray  # [W]: start + end logit of [CLS]
    kinds: np.ndarray  # [W, 4]: the yes / no classifier's logits, or [W, 0] without one

    def save(self, path: Path) -> None:
        arrays = {item.name: np.ascontiguousarray(getattr(self, item.name)) for item in fields(self)[2:]}
        arrays["ids"] = np.frombuffer(json.dumps(self.ids).encode(), dtype=np.uint8)
        metadata = {"format_version": str(LOGITS_FORMAT), "abstains": json.dumps(self.abstains)}
        with written_aside(path) as aside:
            aside.write_bytes(save(arrays, metadata))

    @classmethod
    def load(cls, path: Path) -> "Logits":
        try:
            with safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                check_format(int(metadata.get("format_version", 0)), LOGITS_FORMAT, path)
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a mapping)
        except (OSError, SafetensorError) as error:
            raise UserError(f"{path} cannot be read: {error}.") from None
        return cls(json.loads(arrays.pop("ids").tobytes()), json.loads(metadata["abstains"]), **arrays)
