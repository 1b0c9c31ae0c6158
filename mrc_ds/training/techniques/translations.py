"""The loss on translations: where a translation has labels, the model is also trained to answer it. Ours.

A passage's translations get their labels from `mrc-ds align`, or are the labelled originals. Each then becomes a window
in its own right, with the head's usual loss. So the model learns to give the answers that `--xlrc_carry` later carries
over to the target language:

    mrc-ds train --xlrc_carry --train_file train.zh.json --train_translations en=train.en.labelled.json …
"""

from dataclasses import replace

import torch

from mrc_ds.data.batches import Batch
from mrc_ds.data.examples import Kind
from mrc_ds.data.windows.windower import Window
from mrc_ds.modeling.model import ModelOutput
from mrc_ds.settings.groups import Settings
from mrc_ds.training.techniques.contract import Technique, Tensors


class TranslationLoss(Technique):
    loss_terms = ("translation",)
    reads_translation_labels = True
    can_be_replayed = True

    @classmethod
    def is_switched_on(cls, settings: Settings) -> bool:
        return settings.xlrc_carry

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.answers_only = settings.answer_windows_only

    def windows(self, windows: list[Window]) -> list[Window]:
        """The labelled sources follow the target windows. Those of one target weigh as much together as it does."""
        further = []
        for window in windows:
            labelled = [source for source in window.sources if len(source.labels)]
            if self.answers_only and window.kind == Kind.SPAN:
                labelled = [source for source in labelled if source.labels[2] == Kind.SPAN]
            for source in labelled:
                own = Window(window.example, source.ids, source.types, source.segments, language=source.language)
                own.start, own.end, own.kind = source.labels.tolist()
                further.append(replace(own, weight=1 / len(labelled)))
        return [*windows, *further]

    def losses(self, output: ModelOutput, batch: Batch) -> Tensors:
        terms = torch.stack([term * output.weights.get(name, 1.0) for name, term in output.terms.items()])  # [terms, B]
        return {"translation": terms * batch.translation_weights}
