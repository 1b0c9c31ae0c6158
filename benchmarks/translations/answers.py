"""python -m benchmarks.translations.answers MODEL DATA OUTPUT TARGET[+SOURCE]...: a model's answers, with and without.

TARGET and SOURCE are files of `split.py`, as in `human.zh+human.en`. Each word's folder in OUTPUT gets what
`mrc-ds predict MODEL TARGET --translations LANGUAGE=SOURCE --xlrc_carry --metric mlqa` would write there. To spare a
CPU, a window that several of them share is encoded only once.
"""

from pathlib import Path

import fire
import numpy as np
import torch
from torch import Tensor

from mrc_ds import Reader
from mrc_ds.answering.prediction import predict, read_questions
from mrc_ds.data.batches import Batch, pack
from mrc_ds.data.windows.windower import Window
from mrc_ds.encoders.contract import Encoded, Encoder
from mrc_ds.settings.groups import MetricSettings, Precision
from mrc_ds.system.memory import reuse_freed_tensors


class Remembering(Encoder):
    """For a head that adds no embeddings."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.known: dict[bytes, tuple[Tensor, ...]] = {}

    def forward(self, batch: Batch, extra: Tensor | None = None, with_middle: bool = False) -> Encoded:
        lengths = batch.windows.offsets.diff().tolist()
        windows = [
            Window(0, ids.numpy(), types.numpy(), np.array([0, len(ids)]))
            for ids, types in zip(batch.ids.split(lengths), batch.types.split(lengths), strict=True)
        ]
        if new := {key: window for window in windows if (key := window.ids.tobytes()) not in self.known}:
            sizes = [len(window.ids) for window in new.values()]
            layers = (states.split(sizes) for states in self.encoder(pack(list(new.values())), None, True))
            self.known |= dict(zip(new, zip(*layers, strict=True), strict=True))
        return Encoded(*map(torch.cat, zip(*(self.known[window.ids.tobytes()] for window in windows), strict=True)))


def main(model: str, data: str, output: str, *jobs: str, precision: Precision = "fp32") -> None:
    reader = Reader.from_pretrained(model, device="cpu", precision=precision, xlrc_carry=True, batch_size=8)
    reader.model.encoder = Remembering(reader.model.encoder)
    for job in jobs:
        target, *sources = job.split("+")
        translations = {source.split(".")[1]: f"{data}/{source}.jsonl" for source in sources}
        questions = read_questions((f"{data}/{target}.jsonl",), translations, None)
        metric = MetricSettings(metric="mlqa", language=target.split(".")[1])
        print(job, "{exact_match:.1f} / {f1:.1f}".format_map(predict(reader, *questions, Path(output, job), metric)))


if __name__ == "__main__":
    reuse_freed_tensors()
    fire.Fire(main)
