"""Which text of a passage becomes a question's label."""

import datetime
import gzip
import json

import openpyxl
import pytest

from mrc_ds import UserError
from mrc_ds.data.examples import Kind
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.data.reading.sets import read_questions
from mrc_ds.data.words import worst_cut
from mrc_ds.settings.groups import Settings
from tests.support.files import read_lines, shared, write_lines

HALF_LABELLED = "id,question,context,answer\nq1,When?,It opened in 1911.,1911\nq2,What?,It opened in 1911.,\n"


def labels(tmp_path, rows, **options):
    path = write_lines(tmp_path / "rows.jsonl", [{"question": "?"} | row for row in rows])
    return [example.label for example in read_files([path], Use.TRAIN, **options).examples]


def training_set(path, **settings):
    return read_questions(Settings(train_file=str(path), **settings), translations=False, translation_labels=False)


@pytest.mark.parametrize(
    ("marked", "start"),
    [
        ("Built in 1958, it has [5] doors.", None),
        ("Built in 1958, it has [5] doors.", 10),  # the part of a number is nearer
        ("It costs 12.5, 5,000 or [5].", None),
        ("1,200 or 3.200,5 or [200]", None),
        ("在１９５８年有[５]层", None),
        ("十五层中的[五]层", None),
        ("The diagnosis was [no] surprise.", None),
        ("The diagnosis was [no] surprise.", 3),
        ("Annette met [Ann]'s son.", None),
        ("éart [art]", 2),  # counted in bytes, the offset would point into the word
        ("25 kg, or [5\u00a0kg]", None),
        ("서울대학교는 [서울]에 있고, 서울 밖에는 없다.", None),
        ("It is made in [German]y.", None),
        ("It came on 5.3.[1987].", None),
        ("It came [5]th in 1958.", None),
        ("Built in 19[5]8, it has 5 doors.", 11),  # an offset that points at the answer is believed
    ],
)
def test_a_whole_word_or_number_comes_before_a_part_of_one(tmp_path, marked, start):
    before, answer, after = marked.replace("]", "[").split("[")
    row = {"context": before + answer + after, "answer": answer.replace("\u00a0", " "), "answer_start": start}
    assert labels(tmp_path, [row]) == [(answer, len(before))]


@pytest.mark.parametrize(
    ("context", "answer"), [("in 1958", "5"), ("12.5 m", "12"), ("1,200", "200"), ("21987", "1987.0")]
)
def test_a_part_of_a_number_is_no_answer(tmp_path, context, answer):
    for start in (None, 30):
        with pytest.raises(UserError, match="is not in its passage"):
            labels(tmp_path, [{"context": context, "answer": answer, "answer_start": start}])


@pytest.mark.parametrize(("written", "answer"), [("12.50", "12.5"), ("007", "7"), ("1,200", "1200.0"), ("５", "5")])
def test_a_number_that_a_spreadsheet_has_rewritten_is_found_by_its_value(tmp_path, written, answer):
    assert labels(tmp_path, [{"context": f"1957 or 12, not {written}.", "answer": answer}]) == [(written, 16)]


def test_offsets_without_a_text_must_not_cut_words_at_both_ends(tmp_path):
    def label(context):
        return labels(tmp_path, [{"context": context, "label": [[12, 20, "ANSWER"]]}])[0]

    assert label("It sails to Norhaven at nine.") == ("Norhaven", 12)
    assert label(" It sails to Norhaven at nine.") == ("Norhaven", 13)
    assert label("😀 sails to Norhaven at nine.") == ("Norhaven", 11)
    assert label("It sails\r\nto Norhaven at nine.") == ("Norhaven", 13)
    assert label("It sails to Norhavenport.") == ("Norhaven", 12)
    with pytest.raises(UserError, match='its offsets mark "o Norhav", which cuts words'):
        label("**It sails to Norhaven**")


def test_squad_without_its_offsets_gets_no_label_inside_a_word_that_people_marked_whole(tmp_path):
    examples = read_files([shared("data/squad/dev-v1.1.json.gz")], Use.TRAIN).examples
    examples = [
        example for example in examples if not worst_cut(example.context, example.label.start, example.label.end)
    ]
    rows = [{"context": example.context, "answer": example.label.text} for example in examples]
    inside = sum(
        row["context"][label.start - 1 : label.start + 1].isalnum() * (label.start > 0)
        or row["context"][label.end - 1 : label.end + 1].isalnum() * (label.end < len(row["context"]))
        for row, label in zip(rows, labels(tmp_path, rows), strict=True)
        if row["context"].isascii()
    )
    assert (len(rows) > 10_500, inside) == (True, 0)


def test_an_answer_may_be_its_offset_and_its_text():
    (example,) = read_files([shared("cases/offset-text-pairs.jsonl")], Use.TRAIN).examples
    assert (example.references, example.has_parts) == (((example.context[10:14], 10),), False)


def test_yes_and_no_are_no_spans_of_a_passage_that_happens_to_hold_them(tmp_path):
    context = "There was no effect, and yes, it was measured."
    rows = [{"context": context, "answer": word} for word in ("yes", "no")]
    assert labels(tmp_path, rows) == [("YES", -1), ("NO", -1)]
    questions = [
        {"id": "b1", "question": "?", "answers": "no", "is_impossible": "true"},
        {"id": "b2", "question": "?", "answers": [{"text": "no", "answer_start": 10}]},
    ]
    assert labels(tmp_path, [{"context": context, "qas": questions}]) == [("NO", -1), ("no", 10)]


def test_every_place_that_mrqa_has_detected_is_a_reference(tmp_path):
    question = {"qid": "q", "question": "?", "detected_answers": [{"text": "mill", "char_spans": [[2, 5], [10, 13]]}]}
    (tmp_path / "data").write_bytes(
        gzip.compress(json.dumps({"context": "a mill, a mill", "qas": [question]}).encode())
    )
    assert read_files([tmp_path / "data"], Use.TRAIN).examples[0].spans == [("mill", 2), ("mill", 10)]


def test_blank_cells_do_not_train_as_no_answer_unasked(tmp_path):
    (sheet := tmp_path / "sheet.csv").write_text(HALF_LABELLED)
    for settings in ({}, {"can_abstain": True}):
        with pytest.raises(UserError, match=r"(?s)question q2 \(line 3\).*--blank_is_no_answer.*--on_bad_record skip"):
            training_set(sheet, **settings)
    assert [example.kind for example in training_set(sheet, blank_is_no_answer=True).train] == [Kind.SPAN, Kind.NONE]
    skipping = training_set(sheet, on_bad_record="skip", can_abstain=True, validation_file=str(sheet))
    assert [[example.id for example in part] for part in (skipping.train, *skipping.validation.values())] == [
        ["q1"]
    ] * 2


@pytest.mark.parametrize(
    "blank", [{"answer": None}, {"answer": " ", "answer_start": 0}, {"answer_1": "", "answer_2": ""}, {"label": []}]
)
def test_a_blank_is_not_excused_by_another_question_that_has_no_answer(tmp_path, blank):
    rows = [{"context": "a mill"} | row for row in ({"answer": "mill"}, {"answer": "", "is_impossible": True}, blank)]
    with pytest.raises(UserError, match=r"the answer is blank for question 3 \(line 3\)\."):
        labels(tmp_path, rows)
    assert labels(tmp_path, rows, blank_is_no_answer=True) == [("mill", 2), None, None]


def test_blank_cells_are_predicted_and_converted_as_not_labelled_and_never_scored(tmp_path, cli):
    (sheet := tmp_path / "sheet.csv").write_text(HALF_LABELLED)
    assert [example.is_scored for example in read_files([sheet], Use.PREDICT).examples] == [True, False]
    with pytest.raises(UserError, match="q2"):
        read_files([sheet], Use.SCORE)
    cli("convert", sheet, "--output", tmp_path / "out.jsonl")
    assert ["answers" in row for row in read_lines(tmp_path / "out.jsonl")] == [True, False]


DAY = datetime.datetime(1987, 3, 5)
TYPED = [
    (5, '"$"#,##0_);[Red]\\("$"#,##0\\)', "$5"),
    (12.5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\)', "$12.50"),
    (7, "000", "007"),
    (0.12, "0%", "12%"),
    (1200, "#,##0", "1,200"),
    (2.675, "0.00", "2.68"),
    (1234.5, "#,##0.00\\ [$€-407]", "1.234,50 €"),
    (2.5, "General", "2,5"),
    (-5, '"$"#,##0', "-$5"),
    (-1200, "#,##0;[Red](#,##0)", "(1,200)"),
    (1200, "#,##0", "1 200"),
    (1500000, '0.0,,"M"', "1.5M"),
    (12000, "0.00E+00", "1.20E+04"),
    (1.5, "# ?/?", "1 1/2"),
    (1987, 'General"年"', "1987年"),
    (123456789012, "General", "123456789012"),
    (0.1 + 0.2, "General", "0.3"),
    (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
    (DAY, 'yyyy"年"m"月"d"日"', "1987年3月5日"),
    (DAY, "mm-dd-yy", "1987-03-05"),
    (DAY, "mm-dd-yy", "05.03.1987"),
    (DAY, "[$-409]dddd\\,\\ mmm\\ d;@", "Thursday, Mar 5"),
    (DAY, "yyyy-mm-dd h:mm:ss", "1987-03-05"),
    (DAY, "d-mmm-yy", "March 5, 1987"),
    (DAY.replace(day=1), "mmm-yy", "March 1987"),
    (datetime.time(14, 30), "h:mm AM/PM", "2:30 PM"),
    (datetime.timedelta(hours=30), "[h]:mm", "30:00"),
]


def typed_workbook(path, cells):
    book = openpyxl.Workbook()
    book.active.append(["question", "context", "answer"])
    for number, (value, code, typed) in enumerate(cells, 2):
        book.active.append(["?", f"Not 5, 7 or 12.5, but {typed}.", value])
        book.active.cell(number, 3).number_format = code
    book.save(path)
    return path


def test_a_workbook_gives_what_was_typed_into_it(tmp_path):
    examples = read_files([typed_workbook(tmp_path / "typed.xlsx", TYPED)], Use.TRAIN).examples
    assert [example.label for example in examples] == [(typed, 22) for *_, typed in TYPED]
