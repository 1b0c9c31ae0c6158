"""How large a model or a data file is, as far as that can be told without downloading it or cutting its windows."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from scipy import stats

from mrc_ds.data.examples import Example
from mrc_ds.data.words import UNSPACED
from mrc_ds.settings.groups import Settings
from mrc_ds.system.files import weight_files
from mrc_ds.system.hub import folder_if_here, size_on_hub

# The models that the shipped recipes name: millions of weights, and the megabytes to download.
_KNOWN_MODELS = {
    "google-bert/bert-base-multilingual-cased": (178, 720),
    "google-bert/bert-base-chinese": (102, 410),
    "google-bert/bert-base-uncased": (110, 440),
    "google/electra-base-discriminator": (110, 440),
    "hfl/chinese-macbert-base": (102, 410),
    "hfl/chinese-roberta-wwm-ext": (102, 410),
    "hfl/chinese-macbert-large": (326, 1310),
    "hfl/chinese-roberta-wwm-ext-large": (326, 1310),
    "nghuyong/ernie-3.0-xbase-zh": (296, 1190),
    "FacebookAI/xlm-roberta-large": (560, 2260),
    "facebook/m2m100_418M": (484, 1940),
    "deepset/roberta-base-squad2": (124, 500),
    "google/flan-t5-base": (248, 990),
    "Qwen/Qwen2.5-7B": (7620, 15200),
}
# The mean and the deviation of a passage's length in each public set, in multilingual BERT's tokens.
_PASSAGES = {
    "squad": (165, 80),
    "cmrc2018": (465, 175),
    "drcd": (450, 145),
    "cjrc": (565, 240),
    "xquad": (210, 105),
    "squad_ja_fr": (210, 105),
}
# The questions and megabytes of each file. Where we have had no copy, the size is scaled from its set's other files.
_KNOWN_FILES = {
    "train-v1.1.json": (87599, 30.3),
    "dev-v1.1.json": (10570, 4.9),
    "train-v2.0.json": (130319, 42.1),
    "dev-v2.0.json": (11873, 4.4),
    "cmrc2018_train.json": (10142, 7.4),
    "cmrc2018_dev.json": (3219, 3.3),
    "cmrc2018_trial.json": (1002, 0.8),
    "DRCD_training.json": (26936, 16),
    "DRCD_dev.json": (3524, 2.2),
    "DRCD_test.json": (3493, 2.2),
    "big_train_data.json": (40000, 24),
    "dev_ground_truth.json": (6000, 3.6),
    "test_ground_truth.json": (6000, 3.6),
}
_SMALL_FILE = 1190, 1.0  # each of XQuAD's, and at most each of the Japanese and French tests
_ONE_TOKEN_EACH = re.compile(
    rf"[{UNSPACED}\u3000-\u303f\uff00-\uffef]"
)  # scripts without spaces, and their punctuation
_CHARACTERS_IN_A_TOKEN = 4.6  # of any other text
_BESIDE_THE_PASSAGE = 18  # tokens of a window: a usual question and the separators


class ModelSize(NamedTuple):
    weights: float
    download: float  # in bytes; 0 if it is here
    is_estimate: bool = False


def model_size(name: str, revision: str | None) -> ModelSize | None:
    """None if it is neither here nor one that we know, and the Hub does not say."""
    if folder := folder_if_here(name, revision):
        return ModelSize(sum(map(_count_weights, weight_files(folder))), 0)
    if name in _KNOWN_MODELS:
        weights, download = _KNOWN_MODELS[name]
        return ModelSize(weights * 1e6, download * 1e6, is_estimate=True)
    size, counted = size_on_hub(name, revision) or (0, None)
    if not size and not counted:
        return None
    return ModelSize(counted or size / 4, size or 4 * (counted or 0), is_estimate=not size)  # a mirror may lack sizes


def _count_weights(file: Path) -> float:
    try:
        with safe_open(file, "numpy") as stored:
            return sum(math.prod(stored.get_slice(name).get_shape()) for name in stored.keys())  # noqa: SIM118
    except SafetensorError:  # a pickle, which is mostly in fp32
        return file.stat().st_size / 4


class SetSize(NamedTuple):
    questions: int
    passage_tokens: np.ndarray  # of the passage of each question, or of a sample of them
    size: float  # of its file, in bytes

    @classmethod
    def of(cls, examples: Sequence[Example], size: float) -> "SetSize":
        tokens = {context: _tokens_in(context) for context in {example.context for example in examples}}
        return cls(len(examples), np.array([tokens[example.context] for example in examples] or [0.0]), size)

    @classmethod
    def of_public_file(cls, path: Path) -> "SetSize":
        """`path` is where `download` will put it. The lengths of passages are close to log-normal."""
        (questions, megabytes), (mean, deviation) = (
            _KNOWN_FILES.get(path.name, _SMALL_FILE),
            _PASSAGES[path.parent.name],
        )
        spread = math.sqrt(math.log1p((deviation / mean) ** 2))
        lengths = stats.lognorm(spread, scale=mean * math.exp(-(spread**2) / 2)).ppf(np.linspace(0.005, 0.995, 100))
        return cls(questions, lengths, megabytes * 1e6)

    def windows(self, settings: Settings, *, answers_only: bool = False) -> tuple[float, float]:
        """About how many windows its questions give, and how many tokens those hold."""
        room = max(settings.max_seq_length - _BESIDE_THE_PASSAGE, settings.max_seq_length // 2)
        step = min(settings.doc_step, room) if settings.doc_step else room - min(settings.doc_stride, room // 2)
        lengths = self.passage_tokens.clip(1)
        counts = 1 + np.ceil((lengths - room).clip(0) / step)
        read = lengths + (counts - 1) * (room - step)  # neighbours share some tokens
        if answers_only:  # so many windows hold any one token
            counts, read = read / lengths, read / lengths * read / counts
        return self.questions * counts.mean(), self.questions * (read + counts * _BESIDE_THE_PASSAGE).mean()


def _tokens_in(text: str) -> float:
    unspaced = len(_ONE_TOKEN_EACH.findall(text))
    return unspaced + (len(text) - unspaced) / _CHARACTERS_IN_A_TOKEN
