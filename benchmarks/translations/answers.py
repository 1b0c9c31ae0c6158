"""python -m benchmarks.translations.answers MODEL DATA OUTPUT [PART]: what carried answers give a `span` model.

It writes what `mrc-ds predict --translations en=… --xlrc_carry` would, for each language with the right English
passage, with a wrong one, and with none. To spare a CPU, a window that several of those share is encoded only once.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from benchmarks.translations.split import LANGUAGES
from mrc_ds import Reader
from mrc_ds.data.batches import Batch
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.data.reading.translations import join_translations
from mrc_ds.data.windows.windower import Window
from mrc_ds.modeling.inference import WindowList, read_logits
from mrc_ds.modeling.model import Model, ModelOutput
from mrc_ds.runs.tables import table
from mrc_ds.scoring.metrics import Scorer
from mrc_ds.scoring.results import judge
from mrc_ds.system.memory import reuse_freed_tensors


class Remembering:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.known: dict[bytes, tuple[Tensor, Tensor]] = {}

    def __call__(self, batch: Batch, with_middle: bool) -> ModelOutput:
        lengths = batch.windows.offsets.diff().tolist()
        windows = [
            Window(0, ids.numpy(), types.numpy(), np.array([0, len(ids)]))
            for ids, types in zip(batch.ids.split(lengths), batch.types.split(lengths), strict=True)
        ]
        if new := [window for window in windows if window.ids.tobytes() not in self.known]:
            output, sizes = self.model(self.model.pack(new), True), [len(window.ids) for window in new]
            for window, *parts in zip(new, output.logits.split(sizes), output.middle.split(sizes), strict=True):
                self.known[window.ids.tobytes()] = parts[0], parts[1]
        logits, middle = map(torch.cat, zip(*(self.known[window.ids.tobytes()] for window in windows), strict=True))
        return ModelOutput(logits, None, {}, {}, {}, torch.empty(0), middle)


def measure(reader: Reader, run: Remembering, data: Path, output: Path, part: str) -> str:
    sources = {"none": {}, "right": {"en": f"{data}/{part}.en.jsonl"}, "wrong": {"en": f"{data}/{part}.en.wrong.jsonl"}}
    rows, f1 = [], {}
    for language in LANGUAGES:
        cells, scorer = [], Scorer("mlqa", language)
        for name, files in list(sources.items())[: 1 if language == "en" else None]:
            examples = read_files([data / f"{part}.{language}.jsonl"], Use.VALIDATE).examples
            join_translations([examples], files)
            windows = WindowList(list(reader.windower.cut(examples, answer_translations=True)))
            ids = [example.id for example in examples]
            logits = read_logits(reader.model, windows, ids, device=reader.device, batch_size=16, run=run)
            assert logits is not None
            results = judge(examples, logits, replace(reader.spec.answers, xlrc_carry=bool(files)), scorer)
            results.save(output / f"{language}-{name}")
            f1[language, name] = 100 * np.array(scorer.scores(examples, results.predictions))[:, 1]
            cells.append("{exact_match:.1f} / {f1:.1f}".format_map(results.metrics))
        rows.append([language, *cells])

    # The four versions of a passage are resampled together, as they are not independent.
    english = read_files([data / f"{part}.en.jsonl"], Use.VALIDATE).examples
    passage, means = np.unique([example.context for example in english], return_inverse=True)[1], []
    for name in ("right", "wrong"):
        gains = np.mean([f1[language, name] - f1[language, "none"] for language in LANGUAGES[1:]], axis=0)
        low, high = stats.bootstrap(
            (np.bincount(passage, gains), np.bincount(passage)),
            lambda sums, counts, axis: sums.sum(axis) / counts.sum(axis),
            paired=True,
            method="percentile",
            rng=np.random.default_rng(0),
        ).confidence_interval
        means.append(f"{gains.mean():+.2f} ({low:+.2f} to {high:+.2f})")
    return table(["EM / F1", *sources], [*rows, ["mean F1 gained", "", *means]])


if __name__ == "__main__":
    model, data, output, *part = sys.argv[1:]
    reuse_freed_tensors()
    loaded = Reader.from_pretrained(model, device="cpu", xlrc_carry=True)
    print(measure(loaded, Remembering(loaded.model), Path(data), Path(output), part[0] if part else "test"))
