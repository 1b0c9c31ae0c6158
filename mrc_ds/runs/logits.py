"""`logits.safetensors`: what decoding needs, so that it can be redone without the encoder."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from mrc_ds.system.errors import UserError, check_format
from mrc_ds.system.files import file_digest, value_digest, written_aside

LOGITS_FORMAT = 3  # version 2 adds the votes, and 3 the tags. A file is written in the first version that holds it
SPANS_THAT_VOTE = 5


class Votes(NamedTuple):
    """What the V best answers in each of a question's L translations say of its N tokens, for Q questions."""

    shares: np.ndarray  # [N, L, V]: r, each token's share in that answer
    weights: np.ndarray  # [Q, L, V]: the answer's weight among those of its translation
    sizes: np.ndarray  # [Q, L, V]: Σ r over the whole passage
    likeness: np.ndarray  # [Q, L]: of the translation and the passage; NaN where there is no translation

    def counts(self, floor: float) -> dict[str, int]:
        """Questions with a translation that votes, and with none at all; and the translations that are too unlike."""
        return {
            "questions_with_votes": int((self.likeness >= floor).any(axis=1).sum()),
            "questions_without_translation": int(np.isnan(self.likeness).all(axis=1).sum()),
            "unlike_translations": int((self.likeness < floor).sum()),
        }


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
    votes: Votes | None = None
    model: str | None = None  # the `weights_digest` of the model that wrote them, which earlier releases did not note
    tags: Tags | None = None

    def save(self, path: Path) -> None:
        arrays = {item.name: np.ascontiguousarray(getattr(self, item.name)) for item in fields(self)[2:-3]}
        arrays |= {f"vote_{name}": array for name, array in zip(Votes._fields, self.votes or (), strict=False)}
        arrays |= {f"tag_{name}": array for name, array in zip(Tags._fields, self.tags or (), strict=False)}
        arrays["ids"] = np.frombuffer(json.dumps(self.ids).encode(), dtype=np.uint8)
        version = 3 if self.tags else 2 if self.votes else 1
        metadata = {"format_version": str(version), "abstains": json.dumps(self.abstains)}
        metadata |= {"model": self.model} if self.model else {}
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
        votes = Votes(*(arrays.pop(f"vote_{name}") for name in Votes._fields)) if "vote_shares" in arrays else None
        tags = Tags(*(arrays.pop(f"tag_{name}") for name in Tags._fields)) if "tag_logits" in arrays else None
        ids, abstains = json.loads(arrays.pop("ids").tobytes()), json.loads(metadata["abstains"])
        return cls(ids, abstains, **arrays, votes=votes, model=metadata.get("model"), tags=tags)


def weights_digest(model: Path) -> str:
    """Tells one model from another, wherever its folder has been moved, and however it has been tuned."""
    found = (sorted(model.glob(pattern)) for pattern in ("model*.safetensors", "pytorch_model*.bin", "model.onnx*"))
    return value_digest([file_digest(file) for file in next(filter(None, found), [])])
