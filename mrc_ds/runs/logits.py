"""`logits.safetensors`: what decoding needs, so that it can be redone without the encoder."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from mrc_ds.runs import migrations
from mrc_ds.system.errors import UserError, check_format
from mrc_ds.system.files import file_digest, value_digest, weight_files, written_aside

# Version 2 had votes, 3 adds the tags, 4 the carried answers, and 5 users' outputs. A file is written in the first
# version that holds it.
LOGITS_FORMAT = 5
Level = Literal["token", "segment", "window"]
# Beside the outputs' arrays: each window's first token in its passage, and each segment's question and place.
LAYOUT = ("first_tokens", "segment_questions", "segment_places")
_OF_THE_SPAN = ("window_question", "window_offsets", "spans", "char_starts", "char_ends", "null")
_STORED_AS = {"kinds": "kinds", "tags": "tag_logits", "first_tokens": "tag_first_tokens"}  # any other has a prefix
_PREFIX = "output."
EVIDENCE = 9  # numbers that a translation gives each token
_FAINT = 0.01  # a chance far below this is no evidence


class Carried(NamedTuple):
    """What the answers in L translations say of the N tokens of Q questions. `outputs/gate.py` weighs it."""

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


class Rows(NamedTuple):
    """One output's rows for a question's passage, window after window. Where windows overlap, a place has two rows."""

    values: np.ndarray  # [n, columns]: logits
    places: np.ndarray  # [n, 2]: where each token, segment or window starts and ends in the passage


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
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)  # of the further outputs, by name
    outputs: tuple[str, ...] = ()  # the classes of a user's among those. Not stored, so that no file names code to run
    carried: Carried | None = None
    model: str | None = None  # the `weights_digest` of the model that wrote them, where it is known

    def rows_of(self, name: str, level: Level, question: int) -> Rows:
        windows = slice(*np.searchsorted(self.window_question, [question, question + 1]))
        bounds = self.window_offsets[windows.start : windows.stop + 1]
        if level == "segment":
            own = slice(*np.searchsorted(self.arrays["segment_questions"], [question, question + 1]))
            return Rows(self.arrays[name][own], self.arrays["segment_places"][own])
        if level == "window":
            places = [(self.char_starts[a], self.char_ends[b - 1]) if a < b else (0, 0) for a, b in pairwise(bounds)]
            return Rows(self.arrays[name][windows], np.array(places))
        own = slice(bounds[0], bounds[-1])
        return Rows(self.arrays[name][own], np.stack([self.char_starts[own], self.char_ends[own]], axis=1))

    def save(self, path: Path) -> None:
        arrays = {"kinds": np.zeros((len(self.null), 0), np.float32)}  # every version has these
        arrays |= {_STORED_AS.get(name, _PREFIX + name): values for name, values in self.arrays.items()}
        arrays |= {name: getattr(self, name) for name in _OF_THE_SPAN}
        arrays = {name: np.ascontiguousarray(values) for name, values in arrays.items()}
        arrays["ids"] = np.frombuffer(json.dumps(self.ids).encode(), dtype=np.uint8)
        version = 5 if self.arrays.keys() - _STORED_AS else 4 if self.carried else 3 if "tags" in self.arrays else 1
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
        further = {name: arrays[key] for name, key in _STORED_AS.items() if key in arrays and arrays[key].shape[-1]}
        further |= {key.removeprefix(_PREFIX): values for key, values in arrays.items() if key.startswith(_PREFIX)}
        return cls(
            json.loads(arrays["ids"].tobytes()),
            json.loads(metadata["abstains"]),
            **{name: arrays[name] for name in _OF_THE_SPAN},
            arrays=further,
            carried=carried,
            model=metadata.get("model"),
        )


def weights_digest(model: Path) -> str:
    """Tells one model from another, wherever its folder has been moved, and however it has been tuned."""
    files = weight_files(model) or sorted(model.glob("model.onnx*"))
    return value_digest([file_digest(file) for file in files])
