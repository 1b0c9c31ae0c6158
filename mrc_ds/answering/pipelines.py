"""`mrc_ds.pipeline`: the call, options and results of the question-answering pipeline in transformers 4.57.

Someone else's checkpoint is read and decoded as that pipeline did it. A model of ours answers as it does in `predict`,
and each option that is given takes the place of one of its settings.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mrc_ds.answering.reader import Reader, examples_of
from mrc_ds.data.examples import NOWHERE, Example
from mrc_ds.data.windows.tokens import TextTokenizer
from mrc_ds.data.windows.windower import Window, Windower
from mrc_ds.data.words import UNSPACED, whole_words
from mrc_ds.outputs.answer import Answer
from mrc_ds.settings.schema import Group, setting
from mrc_ds.system.errors import UserError, suggest

DEFAULT_MODEL = "distilbert/distilbert-base-cased-distilled-squad"
_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "auto": None}
# They tuned how the old pipeline loaded and fed its model, and changed no answer.
_WITHOUT_EFFECT = ("batch_size", "num_workers", "padding", "framework", "use_fast")
_UNSPACED = re.compile(f"[{UNSPACED}]")

_OLD_ANSWER_LENGTH, _OLD_QUESTION_LENGTH, _OLD_LENGTH, _OLD_STRIDE = 15, 64, 384, 128  # the old pipeline's defaults

Result = dict[str, Any]  # score, start, end and answer


class PipelineError(UserError, ValueError):
    """Code for the old pipeline catches ValueError."""


@dataclass(frozen=True, kw_only=True)
class Options(Group):
    """None stands for an option that nobody has set."""

    top_k: int = setting(1, "The most answers.", at_least=1)
    max_answer_len: int | None = setting(None, "The most tokens in an answer.", at_least=1)
    max_seq_len: int | None = setting(None, "Tokens in a window.", at_least=16)
    doc_stride: int | None = setting(None, "Tokens that windows share.", at_least=0)
    max_question_len: int | None = setting(None, "A question is cut to this.", at_least=1)
    handle_impossible_answer: bool | None = setting(None, "Rank the empty answer too.")
    align_to_words: bool | None = setting(None, "Widen answers to whole words.")

    def changed(self, given: Mapping[str, Any]) -> "Options":
        values = {"top_k" if name == "topk" else name: value for name, value in given.items() if value is not None}
        values = {name: value for name, value in values.items() if name not in _WITHOUT_EFFECT}
        for name in values.keys() - self.declared().keys():
            raise PipelineError(f"The pipeline has no option {name}.{suggest(name, self.declared())}")
        try:
            return replace(self, **values)
        except UserError as error:
            raise PipelineError(str(error).removeprefix("--")) from None


def pipeline(
    task: str | None = "question-answering",
    model: Any = None,
    *,
    tokenizer: Any = None,
    revision: str | None = None,
    device: Any = None,
    device_map: Any = None,
    dtype: Any = None,
    torch_dtype: Any = None,
    batch_size: int | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> "Pipeline":
    """`model` is any that `Reader` opens, or a loaded transformers model. `options` are each call's defaults."""
    if task not in (None, "question-answering"):
        raise PipelineError(f"mrc_ds.pipeline does question-answering only. For {task}, use transformers.pipeline.")
    defaults, model = Options().changed(options), model or DEFAULT_MODEL
    device = device_map if device is None and device_map != "auto" else device
    dtype = str(dtype or torch_dtype or "auto").removeprefix("torch.")
    loading: dict[str, Any] = {
        "device": ("cpu" if device < 0 else f"cuda:{device}") if isinstance(device, int) else device,
        "precision": _DTYPES.get(dtype, dtype),
        "batch_size": batch_size or 32,
        "trust_remote_code": trust_remote_code,
    }
    if not hasattr(model, "save_pretrained"):
        if tokenizer is not None and str(getattr(tokenizer, "name_or_path", tokenizer)) != str(model):
            raise PipelineError(f"The tokenizer comes from the model. Save yours in {model}, and leave out tokenizer=.")
        return Pipeline(Reader.from_pretrained(model, revision=revision, **loading), defaults)
    if not hasattr(tokenizer, "save_pretrained"):
        raise PipelineError("A loaded model needs its loaded tokenizer. Pass tokenizer=.")
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return Pipeline(Reader.from_pretrained(folder, **loading), defaults)


class Pipeline:
    task = "question-answering"

    def __init__(self, reader: Reader, defaults: Options | None = None) -> None:
        self.reader, self.defaults = reader, defaults or Options()

    def __call__(self, *inputs: Any, question: Any = None, context: Any = None, **options: Any) -> Any:
        """Takes `question` and `context`, as texts or lists; or one mapping of them, or any number.

        A list of one is given as its one item, both of the questions and of each one's answers.
        """
        inputs += tuple(options.pop(name) for name in ("X", "data") if name in options)
        chosen = self.defaults.changed(options)
        if len(inputs) == 2 and all(isinstance(text, str) for text in inputs):
            (question, context), inputs = inputs, ()
        if len(inputs) == 1 and isinstance(inputs[0], Iterable) and not isinstance(inputs[0], Mapping | str):
            if not isinstance(inputs[0], list | tuple):  # a generator or a data set, which may be endless
                return (self(item, **vars(chosen)) for item in inputs[0])
            inputs = tuple(inputs[0])
            question, context = [], []
        if not all(isinstance(item, Mapping) for item in inputs):
            raise PipelineError('Pass question= and context=, or mappings with the keys "question" and "context".')
        if inputs:
            question, context = ([item.get(key) for item in inputs] for key in ("question", "context"))
        return alone_if_one(
            [alone_if_one(own) for own in self.answers(self.examples(question, context, chosen), chosen)]
        )

    def examples(self, question: Any, context: Any, options: Options) -> list[Example]:
        """Refuses all that `answers` could not do."""
        length, longest = self._length(options), self.reader.max_length
        if longest and length > longest:
            raise PipelineError(f"max_seq_len is {length}, but this model reads at most {longest} tokens.")
        if (options.doc_stride or 0) > length:
            raise PipelineError(f"doc_stride is {options.doc_stride}, which is more than max_seq_len, {length}.")
        try:
            examples = examples_of(question, context)
        except UserError as error:
            raise PipelineError(str(error)) from None
        if not all(example.question and example.context for example in examples):
            raise PipelineError("The question and the context cannot be empty.")
        return examples

    def answers(self, examples: Sequence[Example], options: Options) -> list[list[Result]]:
        """Each question's results, the best first."""
        if not examples:
            return []
        if self.reader.spec.foreign:
            return self._as_the_old_pipeline(examples, options)
        ranked = self._reader_with(options).ranked(examples, options.top_k)
        return [_results(e.context, answers, options) for e, answers in zip(examples, ranked, strict=True)]

    def count_windows(self, example: Example, options: Options) -> int:
        if self.reader.spec.foreign:
            return sum(1 for _ in self._cut(0, example, options))
        return self._reader_with(options).count_windows([example])

    def _reader_with(self, options: Options) -> Reader:
        spec = self.reader.spec
        windows = replace(
            spec.windows,
            max_seq_length=self._length(options),
            max_question_length=options.max_question_len or spec.windows.max_question_length,
        )
        if options.doc_stride is not None:
            windows = replace(windows, doc_stride=options.doc_stride, doc_step=None)
        answers = replace(spec.answers, max_answer_length=options.max_answer_len or spec.answers.max_answer_length)
        if options.handle_impossible_answer is False:
            answers = replace(answers, min_confidence=0.0)
        abstains = spec.abstains if options.handle_impossible_answer is None else options.handle_impossible_answer
        return self.reader.with_spec(replace(spec, windows=windows, answers=answers, abstains=abstains))

    def _as_the_old_pipeline(self, examples: Sequence[Example], options: Options) -> list[list[Result]]:
        options = replace(options, align_to_words=options.align_to_words is not False)
        self._reader_with(options).cut_questions(examples)  # for its warning
        windows = [window for number, example in enumerate(examples) for window in self._cut(number, example, options)]
        logits = self.reader.read(windows, [example.id for example in examples])
        assert logits is not None
        found: list[dict[str, Result]] = [{} for _ in examples]  # by the answer's text
        impossible = [1.0] * len(examples)
        words = lru_cache(1)(partial(_Words, self.reader.windower.tokenizer))
        for window, spans in zip(windows, np.split(logits.spans, logits.window_offsets[1:-1]), strict=True):
            own, context = found[window.example], examples[window.example].context
            null, best = _best_spans(window, spans, options)
            impossible[window.example] = min(impossible[window.example], null)
            for score, start, end in best:
                start, end = words(context).around(start, end) if options.align_to_words else (start, end)
                new = {"score": 0.0, "start": start, "end": end, "answer": context[start:end]}
                own.setdefault(context[start:end].lower(), new)["score"] += score
        for own, score in zip(found, impossible, strict=True) if options.handle_impossible_answer else ():
            own[""] = {"score": score, "start": 0, "end": 0, "answer": ""}
        return [sorted(own.values(), key=lambda result: -result["score"])[: options.top_k] for own in found]

    def _length(self, options: Options) -> int:
        own = self.reader.spec.windows.max_seq_length
        return options.max_seq_len or (min(own, _OLD_LENGTH) if self.reader.spec.foreign else own)

    def _cut(self, number: int, example: Example, options: Options) -> Iterator[Window]:
        """Windows whose passage is stretched back to [CLS] with empty tokens, as its logits join the softmax."""
        tokenizer, length = self.reader.windower.tokenizer, self._length(options)
        asked = len(tokenizer.token_ids([example.question])[example.question])
        longest_question = options.max_question_len or _OLD_QUESTION_LENGTH
        room = length - tokenizer.template.length - min(asked, longest_question, length // 2)
        shared = min(length // 2, _OLD_STRIDE) if options.doc_stride is None else options.doc_stride
        settings = replace(
            self.reader.spec.windows,
            max_seq_length=length,
            max_question_length=longest_question,
            doc_step=max(room - shared, room // 8, 1),
        )
        for window in Windower(tokenizer, settings).cut([example]):
            starts, ends = (np.pad(side, (window.passage_start, 0)) for side in (window.char_starts, window.char_ends))
            yield replace(window, example=number, passage_start=0, char_starts=starts, char_ends=ends)


class _Words:
    """A passage's words as its tokenizer splits them."""

    def __init__(self, tokenizer: TextTokenizer, text: str) -> None:
        encoding = tokenizer.backend.encode(text, add_special_tokens=False)
        offsets = np.array(encoding.offsets)
        firsts = np.flatnonzero(np.diff(np.array(encoding.word_ids), prepend=-1))
        self.text, self.starts, self.ends = text, offsets[firsts, 0], np.maximum.reduceat(offsets[:, 1], firsts)

    def around(self, start: int, end: int) -> tuple[int, int]:
        """To some tokenizers a whole Chinese sentence is one word, so theirs count only in scripts with spaces."""
        first, last = np.searchsorted(self.starts, [start, end - 1], "right") - 1
        left, right = int(self.starts[max(first, 0)]), int(self.ends[last])
        narrow = whole_words(self.text, start, end)
        before = self.text[left:start].lstrip()  # SentencePiece counts the space before a word as its own
        return (
            narrow[0] if _UNSPACED.search(self.text, left, self.ends[first]) else start - len(before),
            narrow[1] if _UNSPACED.search(self.text, self.starts[last], right) else max(right, end),
        )


def _results(context: str, answers: list[Answer], options: Options) -> list[Result]:
    """Our answers in the pipeline's form, in which an answer with no place in the passage starts and ends at 0."""
    found: dict[tuple[int, str], Result] = {}  # spans that are widened to the same words become one
    for answer in answers:
        start, end, text = answer.start, answer.end, answer.text
        if start == NOWHERE:
            start = end = 0
        elif options.align_to_words:
            start, end = whole_words(context, start, end)
            text = context[start:end]
        new = {"score": 0.0, "start": start, "end": end, "answer": text}
        found.setdefault((start, text), new)["score"] += answer.probability
    return list(found.values())[: options.top_k]


def alone_if_one(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items


def _best_spans(window: Window, spans: np.ndarray, options: Options) -> tuple[float, list[tuple[float, int, int]]]:
    """The score of no answer, and the best spans' scores with their first and last characters.

    A score is the probability of the start times that of the end, each a softmax over [CLS] and the passage.
    """
    in_passage = np.maximum.accumulate(window.char_ends > 0)
    logits = np.where(in_passage[:, None], spans.astype(np.float64), -np.inf)
    logits[0] = spans[0]
    chances = np.exp(logits - np.logaddexp.reduce(logits))
    null = float(chances[0].prod())
    chances[window.char_ends == window.char_starts] = 0  # [CLS], and any blank
    longest = min(options.max_answer_len or _OLD_ANSWER_LENGTH, len(chances))
    scores = chances[:, :1] * sliding_window_view(np.pad(chances[:, 1], (0, longest - 1)), longest)  # [start, length]
    count = 2 * options.top_k + 10 if options.align_to_words else options.top_k  # widened spans merge
    best = [divmod(place, longest) for place in np.argsort(-scores, axis=None)[:count].tolist()]
    return null, [
        (float(scores[first, more]), int(window.char_starts[first]), int(window.char_ends[first + more]))
        for first, more in best
        if scores[first, more] > 0
    ]
