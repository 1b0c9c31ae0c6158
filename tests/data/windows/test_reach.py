import numpy as np

from mrc_ds.data.examples import Example, Kind, Reference
from mrc_ds.data.windows.reach import Reach
from mrc_ds.data.windows.windower import Windower
from mrc_ds.settings.groups import WindowSettings
from tests.support.files import as_flags, quick_settings, write_lines

PASSAGE = "桥建于宋代，全长一百二十米。" * 8  # a character is a token


def test_an_answer_is_in_no_window_just_when_no_window_is_labelled_with_it(encoders):
    rng = np.random.default_rng(0)
    windower = Windower(encoders.tokenizer("bert"), WindowSettings(max_seq_length=32, doc_stride=4))
    examples = []
    for number in range(200):
        spans = rng.integers([0, 1], [90, 20], size=(rng.integers(1, 3), 2)).tolist()
        references = tuple(Reference(PASSAGE[start : start + length], start) for start, length in spans)
        examples.append(Example(str(number), "多长？", PASSAGE, references))
    held = {window.example for window in windower.cut(examples) if window.kind == Kind.SPAN}

    reach = Reach.of(examples, windower, 10)
    assert 20 < len(held) < 180
    assert reach.in_no_window == [example.id for number, example in enumerate(examples) if number not in held]
    assert reach.too_long == [e.id for e in examples if all(len(reference.text) > 10 for reference in e.references)]


def test_a_run_says_what_is_out_of_reach_before_it_trains(tiny, tmp_path, cli, caplog):
    answers = {"short": "宋代", "long": PASSAGE[:12], "wide": PASSAGE[:60]}
    rows = [{"id": id, "question": f"{id}？", "context": PASSAGE, "answer": text} for id, text in answers.items()]
    data = write_lines(tmp_path / "data.jsonl", rows)
    changes = {"train_file": data, "validation_file": data, "max_answer_length": 10, "max_steps": 1}
    cli("train", *as_flags(quick_settings(tiny, tmp_path / "run", **changes)))
    before_training = caplog.text.split("Step 1 ")[0]
    for name in ("the training set", "the set validation"):
        counted = "1 lie in no window (the first is that of wide), and 2 are longer than the 10 tokens"
        assert f"Of the 3 answers in {name}, {counted}" in before_training
