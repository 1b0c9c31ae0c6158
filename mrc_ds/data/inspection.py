"""What a data set holds, what is wrong with it, and how it fits a model's windows."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from mrc_ds.data.examples import Example, Kind
from mrc_ds.data.reading.files import Reading
from mrc_ds.data.windows.reach import Reach
from mrc_ds.data.windows.segments import segment_cuts, segments_spanned
from mrc_ds.data.windows.tokens import TextTokenizer
from mrc_ds.data.windows.windower import Windower
from mrc_ds.settings.groups import WindowSettings


def _spread(values: Sequence[int]) -> dict[str, float]:
    if not len(values):
        return {}
    low, median, high, most = np.percentile(values, [0, 50, 95, 100], method="nearest").tolist()
    return {"min": low, "mean": round(float(np.mean(values)), 2), "median": median, "p95": high, "max": most}


def describe_data(reading: Reading, windows: WindowSettings) -> dict[str, Any]:
    examples = reading.examples
    passages = {example.context for example in examples}
    spans = [(example.context, part) for example in examples for part in example.parts]
    several = [len(example.parts) for example in examples if len(example.parts) > 1]
    kinds = Counter(example.kind for example in examples if example.label)
    cuts = cache(lambda context: segment_cuts(context, windows.segment_marks, windows.segment_by_script))
    inside = [segments_spanned(cuts(text), span.start, span.end) - 1 for text, span in spans]
    shares = 100 * np.bincount(np.minimum(inside, 2).astype(int), minlength=3) / max(len(spans), 1)
    return {
        "questions": len(examples),
        "passages": len(passages),
        "answers": {
            **{kind.name.lower(): kinds[kind] for kind in (Kind.SPAN, Kind.YES, Kind.NO)},
            "unanswerable": sum(example.references == () for example in examples),
            "unlabelled": sum(example.references is None for example in examples),
        },
        **({"answers_of_several_spans": {"count": len(several), "parts": _spread(several)}} if several else {}),
        "passage_characters": _spread([len(passage) for passage in passages]),
        "question_characters": _spread([len(example.question) for example in examples]),
        "answer_characters": _spread([len(span.text) for _, span in spans]),
        "segments_per_answer": dict(zip(("one", "two", "more"), shares.round(2).tolist(), strict=True)),
        "mended": dict(reading.mended),
        "bad_records": [str(record) for record in reading.bad],
    }


def describe_fit(
    examples: Sequence[Example], tokenizer: Any, settings: WindowSettings, max_answer_length: int
) -> dict[str, Any]:
    """`tokenizer` is the model's, from transformers."""
    ours = TextTokenizer.of(tokenizer)
    passages = ours.tokenize(example.context for example in examples)
    questions = ours.token_ids(example.question for example in examples)
    windower = Windower(ours, settings)
    counts = [
        len(windower.frames(questions[example.question], passages[example.context], settings.max_seq_length).spans)
        for example in examples
    ]
    lengths, outside, too_long, invisible = Reach.of(examples, windower, max_answer_length)
    ids = np.concatenate([np.zeros(0), *(tokens.ids for tokens in passages.values())])
    cut = windower.cut_questions(examples)
    return {
        "unknown_token_percent": round(100 * float((ids == tokenizer.unk_token_id).sum()) / max(len(ids), 1), 3),
        "windows": sum(counts),
        "windows_per_question": _spread(counts),
        "answer_tokens": _spread(list(lengths.values())),
        "questions_cut": sum(example.question in cut for example in examples),
        "answers_in_no_window": _finding(
            outside, _wider_windows(max((lengths[id] for id in outside), default=0), ours, settings)
        ),
        "answers_too_long": _finding(too_long, f"--max_answer_length {max(lengths.values(), default=0)}"),
        "answers_with_no_tokens": _finding(invisible, "choose a model whose tokenizer keeps these characters"),
    }


def _finding(ids: list[str], fix: str) -> dict[str, Any]:
    return {"count": len(ids), "first_ids": ids[:10], "fix": fix} if ids else {"count": 0}


def _wider_windows(answer: int, tokenizer: TextTokenizer, settings: WindowSettings) -> str:
    """Windows that overlap by one token less than an answer's length cannot miss it."""
    length = 2 * answer + settings.max_question_length + tokenizer.template.length
    if length <= settings.max_seq_length:
        return f"--doc_stride {answer - 1}"
    return f"--max_seq_length {length} --doc_stride {answer - 1}, or --doc_step 1 if the encoder reads fewer tokens"
