"""What a technique may do to a run, whether it ships or is a user's."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol

from torch import Tensor

from mrc_ds.data.batches import Batch
from mrc_ds.data.examples import Example, Kind
from mrc_ds.data.windows.windower import Window
from mrc_ds.modeling.builder import ModelFolder
from mrc_ds.modeling.model import Model, ModelOutput
from mrc_ds.settings.groups import Settings
from mrc_ds.settings.schema import Group
from mrc_ds.system.errors import UserError

Tensors = dict[str, Tensor]


class Weights(Protocol):
    def __call__(self, as_read: bool = False) -> Tensors:
        """By their stored names, on rank 0. All ranks must call this in the same steps, as it may gather them.

        They are copies in fp32 on the CPU, of all but the encoder's frozen ones. `as_read` is fast enough for every
        step: it gives only those that train, as a pass reads them. Do not keep or change those.
        """


class Technique:
    """A way of training, of which each rank has its own instance. Override only what you use."""

    settings_group: ClassVar[type[Group]] = Group  # its settings, which become flags and recipe keys
    switch: ClassVar[tuple[str, float] | None] = None  # the setting that it cannot do without, and a usual value
    loss_terms: ClassVar[tuple[str, ...]] = ()  # the names of its losses, for the dashboard
    reads_offsets: ClassVar[bool] = False  # then the windows have their tokens' `char_starts` and `char_ends`
    reads_translations: ClassVar[bool] = False  # then `prepare` gets them, even if the model is given none
    reads_translation_labels: ClassVar[bool] = False  # then a window's sources come with their own labels
    learns_without_labels: ClassVar[bool] = False  # then it may be given --unlabelled_file; see `batch.labelled`
    passes_per_batch: ClassVar[int] = 1  # how many batches `passes` yields
    can_be_replayed: ClassVar[bool] = False  # by a CUDA graph: its part in a pass reads no value, and changes no state
    default_learning_rate: ClassVar[float | None] = None  # for a run that is given no --learning_rate
    folder: str | None = None  # its own in the run's folder, which `save` fills

    @classmethod
    def is_switched_on(cls, settings: Settings) -> bool:
        """Whether a run takes this technique even if --techniques does not name it. It is asked of those that ship."""
        return cls.switch is not None and getattr(settings.part(cls.settings_group), cls.switch[0]) is not None

    @classmethod
    def fingerprint(cls, settings: Settings) -> dict[str, Any]:
        """What stands for those of its settings that name files, so that these may move but not change. On rank 0."""
        return {}

    @classmethod
    def check_model(cls, name: str) -> None:
        """Refuses a model that one of its settings with the trait `models` names, before a chain's first stage."""

    @classmethod
    def answer_kinds(cls, settings: Settings) -> set[Kind]:
        """The kinds of answer that it teaches the model to give, besides those that the labels have. On rank 0."""
        return set()

    def __init__(self, settings: Settings) -> None:
        self.settings: Any = settings.part(self.settings_group)
        if self.switch and not self.is_switched_on(settings):
            raise UserError(f"{type(self).__name__} needs --{self.switch[0]}, such as {self.switch[1]}.")

    def prepare(self, read_examples: Callable[[], list[Example]]) -> None:
        """Work on the data, on all ranks, before each job trains. `window.example` counts in these questions.

        After this the technique must be picklable, as the trial of the fast paths takes a copy into another process.
        """

    def change_model(self, model: Model) -> None:
        """Adds or wraps modules, or freezes weights, before the model is fused and sharded.

        The encoder's own weights have only their shapes at this point. They are loaded afterwards, wherever they have
        been moved to.
        """

    def windows(self, windows: list[Window]) -> list[Window]:
        """The windows to train on in a pass, given those that the data has for it."""
        return windows

    def inputs(self, windows: Sequence[Window]) -> Tensors:
        """What joins `batch.inputs`, while the batch is loaded. A filler window has the `example` -1."""
        return {}

    def passes(self, model: Model, batch: Batch) -> Iterator[Batch]:
        """Owns a pass. Each batch that it yields has been run forward and backward by the time that it goes on.

        The loss is the mean of theirs. Gradients may be scaled, as fp16 needs.
        """
        yield batch

    def label_weights(self, batch: Batch) -> Tensor | None:
        """[B]: what the model's own losses, those on the labels, count for in each window. None leaves them whole."""
        return None

    def losses(self, output: ModelOutput, batch: Batch) -> Tensors:
        """Terms to add to the loss, each with the windows as its last dimension. Those of fillers count for nothing."""
        return {}

    def after_step(self, step: int, weights: Weights) -> None:
        """After each step that changed the weights, on all ranks."""

    def weights_to_validate(self) -> Tensors:
        """Weights that stand in for the trained ones of those names while the run validates. On rank 0."""
        return {}

    def state(self) -> Tensors:
        """What a checkpoint keeps. Rank 0's is stored."""
        return {}

    def load_state(self, state: Tensors) -> None:
        """Every rank is given what rank 0 stored, on the CPU. That may be nothing, if `state` gave nothing then."""

    def finish(self, weights: Tensors) -> Tensors:
        """The weights to save, on rank 0. Any that `change_model` added are then left out, so merge them here.

        The encoder's frozen ones are as the starting model stores them, in fp32. They may be larger than the host's
        memory, so change them in place.
        """
        return weights

    def save(self, folder: Path, weights: Tensors, start: ModelFolder, saved: ModelFolder) -> None:
        """Fills the new, empty `folder`, on rank 0, once the finished `weights` have been written as the model `saved`.

        `start` is the model from which the run began.
        """

    @classmethod
    def suits_a_graph(cls) -> bool:
        return cls.can_be_replayed and cls.passes is Technique.passes

    @classmethod
    def changes_saved_model(cls) -> bool:
        """Whether the saved model may answer differently from the one in training, or has files beside it."""
        return cls.change_model is not Technique.change_model or cls.finish is not Technique.finish or bool(cls.folder)
