import json
import random
import unicodedata
from itertools import pairwise

import numpy as np
import pytest

from mrc_ds.data.examples import Example, Kind, Reference
from mrc_ds.data.offsets import visible_span
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.data.windows.segments import merge_shortest, segment_cuts
from mrc_ds.data.windows.store import WindowStore, write_windows
from mrc_ds.data.windows.tokens import tokenizer_of
from mrc_ds.data.windows.windower import Windower, answer_tokens
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.settings.groups import SEGMENT_MARKS, AnswerSettings, HeadSettings, WindowSettings
from tests.support.files import read_json, shared
from tests.support.models import random_window
from tests.support.texts import PIECES

KINDS = ["bert", "roberta", "xlm-roberta"]  # WordPiece, BPE and SentencePiece
SETS = ["cmrc2018/train", "cmrc2018/dev", "cmrc2018/trial", "drcd/dev", "squad/dev-v1.1", "squad/dev-v2.0.half"]
SETS += [
    "squad/train-v2.0.cut",
    "cjrc/dev",
    "cjrc/train.sample",
    *(f"xquad/{x}" for x in ("en", "zh", "de", "es", "vi", "ar")),
]


@pytest.mark.parametrize(
    "segments",
    [
        ["北京是首都，", "人口很多。", "是吗？！", "是"],
        ["It is 3.14,", " or 1,000.", " Yes"],
        ["他说：“走吧。”", "（真的。）", "好"],
        ['He said "go."', ' "Why?"', " she asked"],
        ["1987，", "1988、1989"],
        ["نعم،", " لماذا؟", " क्यों।", " ok"],
        ["東京は首都で、", "人口が多い。", "大阪、", "京都もある"],
        ["宫崎骏的作品有《となりのトトロ》、《魔女の宅急便》，", "都很有名"],
        ["北京、上海、东京（とうきょう）都是人口很多的城市，", "但是不在一个国家"],
        ["เมืองนี้สร้างในปี พ.ศ. 2325 โดยกษัตริย์", " มีวัดต่าง ๆ", " และรถไฟ BTS มากมาย", " คนชอบมาเที่ยว"],
        ["ວຽງຈັນເປັນນະຄອນຫຼວງ", " ມີຄົນຫຼາຍ"],
        ["曼谷（กรุงเทพ มหานคร）是泰国的首都，", "人口很多"],
    ],
)
def test_where_a_passage_is_cut(segments):
    text = "".join(segments)
    assert [text[a:b] for a, b in pairwise([0, *segment_cuts(text, SEGMENT_MARKS), len(text)])] == segments


@pytest.mark.parametrize("name", [name for name in SETS if name.startswith(("cmrc", "drcd", "cjrc", "xquad"))])
def test_the_script_changes_nothing_for_chinese_or_for_text_with_spaces(name):
    for text in {example.context for example in read_files([shared(f"data/{name}.json.gz")], Use.TRANSLATE).examples}:
        assert segment_cuts(text, SEGMENT_MARKS).tolist() == segment_cuts(text, SEGMENT_MARKS, False).tolist(), text


def test_a_stored_model_keeps_the_cutting_that_it_was_trained_with(encoders, tmp_path):
    ModelSpec(HeadSettings(), WindowSettings(), AnswerSettings()).write(tmp_path, {})
    config, counts = read_json(tmp_path / "config.json"), []
    for _ in ("as stored now", "as stored before the script counted"):
        windower = Windower(encoders.tokenizer("bert"), ModelSpec.read(tmp_path).windows)
        counts += [len(window.segments) - 3 for window in windower.cut([Example("q", "何", "山は高く、川は長い")])]
        config["mrc_ds"]["windows"].pop("segment_by_script", None)
        (tmp_path / "config.json").write_text(json.dumps(config))
    assert counts == [2, 1]


def test_the_marks_are_a_setting_and_the_shortest_neighbours_merge():
    assert segment_cuts("a;b,c^d]", ";^]").tolist() == [2, 6, 8]
    assert merge_shortest(np.array([0, 10, 11, 13, 30, 31]), 3).tolist() == [0, 13, 30, 31]


@pytest.mark.parametrize("kind", KINDS)
def test_a_window_is_the_tokenizers_own_pair(encoders, kind):
    question, context = "Who wrote it?", "Nobody knows, they say. 北京。"
    (window,) = Windower(encoders.tokenizer(kind), WindowSettings()).cut([Example("q", question, context)])
    wanted = tokenizer_of(encoders(kind))(question, context, return_token_type_ids=True)
    assert (window.ids.tolist(), window.types.tolist()) == (wanted.input_ids, wanted.token_type_ids)
    assert window.segments[:3].tolist() == [0, 1, window.passage_start]
    starts = [window.char_starts[first - window.passage_start] for first in window.segments[2:-1]]
    assert starts == [0, context.index("they"), context.index("北")]  # whatever the tokenizer


@pytest.mark.parametrize("kind", KINDS)
def test_windows_hold_their_properties_on_random_text(encoders, kind):
    rng, tokenizer = random.Random(0), encoders.tokenizer(kind)
    specials = set(tokenizer.template.before + tokenizer.template.after)
    for _ in range(300):
        question, context = ("".join(rng.choices(PIECES, k=rng.randint(0, most))) for most in (40, 150))
        length = rng.randint(16, 70)
        spacing = rng.choice([{"doc_stride": rng.randint(0, 90)}, {"doc_step": rng.randint(1, 90)}])
        settings = WindowSettings(max_seq_length=length, max_segments=rng.randint(3, 12), **spacing)
        passage = tokenizer.tokenize([context])[context]
        windows = list(Windower(tokenizer, settings).cut([Example("q", question, context)]))

        room = len(windows[0].char_starts)
        step = min(spacing["doc_step"], room) if "doc_step" in spacing else room - min(spacing["doc_stride"], room // 2)
        covered = set()
        for number, window in enumerate(windows):
            inside = window.ids[window.passage_start : window.passage_start + len(window.char_starts)]
            assert inside.tolist() == passage.ids[number * step : number * step + room].tolist()
            assert not specials & set(inside.tolist())
            covered |= set(range(number * step, number * step + len(inside)))
            assert len(window.ids) <= length
            assert (window.segments[0], window.segments[1], window.segments[-1]) == (0, 1, len(window.ids))
            assert (np.diff(window.segments) > 0).all()
            assert len(window.segments) - 1 <= settings.max_segments
        assert covered == set(range(len(passage.ids)))
        for start, end in zip(passage.starts, passage.ends, strict=True):
            assert visible_span(context[start:end]) == (0, end - start)


@pytest.mark.parametrize("kind", KINDS)
def test_decomposed_text_gives_the_same_tokens_and_whole_letters(encoders, kind):
    composed = "un café à Hà Nội"
    decomposed = unicodedata.normalize("NFD", composed)
    tokens = encoders.tokenizer(kind).tokenize([composed, decomposed])
    pieces = [
        [unicodedata.normalize("NFC", text[a:b]) for a, b in zip(found.starts, found.ends, strict=True)]
        for text, found in tokens.items()
    ]
    assert tokens[composed].ids.tolist() == tokens[decomposed].ids.tolist()
    assert pieces[0] == pieces[1]


SMALL_SETS = ("cmrc2018/trial", "cjrc/train.sample", "xquad/")  # the others have the same layouts, and take minutes


@pytest.mark.parametrize(
    "name", [name if name.startswith(SMALL_SETS) else pytest.param(name, marks=pytest.mark.full) for name in SETS]
)
def test_every_answer_maps_back_from_its_labels(encoders, name):
    examples = read_files([shared(f"data/{name}.json.gz")], Use.TRAIN).examples
    for kind in KINDS:
        held, passages = set(), encoders.tokenizer(kind).tokenize(example.context for example in examples)
        for window in Windower(encoders.tokenizer(kind), WindowSettings()).cut(examples):
            example = examples[window.example]
            if window.kind != Kind.SPAN:
                assert (window.start, window.end) == (0, 0)
                continue
            held.add(window.example)
            first, last = window.start - window.passage_start, window.end - window.passage_start
            starts, ends = window.char_starts, window.char_ends
            tokens = (window.first_token + first, window.first_token + last)
            answer = next(span for span in example.spans if answer_tokens(passages[example.context], span) == tokens)
            # The labelled tokens cover the answer, but for characters that the tokenizer drops, and none is spare.
            before, after = example.context[answer.start : starts[first]], example.context[ends[last] : answer.end]
            assert not any(character.isalnum() for character in before + after), (kind, example.id)
            assert ends[first] > answer.start and starts[last] < answer.end, (kind, example.id)
        for index, example in enumerate(examples):
            if example.kind is Kind.SPAN and index not in held:  # only an answer longer than the overlap can be missed
                assert len(encoders.tokenizer(kind).token_ids([example.label.text])[example.label.text]) > 128


def test_a_window_that_holds_part_of_the_answer_points_at_cls(encoders):
    example = Example("q", "问", "一二三四五六七八九十" * 2, (Reference("一二三", 10),))
    windows = list(Windower(encoders.tokenizer("bert"), WindowSettings(max_seq_length=16, doc_stride=4)).cut([example]))
    assert [(window.start, window.end, window.kind) for window in windows] == [(0, 0, Kind.NONE), (5, 7, Kind.SPAN)]


def test_a_window_is_trained_on_the_first_reference_that_it_holds(encoders):
    references = Reference("不在", -1), Reference("二三", 1), Reference("五", 4), Reference("九十", 18)
    example = Example("q", "问", "一二三四五六七八九十" * 3, references)
    windows = Windower(encoders.tokenizer("bert"), WindowSettings(max_seq_length=16, doc_stride=0)).cut([example])
    wanted = [(4, 5, Kind.SPAN), (9, 10, Kind.SPAN), (0, 0, Kind.NONE)]
    assert [(window.start, window.end, window.kind) for window in windows] == wanted


def test_a_long_question_is_cut(encoders):
    for length, kept in ((512, 64), (40, 20)):
        (window,) = Windower(encoders.tokenizer("bert"), WindowSettings(max_seq_length=length)).cut(
            [Example("q", "问" * 900, "文")]
        )
        assert window.passage_start == kept + 2


def test_windows_come_back_from_arrow_as_they_went_in(tmp_path):
    rng = np.random.default_rng(0)
    windows = [random_window(rng, 5 + n % 9, ("en", "ja")[: n % 3]) for n in range(1005)]
    write_windows(tmp_path / "w.arrow", windows)
    store = WindowStore(tmp_path / "w.arrow")
    assert store.tokens.tolist() == [window.tokens for window in windows]
    for index, found in zip((1004, 0, 2), store.take([1004, 0, 2]), strict=True):
        for name in found.__slots__:
            np.testing.assert_equal(getattr(found, name), getattr(windows[index], name))
