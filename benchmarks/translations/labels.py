"""python -m benchmarks.translations.labels GOLD CARRIED LANGUAGE: the labels of `mrc-ds align`, scored as answers.

A question whose label was dropped scores 0.
"""

import sys

from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.scoring.metrics import Scorer

if __name__ == "__main__":
    gold, carried, language = sys.argv[1:]
    labels = {e.id: e.label.text for e in read_files([carried], Use.TRAIN).examples if e.label}
    print(Scorer("mlqa", language).metrics(read_files([gold], Use.SCORE).examples, labels))
