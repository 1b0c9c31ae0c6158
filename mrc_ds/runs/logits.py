"""`logits.safetensors`: what decoding needs, so that it can be redone without the encoder."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from mrc_ds.runs import migrations
from mrc_ds.system.errors import UserError, check_format
from mrc_ds.system.files import file_digest, value_digest, written_aside

# Version 2 had votes, 3 adds the tags, and 4 the carried answers. A file is written in the first version that holds it.
LOGITS_FORMAT = 4
EVIDENCE = 9  # numbers that a translation gives each token
_FAINT = 0.01  # a chance far below this is no evidence


class Carried(NamedTuple):
    """What the answers in L translations say of the N tokens of Q questions. `scoring/gate.py` weighs it."""

    languages: tuple[str, ...]
    evidence: np.ndarray  # [N, L, 9]: see `evidence_of`
    likeness: np.ndarray  # [Q, L]: of the translation and the passage; NaN where there is no translation

    def counts(self, floor: float) -> dict[str, int]:
        """Questions with a translation that counts, and with none at all; and the translations that are too unlike."""
        return {
            "questions_with_votes": int((self.likeness >= floor).any(axis=1).sum()),
            "questions_without_translation": int(np.isnan(self.likeness).all(axis=1).sum()),
            "unlike_translations": int((self.likeness < floor).sum()),
        }


def evidence_of(chances: np.ndarray) -> np.ndarray:
    """From each token's chances [n, 3] that the translation's answer starts there, ends there and covers it, to [n, 9].

    Those are x = log(1 + chance / 0.01) for the token itself, then for the one before, and then for the one after.
    """
    edge = np.zeros((1, *chances.shape[1:]))
    x = np.concatenate([edge, np.log1p(chances / _FAINT), edge])
    return np.concatenate([x[1:-1], x[:-2], x[2:]], axis=-1).astype(np.float16)


class Tags(NamedTuple):
    """What the tagging layer says of the N tokens in W windows."""

    logits: np.ndarray  # [N, 3]: outside, beginning a part, inside one
    first_tokens: np.ndarray  # [W]: where each window starts among its passage's tokens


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
    kinds: np.ndarray  # [W, 4]: the kind classifier's logits, or [W, 0] without one
    carried: Carried | None = None
    model: str | None = None  # the `weights_digest` of the model that wrote them, which earlier releases did not note
    tags: Tags | None = None

    def save(self, path: Path) -> None:
        arrays = {item.name: np.ascontiguousarray(getattr(self, item.name)) for item in fields(self)[2:-3]}
        arrays |= {f"tag_{name}": array for name, array in zip(Tags._fields, self.tags or (), strict=False)}
        arrays["ids"] = np.frombuffer(json.dumps(self.ids).encode(), dtype=np.uint8)
        version = 4 if self.carried else 3 if self.tags else 1
        metadata = {"format_version": str(version), "abstains": json.dumps(self.abstains)}
        metadata |= {"model": self.model} if self.model else {}
        if self.carried:
            arrays |= {"evidence": self.carried.evidence, "likeness": self.carried.likeness}
            metadata["languages"] = json.dumps(self.carried.languages)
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
        carried = None
        if "vote_shares" in arrays:  # they name no languages
            arrays["evidence"] = np.concatenate(list(map(evidence_of, migrations.chances_from_votes(arrays))))
            metadata["languages"] = json.dumps([""] * arrays["likeness"].shape[1])
        if "evidence" in arrays:
            carried = Carried(tuple(json.loads(metadata["languages"])), arrays.pop("evidence"), arrays.pop("likeness"))
        tags = Tags(*(arrays.pop(f"tag_{name}") for name in Tags._fields)) if "tag_logits" in arrays else None
        ids, abstains = json.loads(arrays.pop("ids").tobytes()), json.loads(metadata["abstains"])
        return cls(ids, abstains, **arrays, carried=carried, model=metadata.get("model"), tags=tags)


def weights_digest(model: Path) -> str:
    """Tells one model from another, wherever its folder has been moved, and however it has been tuned."""
    found = (sorted(model.glob(pattern)) for pattern in ("model*.safetensors", "pytorch_model*.bin", "model.onnx*"))
    return value_digest([file_digest(file) for file in next(filter(None, found), [])])
