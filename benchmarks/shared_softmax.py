"""One softmax over a question's right window and a wrong one (Clark and Gardner 2018; Wang et al. 2019).

It does not ship: `benchmarks.collection` holds it against `--negatives`.
"""

from collections.abc import Callable, Sequence

import torch

from mrc_ds import Reader, Settings
from mrc_ds.data.batches import Batch
from mrc_ds.data.examples import Example, Kind
from mrc_ds.data.windows.windower import Window
from mrc_ds.modeling.model import ModelOutput
from mrc_ds.search.negatives import wrong_passages
from mrc_ds.training.techniques.contract import Technique, Tensors


class SharedSoftmax(Technique):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.start = str(settings.model_name_or_path)
        self.wrong: dict[int, Window] = {}

    def prepare(self, read_examples: Callable[[], list[Example]]) -> None:
        examples = read_examples()
        numbers, wrong = {own.id: n for n, own in enumerate(examples)}, wrong_passages(examples, 1)
        for window in Reader.from_pretrained(self.start).windower.cut(wrong):
            window.example = numbers[wrong[window.example].id.rpartition(":")[0]]
            self.wrong.setdefault(window.example, window)

    def windows(self, windows: list[Window]) -> list[Window]:
        asked = dict.fromkeys(window.example for window in windows if window.kind == Kind.SPAN)
        return [*windows, *(self.wrong[number] for number in asked if number in self.wrong)]

    def inputs(self, windows: Sequence[Window]) -> Tensors:
        return {"question": torch.tensor([window.example for window in windows])}

    def label_weights(self, batch: Batch) -> torch.Tensor:
        return torch.zeros_like(batch.weights)

    def losses(self, output: ModelOutput, batch: Batch) -> Tensors:
        logits, question = batch.targets.pad(output.logits.float(), -1e9), batch.inputs["question"]
        is_other = (question[:, None] != question)[..., None]
        totals = logits.logsumexp(1)[None].masked_fill(is_other, -1e9).logsumexp(1)
        right = logits.gather(1, batch.span_labels[:, None].long())[:, 0]
        return {"shared": (totals - right).mean(1) * (batch.kinds == Kind.SPAN)}
