"""Distillation: the model learns from what other readers make of its training questions (Hinton et al. 2015,
"Distilling the Knowledge in a Neural Network"). Carrying their opinions over by character is ours.

It gives a small model most of a large one's accuracy, and lets questions without labels train it:

    mrc-ds train --teacher deepset/roberta-base-squad2 --model_name_or_path deepset/roberta-base-squad2 \\
        --keep_layers 6 --head span --train_file labelled.csv --unlabelled_file questions.csv …

The teachers read the data before training, and are gone from memory by then. `teachers/` has that part.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mrc_ds.data.batches import Batch
from mrc_ds.data.examples import Example, Kind, any_has_parts
from mrc_ds.data.windows.windower import Window
from mrc_ds.heads.lookup import head_class
from mrc_ds.modeling.model import ModelOutput
from mrc_ds.runs.folder import RunFolder
from mrc_ds.settings.groups import Settings
from mrc_ds.settings.schema import Group, setting
from mrc_ds.system import ranks
from mrc_ds.system.errors import UserError
from mrc_ds.training.techniques.contract import Technique, Tensors
from mrc_ds.training.techniques.teachers.cache import opinions_of
from mrc_ds.training.techniques.teachers.opinions import Opinions
from mrc_ds.training.techniques.teachers.teacher import Teacher

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class DistillationSettings(Group):
    """Distillation"""

    teacher: tuple[str, ...] = setting(
        (),
        "A reader to learn from, or several with commas between. In a chain, also an earlier stage.",
        path=True,
        models=True,
    )
    teacher_weight: float = setting(
        0.5,
        "The teachers' share in the loss of a labelled question. Its label has the rest.",
        at_least=0,
        at_most=1,
        needs="teacher",
    )
    teacher_temperature: float = setting(
        2.0, "T, by which the logits of teacher and student are divided.", above=0, needs="teacher"
    )


def teachers_of(settings: Settings) -> list[Teacher]:
    """A run keeps to the commits of its Hub teachers, wherever their branches have moved."""
    commits = _stored_commits(settings)
    return [Teacher.find(name, commits.get(name)) for name in settings.part(DistillationSettings).teacher]


def _stored_commits(settings: Settings) -> dict[str, str]:
    return dict(RunFolder(Path(settings.output_dir)).stored_choices().get("teacher_commits", {}))


class Distillation(Technique):
    settings_group = DistillationSettings
    loss_terms = ("teacher",)
    reads_offsets = True
    reads_translations = True  # an XLRC teacher is given them, whether or not the student is
    learns_without_labels = True
    can_be_replayed = True

    @classmethod
    def is_switched_on(cls, settings: Settings) -> bool:
        return bool(settings.part(DistillationSettings).teacher)

    @classmethod
    def fingerprint(cls, settings: Settings) -> dict[str, Any]:
        teachers = teachers_of(settings)
        contents = {"teacher": [f"model {teacher.digest()[:16]}" for teacher in teachers]}
        commits = _stored_commits(settings) | {teacher.name: teacher.commit for teacher in teachers if teacher.commit}
        return contents | ({"teacher_commits": commits} if commits else {})

    @classmethod
    def check_model(cls, name: str) -> None:
        Teacher.find(name)

    @classmethod
    def answer_kinds(cls, settings: Settings) -> set[Kind]:
        """Where every question has a label, the labels tell what kinds of answer this data has."""
        return {kind for teacher in teachers_of(settings) for kind in teacher.kinds() if settings.unlabelled_file}

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.run = settings

    def prepare(self, read_examples: Callable[[], list[Example]]) -> None:
        examples = read_examples()
        if any_has_parts(examples):
            raise UserError(
                "The training data has answers of several spans, but a teacher teaches one span, which would "
                "contradict them. Leave out --teacher."
            )
        teachers, taught = ranks.on_main(lambda: (teachers_of(self.run), self.answer_kinds(self.run)))
        is_read = head_class(self.run.head).reads_translations or self.run.xlrc_carry
        if self.run.train_translations and not is_read and not any(own.reads_translations for own in teachers):
            log.warning("Neither the %s head nor a teacher reads translations, so they are ignored.", self.run.head)
        opinions = [opinions_of(teacher, examples, self.run) for teacher in teachers]
        labels = [None if example.references is None else example.kind for example in examples]
        kinds = taught | {kind for kind in labels if kind is not None}
        for asked, own in ((self.run.can_abstain, {Kind.NONE}), (self.run.can_say_yes_or_no, {Kind.YES, Kind.NO})):
            if asked is not None:
                kinds = kinds | own if asked else kinds - own
        able = ranks.on_main(lambda: [teacher.kinds() for teacher in teachers])
        self.learn_from(opinions, able, labels, kinds)

    def learn_from(
        self, opinions: Sequence[Opinions], able: Sequence[set[Kind]], labels: Sequence[Kind | None], kinds: set[Kind]
    ) -> None:
        """Averages the teachers. `able` has the kinds of answer that each can give, and `kinds` the student's."""
        # A teacher that cannot say "no answer" has nothing to teach where that is the label. So too for yes and no.
        heard = np.array([[label is None or label in own & kinds for label in labels] for own in able])  # [teachers, Q]
        voices = (heard / heard.sum(axis=0).clip(1)).astype(np.float32)
        spans, yes_and_no = zip(
            *(own.chances(self.settings.teacher_temperature, kinds) for own in opinions), strict=True
        )
        self.places = np.concatenate([own.places for own in opinions], axis=2)  # [Q, 2, teachers · K]
        self.chances = np.concatenate(np.array(spans) * voices[:, :, None, None], axis=2)  # the same
        self.yes_and_no = (np.array(yes_and_no) * voices[:, :, None]).sum(axis=0)  # [Q, 2]
        weights = [1.0 if label is None else self.settings.teacher_weight for label in labels]
        self.shares = np.array(weights, np.float32) * heard.any(axis=0)  # [Q]: the teachers' share in the loss

    def inputs(self, windows: Sequence[Window]) -> Tensors:
        """Each token gets the chances of its characters. [CLS] gets the rest: no answer, and what lies outside."""
        spans = [np.zeros((len(window.ids), 2), np.float32) for window in windows]
        kinds, shares = np.zeros((len(windows), len(Kind)), np.float32), np.zeros(len(windows), np.float32)
        for number, (window, own) in enumerate(zip(windows, spans, strict=True)):
            if window.example >= 0 and not window.language:  # neither a filler nor a translation
                self._place(window, own)
                kinds[number, [Kind.YES, Kind.NO]] = self.yes_and_no[window.example]
                shares[number] = self.shares[window.example]
            inside = own.sum(axis=0)
            own[0] = (1 - inside).clip(0)
            kinds[number, Kind.SPAN] = inside.mean()
        kinds[:, Kind.NONE] = (1 - kinds.sum(axis=1)).clip(0)
        targets = {"teacher_spans": np.concatenate(spans), "teacher_kinds": kinds, "teacher_shares": shares}
        return {name: torch.from_numpy(values) for name, values in targets.items()}

    def _place(self, window: Window, targets: np.ndarray) -> None:
        """A start goes to the first token that holds its character or a later one, and an end the other way round."""
        tokens = np.flatnonzero(window.char_ends > window.char_starts)  # a blank cannot start or end an answer
        if not len(tokens):
            return
        starts, ends = window.char_starts[tokens], window.char_ends[tokens]
        places, chances = self.places[window.example], self.chances[window.example]
        nearest = np.searchsorted(ends, places[0], "right"), np.searchsorted(starts, places[1], "right") - 1
        for side, inside in enumerate((places >= starts[0]) & (places < ends[-1])):
            np.add.at(targets[:, side], window.passage_start + tokens[nearest[side][inside]], chances[side][inside])

    def label_weights(self, batch: Batch) -> Tensor:
        return 1 - batch.inputs["teacher_shares"]

    def losses(self, output: ModelOutput, batch: Batch) -> Tensors:
        """T² · KL, as the mean of start and end, plus the same for the kind of answer if the model says yes and no."""
        temperature, windows = self.settings.teacher_temperature, batch.targets
        padded = windows.pad(output.logits.float() / temperature, -torch.inf)  # [B, longest, 2]
        by_token = _divergence(batch.inputs["teacher_spans"], windows.unpad(padded.log_softmax(1)))  # [Tt, 2]
        loss = windows.pad(by_token).sum(1).mean(1)  # [B]
        if "kinds" in output.arrays:
            student = (output.arrays["kinds"].float() / temperature).log_softmax(1)  # [B, 4]
            loss = loss + _divergence(batch.inputs["teacher_kinds"], student).sum(1)
        return {"teacher": temperature**2 * batch.inputs["teacher_shares"] * loss}


def _divergence(teacher: Tensor, log_student: Tensor) -> Tensor:
    """The terms p · log(p / q) of KL."""
    return torch.xlogy(teacher, teacher) - teacher * log_student
