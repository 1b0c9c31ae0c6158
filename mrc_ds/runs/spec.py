"""A model folder's `config.json`: the encoder's own configuration, with ours under `mrc_ds`."""

import math
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any

from mrc_ds.runs import migrations
from mrc_ds.settings.groups import AnswerSettings, WindowSettings
from mrc_ds.settings.head import HeadSettings, is_users_head
from mrc_ds.settings.shipped import HEAD_FIELDS
from mrc_ds.system.errors import UserError, check_format
from mrc_ds.system.files import read_stored_json, write_json

# Version 2 adds the tagging layer, and these notes on how the encoder reads, which an earlier release would ignore.
# Version 3 adds fitted gates and `several_answers`, and 4 users' outputs and `search`.
# A model is written in the first version that holds it.
MODEL_FORMAT = 4
_NOTES = {"reads_end_token", "reads_token_types", "reads_passage_first", "attends_to_question", "has_answer_layers"}
USUAL_OVERLAP = 0.7  # the mean `overlap` of the gold answers in English XQuAD


@dataclass(frozen=True)
class Calibration:
    """The log odds that a passage's best span is right: `bias`, plus each weight times what it is named for.

    The defaults are rounded from a fit for distilbert-base-cased-distilled-squad, on SQuAD's passages outside XQuAD.
    """

    bias: float = -3.6
    score: float = 0.15  # the best start + end logit
    lead: float = 0.02  # that, less the logits of no answer
    log_share: float = 1.4  # the log of the best span's share in the softmax over the passage's spans
    overlap: float = 4.2  # the share of the question's words that stand near it
    other_script: float = USUAL_OVERLAP * overlap  # the share that cannot, as the passage is in another script

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, astuple(self))):
            raise TypeError("the weights of a calibration must be finite numbers")

    @classmethod
    def from_stored(cls, weights: dict[str, float]) -> "Calibration":
        """One that was fitted without `other_script` has made up for it in its other weights."""
        return cls(**{"other_script": 0.0} | weights)


@dataclass(frozen=True)
class SearchFit:
    """For passages from a search. An answer's log odds lose `weight` times its passage's shortfall from the best score,
    and are then multiplied by `slope` and moved by `bias`."""

    weight: float = 8.0  # docs/collections.md says on what it was chosen
    passages: int = 10  # how many are worth reading
    slope: float = 1.0
    bias: float = 0.0


@dataclass(frozen=True)
class ModelSpec:
    """All that defines a reader, apart from its encoder, weights and tokenizer."""

    head: HeadSettings
    windows: WindowSettings
    answers: AnswerSettings
    languages: tuple[str, ...] = ()  # of the translations that its head reads, sorted
    abstains: bool = False
    yes_no: bool = False
    precision: str = "fp32"  # in which it was trained
    tuned_on: str | None = None  # the digest of the questions on which `answers` was chosen
    calibration: Calibration | None = None  # if its run or `tune` has fitted one
    foreign: bool = False  # someone else's checkpoint, or an export of one, whose settings are only our defaults
    tagger: bool = False  # it gives answers of several spans
    several_answers: bool | None = None  # whether such a model's data listed parts or alternatives, if it listed any
    outputs: tuple[str, ...] = ()  # a user's, as package.module:Class
    search: SearchFit | None = None  # if `tune` has fitted one

    @property
    def users_code(self) -> list[str]:
        """The classes that opening it would import."""
        return [*filter(is_users_head, self.head.head.split("+")), *self.outputs]

    @property
    def may_give_no_answer(self) -> bool:
        """Because it was trained to, or because it holds its answers to a least confidence."""
        return self.abstains or self.answers.min_confidence > 0

    @classmethod
    def read(cls, folder: Path) -> "ModelSpec | None":
        """None for a model that mrc-ds did not write."""
        config = read_config(folder)
        if "mrc_ds" not in config:
            return None
        check_format(config.get("format_version"), MODEL_FORMAT, folder / "config.json")
        try:
            return cls.from_stored(config["mrc_ds"])
        except (KeyError, TypeError) as error:
            raise UserError(f"{folder / 'config.json'} is damaged: {error!r}.") from None

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "ModelSpec":
        parts: dict[str, Any] = {
            "head": HeadSettings(**migrations.group_of_model(stored["head"], HEAD_FIELDS)),
            "windows": WindowSettings(**migrations.group_of_model(stored["windows"], WindowSettings.declared())),
            "answers": AnswerSettings(**stored["answers"]),
            "languages": tuple(stored["languages"]),
            "outputs": tuple(stored.get("outputs", ())),
        }
        if stored.get("calibration"):
            parts["calibration"] = Calibration.from_stored(stored["calibration"])
        if stored.get("search"):
            parts["search"] = SearchFit(**stored["search"])
        return cls(**stored | parts)

    def stored(self) -> dict[str, Any]:
        unset = {
            "calibration": None,
            "foreign": False,
            "tagger": False,
            "several_answers": None,
            "outputs": (),
            "search": None,
        }
        values = asdict(self) | {"head": self.head.values(), "answers": self.answers.stored()}
        return {name: value for name, value in values.items() if value != unset.get(name, ...)}

    def write(self, folder: Path, encoder_config: dict[str, Any]) -> None:
        needs = {
            1: True,
            2: self.tagger or _NOTES & encoder_config.keys(),
            3: self.answers.gates or self.several_answers is not None,
            4: self.outputs or self.search,
        }
        version = max(number for number, is_needed in needs.items() if is_needed)
        write_json(folder / "config.json", {**encoder_config, "format_version": version, "mrc_ds": self.stored()})


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").exists():
        hint = f" Did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
        raise UserError(f"{folder} is not a model folder: it has no config.json.{hint}")
    config: dict[str, Any] = read_stored_json(folder / "config.json")
    return config
