import csv
import gzip
import io
import json
import unicodedata

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mrc_ds import UserError
from mrc_ds.data.examples import Example, Kind
from mrc_ds.data.reading.files import Use, read_files, read_rows, require_some_answer
from tests.support.files import read_json, read_lines, shared

CONTEXT = '圖書館建於1987年，位於河西路。\n2004年遷到東門，東門外有"書市", 藏書12,000冊。'
ROWS = [("1", "建於哪一年？", "1987", 5), ("2", "哪裡有書市？", "東門", 28), ("3", "門票多少錢？", "", None)]
WANTED = [(id, question, CONTEXT, (text, start) if text else None) for id, question, text, start in ROWS]


def read(tmp_path, content, use=Use.TRAIN, **options):
    """The name says nothing of the format."""
    if not isinstance(content, bytes):
        content = (content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)).encode()
    (tmp_path / "file").write_bytes(content)
    return read_files([tmp_path / "file"], use, **options)


def seen(reading):
    return [(example.id, example.question, example.context, example.label) for example in reading.examples]


def flat_rows():
    return [
        {
            "id": id,
            "question": q,
            "context": CONTEXT,
            "answers": {"text": [a] * bool(a), "answer_start": [at] * bool(a)},
        }
        for id, q, a, at in ROWS
    ]


def table(header=("id", "question", "context", "answer", "answer_start"), rows=None, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *(rows or [(id, q, CONTEXT, a, at) for id, q, a, at in ROWS])])
    return text.getvalue()


def parquet():
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(flat_rows()), sink)
    return sink.getvalue()


def squad(start=lambda at: at, text=lambda a: a, id=lambda id: id):
    qas = [
        {"id": id(i), "question": q, "answers": [{"text": text(a), "answer_start": start(at)}] if a else []}
        for i, q, a, at in ROWS
    ]
    return {"data": [{"paragraphs": [{"context": CONTEXT, "qas": qas}]}]}


def spans(answer, start):
    return [{"start": start, "end": start + len(answer), "labels": ["Answer"]}] if answer else []


def label_studio(key):
    return [
        {
            "id": int(id),
            "data": {"text": CONTEXT, "question": q},
            key: [{"result": [{"value": v} for v in spans(a, at)]}],
        }
        for id, q, a, at in ROWS
    ]


def workbook(rows=None, change=lambda book: None):
    book, sink = openpyxl.Workbook(), io.BytesIO()
    cells = [(int(id), q, CONTEXT, int(a) if a.isdigit() else a, at) for id, q, a, at in ROWS]
    for row in rows or [("id", "question", "context", "answer", "answer_start"), *cells]:
        book.active.append(row)
    change(book)
    book.save(sink)
    return sink.getvalue()


def flattened(show):
    rows = [(id, q, CONTEXT, show([a] * bool(a)), show([at] * bool(a))) for id, q, a, at in ROWS]
    return table(("id", "question", "context", "answers.text", "answers.answer_start"), rows)


def prodigy(**changes):
    return [
        {"id": id, "text": CONTEXT, "question": q, "spans": spans(a, at), "answer": "accept"} | changes
        for id, q, a, at in ROWS
    ]


JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in flat_rows())
FILES = {
    "squad": squad(),
    "json lines": JSON_LINES,
    "json lines, blank lines and crlf": "\n" + JSON_LINES.replace("\n", "\r\n\r\n"),
    "a json list": flat_rows(),
    "gzip": gzip.compress(JSON_LINES.encode(), mtime=0),
    "parquet": parquet(),
    "csv": table(),
    "tsv": table(delimiter="\t"),
    "semicolons under a title": "標註表\n\n" + table(delimiter=";") + ";;;;\n",
    "other column names": table(("QID", " Query ", "Passage", "Answer Text", "Start")),
    "chinese column names": table(("編號", "問題", "文章", "答案", "答案位置")),
    "offsets as decimals": table(rows=[(f"{id}.0", q, CONTEXT, a, at and f"{at}.0") for id, q, a, at in ROWS]),
    "the answers object in a cell": table(
        ("id", "question", "context", "answers"), [row.values() for row in flat_rows()]
    ),
    "byte-order mark": table().encode("utf-8-sig"),
    "utf-16": table(delimiter="\t").encode("utf-16"),
    "gb18030": table().encode("gb18030"),
    "big5": table().encode("big5"),
    "json in big5": JSON_LINES.encode("big5"),
    "numbers as ids and answers": squad(id=int, text=lambda a: int(a) if a.isdigit() else a),
    "a whole number as a decimal": squad(text=lambda a: float(a) if a.isdigit() else a),
    "offsets with exponents": squad(start=lambda at: f"{at:.2E}"),
    "offsets as strings": squad(start=str),
    "offsets in bytes": squad(start=lambda at: len(CONTEXT[:at].encode())),
    "offsets that count carriage returns": squad(start=lambda at: at + CONTEXT[:at].count("\n")),
    "spaces around answers": squad(text=lambda a: f" {a}\u3000"),
    "zero-width characters in answers": squad(text=lambda a: f"\u200b{a[0]}\u200d{a[1:]}"),
    "label studio": label_studio("annotations"),
    "label studio csv, with a tag and a field of its own": table(
        ("id", "annotation_id", "question", "text", "source", "evidence"),
        [(id, 9, q, CONTEXT, "web", json.dumps(spans(a, at)) if a else "") for id, q, a, at in ROWS],
    ),
    "label studio json_min, typed": [
        {"id": id, "annotation_id": 9, "text": CONTEXT, "question": q, "answer": a or "Unanswerable", "start": at}
        for id, q, a, at in ROWS
    ],
    "haystack csv": table(
        ("answer_id", "question_id", "text", "answer_start", "answer_category", "question", "context"),
        [(7, id, a, at, "SHORT" if a else "NOT_GIVEN", q, CONTEXT) for id, q, a, at in ROWS],
    ),
    "klue": [
        {"guid": id, "question": q, "context": CONTEXT, "is_impossible": not a}
        | {"answers": {"text": [a or "圖書館"], "answer_start": [at or 0]}}
        for id, q, a, at in ROWS
    ],
    "doccano": [
        {"id": int(id), "text": CONTEXT, "question": q, "label": [[at, at + len(a), "ANSWER"]] if a else []}
        for id, q, a, at in ROWS
    ],
    "doccano with relations": [
        {"id": id, "text": CONTEXT, "question": q, "relations": [], "Comments": []}
        | {"entities": [{"label": "ANSWER", "start_offset": at, "end_offset": at + len(a)}] if a else []}
        for id, q, a, at in ROWS
    ],
    "doccano as a table": table(
        ("id", "question", "text", "label"),
        [(id, q, CONTEXT, [[at, at + len(a), "ANSWER"]] if a else []) for id, q, a, at in ROWS],
    ),
    "empty rows, as pandas hands them on": [*flat_rows(), dict.fromkeys(flat_rows()[0]), {}],
    "prodigy": prodigy(),
    "prodigy, retyped": prodigy(answer=" Accept"),
    "pandas with its keys in another order": {
        name: dict(reversed(cells.items())) for name, cells in pd.DataFrame(flat_rows()).to_dict().items()
    },
    "lists in cells, from python": flattened(repr),
    "lists in cells, from json": flattened(json.dumps),
    **{
        f"pandas by {orient}": pd.DataFrame(flat_rows()).to_json(orient=orient)
        for orient in ("columns", "index", "split", "table")
    },
    "an object of lists": pd.DataFrame(flat_rows()).to_dict("list"),
    "xlsx": workbook(),
    "xlsx with a merged passage": workbook(change=lambda book: book.active.merge_cells("C2:C4")),
    "xlsx under a title, after a sheet of notes": workbook(
        change=lambda book: (book.active.insert_rows(1, 2), book.create_sheet("notes", 0).append(["read me"]))
    ),
    "old label studio": label_studio("completions"),
    "label studio json_min": [
        {"id": int(id), "annotation_id": 9, "text": CONTEXT, "question": q, **({"answer": spans(a, at)} if a else {})}
        for id, q, a, at in ROWS
    ],
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_as_really_saved_gives_the_clean_result(tmp_path, kind):
    assert seen(read(tmp_path, FILES[kind], blank_is_no_answer=True)) == WANTED


def test_convert_writes_what_was_read_and_reads_it_again(tmp_path, cli):
    (tmp_path / "in.csv").write_bytes(FILES["gb18030"])
    cli("convert", tmp_path / "in.csv", "--output", tmp_path / "out.jsonl", "--can_abstain")
    assert read_lines(tmp_path / "out.jsonl") == flat_rows()
    assert "also the input" in cli("convert", tmp_path / "out.jsonl", "--output", tmp_path / "out.jsonl", status=2)
    cli("convert", f"{tmp_path}/in.csv,{tmp_path}/out.jsonl", "--output", tmp_path / "both.jsonl")
    assert [row["id"] for row in read_lines(tmp_path / "both.jsonl")] == [
        "1",
        "2",
        "3",
        *(f"out.jsonl:{n}" for n in "123"),
    ]


@pytest.mark.parametrize(
    ("context", "answer", "start", "wanted"),
    [
        ("😀😀ab ab", "ab", 4, ("ab", 2)),  # UTF-16 explains the first, though the second is nearer
        ("ab ab ab", "ab", 5, ("ab", 6)),
        ("ab ab ab", "ab", None, ("ab", 0)),
        ("   ab ab", "ab", 0, ("ab", 3)),
        (unicodedata.normalize("NFD", "le café du café"), "café", 11, (unicodedata.normalize("NFD", "café"), 12)),
        ("le café", unicodedata.normalize("NFD", "café"), None, ("café", 3)),
        ("a\ufeffb c\r\nd", "ab c\nd", 0, ("a\ufeffb c\r\nd", 0)),
        ("NO is a gas", "NO", 0, ("NO", 0)),
        ("NO is a gas", "NO", -1, ("NO", -1)),
        ("It is known.", "no", None, ("NO", -1)),
        ("half \ud83d an emoji", "emoji", 10, ("emoji", 10)),
    ],
)
def test_answers_are_located(tmp_path, context, answer, start, wanted):
    row = {"question": "?", "context": context, "answer": answer, "answer_start": start}
    assert read(tmp_path, json.dumps(row)).examples[0].label == wanted


def test_an_mrqa_span_must_be_its_text(tmp_path):
    def label(text, span):
        question = {"qid": "q", "question": "?", "detected_answers": [{"text": text, "char_spans": [span]}]}
        return read(tmp_path, {"context": "It leaves Birch Quay at noon.", "qas": [question]}).examples[0].label

    assert label("the birch quay", [10, 19]) == label("Birch Quay", [11, 20]) == ("Birch Quay", 10)
    with pytest.raises(UserError, match='"Alder Quay" is not in its passage'):
        label("Alder Quay", [10, 19])


def test_old_label_studio_counts_utf16(tmp_path):
    task = {
        "data": {"text": "😀𠮷野茶社", "question": "?"},
        "completions": [{"result": [{"value": {"start": 5, "end": 7}}]}],
    }
    assert read(tmp_path, [task]).examples[0].label == ("茶社", 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no question"),
        ('{"data": []}', "holds no question"),
        ('{"question": "q", "context": "c"}', "has no answers"),
        (JSON_LINES + '{"id": 4, "question": ', "line 4.*cut short"),
        ("a,b\n1,2\n", "header names a question and a context"),
        ('question,context,answer\nq,"open,a\n', "line 2.*Close each quoted cell"),
        ("question,context,answer\nq,one, two,two\n", "line 2.*more cells than the header"),
        ("question,context,answer,answer\nq,c,c,c\n", "two columns are called answer"),
        ("question,context,answer\nq,c,c\nq2,,c\n", "line 3.*the passage is empty"),
        ("question,context,answer,start\nq,c,c,0\nq2,c,c,soon\n", "line 3.*'soon' is not a whole number"),
        (JSON_LINES + '{"context": "c", "answer": "c"}', "line 4.*no question field"),
        (JSON_LINES + '{"question": "q", "context": "c"}', "line 4.*has not been labelled"),
        (JSON_LINES + '{"question": "q", "context": ["c"], "answer": "c"}', "line 4.*the passage is a list"),
        (JSON_LINES + "7", "line 4.*not an object"),
        (b"PK\x03\x04sheet", "Save the sheet as CSV"),
        ("a,b\n1,2\n", "Its columns are 'a', 'b'. Name yours with --columns"),
        ('{"Frage": "q", "Text": "c"}', "Its columns are 'Frage', 'Text'. Name yours with --columns"),
        ("question,context,gold\nq,c,c\n", "has no answers.*'gold'. Name yours with --columns"),
        (workbook([("a", "b")]), "no sheet whose header.*'a', 'b'.*--columns"),
        (workbook(change=lambda book: book.copy_worksheet(book.active)), "several sheets"),
        (workbook([("question", "context", "answer"), ("q", "c", "=B2")]), "C2.*no stored result"),
        ("```json\n" + JSON_LINES + "```", "not valid JSON.*Delete what is above line 2"),
        (prodigy(answer="reject"), "item 1.*chose to reject"),
        (prodigy(user_input="東門"), "item 3.*`user_input` is filled in"),
        (parquet()[:-40], "not a whole Parquet file"),
        (gzip.compress(JSON_LINES.encode(), mtime=0)[:-20], "cannot be read"),
        ('{"format_version": 2, "translation": {}, "data": []}', "Upgrade mrc-ds"),
        ('{"format_version": 2, "alignment": {}, "data": []}', "Upgrade mrc-ds"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else type(value).__name__,
)
def test_bad_input_is_named(tmp_path, content, message):
    with pytest.raises(UserError, match=f"file.*{message}"):
        read(tmp_path, content)


def annotated(*values):
    return {"data": {"question": "q", "text": "a mill"}, "annotations": [{"result": [{"value": v} for v in values]}]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"answer": "mill", "is_impossible": True}, "it has an answer, but `is_impossible` is true"),
        ({"answer": "mill", "answerable": "0"}, "it has an answer, but `answerable` is 0"),
        ({"answer": "mill", "is_impossible": "perhaps"}, "neither true nor false"),
        ({"answer": "mill", "answer_category": "NOT_GIVEN"}, "`answer_category` is NOT_GIVEN"),
        ({"answers": [], "is_impossible": False}, "its answer is empty, but `is_impossible` is false"),
        ({"answer": "", "answer_start": 2}, "its answer is empty, but has the offset 2"),
        ({"answers": [], "answer": "mill"}, "`answer` is not"),
        ({"answer": None, "yes_no_answer": "YES"}, "--columns answer=yes_no_answer"),
        ({"answer": "", "spans": [{"start": 2, "end": 6}]}, "`spans` is not"),
        ({"answers": [[2, 6]]}, "an answer is a list of numbers"),
        ({"annotation_id": 3, "typed": "mill"}, "--columns answer=typed"),
        ({"answers": ["a", "mill"], "answer_parts": "2 1"}, "`answer_parts` is 2 1, but it lists 2 spans"),
        ({"label": [[2, 60, "A"]]}, "lies outside its passage"),
        (annotated({"rating": 4}), "its annotation is no span, text, yes or no"),
        (annotated({"choices": ["Hard"]}), "its annotation is no span, text, yes or no"),
        (annotated({"start": 2, "end": 6}, {"choices": ["No answer"]}), "also the choice that says it has none"),
    ],
)
def test_a_row_that_is_not_understood_is_bad_and_never_unanswerable(tmp_path, fields, cause):
    rows = [{"question": "q", "context": "a mill"} | labels for labels in ({"answer": "mill"}, fields)]
    reading = read(tmp_path, rows, Use.VALIDATE, on_bad_record="skip")
    assert [example.references for example in reading.examples] == [(("mill", 2),), None]
    assert Example.from_row(reading.examples[1].to_row()).is_scored
    assert [cause in record.cause for record in reading.bad] == [True]
    assert len(read(tmp_path, rows, Use.TRANSLATE).examples) == 2


@pytest.mark.parametrize(
    ("fields", "references"),
    [
        ({"answers": [], "is_impossible": True, "plausible_answers": [{"text": "mill"}]}, []),
        ({"answer": "", "answer_start": -1, "answer_type": "none", "comment": "mill"}, []),
        ({"answer": "[1]"}, [("[1]", 7)]),
        ({"answer": "['a' 'mill']", "answer_start": "[0 2]"}, [("a", 0), ("mill", 2)]),
        ({"answers": "{'text': array(['mill'], dtype=object), 'answer_start': array([2])}"}, [("mill", 2)]),
        ({"answers": [[{"text": "mill", "answer_start": 2}]]}, [("mill", 2)]),
        ({"annotation_id": 3, "answer": "Yes"}, [("YES", -1)]),
        ({"annotation_id": 3, "answer": {"text": ["a", "mill"]}}, [("a", 0), ("mill", 2)]),
        (annotated({"choices": ["Unanswerable"]}), []),
        (annotated({"choices": ["Hard"]}, {"start": 2, "end": 6}), [("mill", 2)]),
    ],
)
def test_fields_that_agree_are_read(tmp_path, fields, references):
    rows = [{"question": "q", "context": "a mill [1]"} | labels for labels in ({"answer": "mill"}, fields)]
    assert list(read(tmp_path, rows).examples[1].references) == references


def test_a_training_set_needs_some_answer(tmp_path):
    rows = [{"question": "q", "context": "c", "is_impossible": True}]
    with pytest.raises(UserError, match=r"None of the 1 questions in t\.json has an answer"):
        require_some_answer(read(tmp_path, rows).examples, "t.json")
    require_some_answer(read(tmp_path, [*rows, {"question": "q", "context": "c", "answer": "YES"}]).examples, "t.json")


def test_columns_names_the_fields_and_standard_files_are_still_read(tmp_path, caplog):
    columns = {"id": "Nr.", "question": "Frage", "context": "review", "answer": "text", "answer_start": "wo"}
    header = (*columns.values(), "answer", "context")  # the last two are something else
    cells = [(id, q, CONTEXT, a, at, "圖書館", "x") for id, q, a, at in ROWS]
    rows = [dict(zip(header, row, strict=True)) for row in cells]
    own = table(header, cells), workbook([header, *cells]), rows, pd.DataFrame(rows).to_json()
    for content in (*own, table(), squad(), table(("id", "question", "text", "answer", "start"))):
        assert seen(read(tmp_path, content, columns=columns, blank_is_no_answer=True)) == WANTED
    assert seen(read_rows(rows, "rows", Use.TRAIN, "error", columns, blank_is_no_answer=True)) == WANTED
    assert "which --columns names" not in caplog.text
    read(tmp_path, own[0], columns=columns | {"id": "Nummer"}, blank_is_no_answer=True)
    assert "no column 'Nummer', which --columns names" in caplog.text
    with pytest.raises(UserError, match=r"'Frage'.*Check the names in --columns: 'Fraeg'"):
        read(tmp_path, own[0], columns={"question": "Fraeg"})
    with pytest.raises(UserError, match="Did you mean context"):
        read(tmp_path, own[0], columns={"contxt": "review"})


def test_encoding_overrides_detection(tmp_path):
    content = "question,context,answer\nГде?,У реки,реки\n".encode("koi8-r")
    assert read(tmp_path, content, encoding="koi8-r").examples[0].label == ("реки", 2)
    with pytest.raises(UserError, match=r"not valid utf-8.*--encoding"):
        read(tmp_path, content, encoding="utf-8")


def test_a_test_file_needs_no_answers(tmp_path):
    for content in (
        "question,context\nq,c\n",
        "question,context,answer\nq,c,\n",
        [{"question": "q", "context": "c", "answers": []}],
    ):
        assert read(tmp_path, content, Use.PREDICT).examples[0].references is None


def test_the_shared_cases(cli, tmp_path):
    lists = (read_json(shared(f"cases/expected{part}.json")) for part in ("", "-more", "-labels"))
    cases = {name: case for listed in lists for name, case in listed.items()}
    assert len(cases) >= 29
    for name, case in cases.items():
        command = "convert", shared(f"cases/{name}"), "--output", tmp_path / "out.jsonl"
        if "error_names" in case:
            message = cli(*command, status=2)
            assert all(word in message for word in [name, *case["error_names"]])
            continue
        cli(*command)
        found = {
            row["id"]: [*row["answers"]["text"][:1], *row["answers"]["answer_start"][:1]]
            for row in read_lines(tmp_path / "out.jsonl")
        }
        assert found == {id: answer or [] for id, answer in case["answers"].items()}, name


@pytest.mark.parametrize(
    ("name", "questions", "mends"),
    [
        ("cmrc2018/train", 10142, {"offset counted UTF-16 units": 21}),
        (
            "cmrc2018/dev",
            3219,
            {"offset counted UTF-16 units": 7, "further answer not in the passage: kept for scoring": 193},
        ),
        ("cmrc2018/dev.original-format", 3219, {}),
        ("cmrc2018/trial", 1002, {"offset counted UTF-16 units": 5, "empty question: kept": 2}),
        ("drcd/dev", 3524, {}),
        ("squad/dev-v1.1", 10570, {}),
        ("squad/dev-v2.0.half", 6078, {}),
        ("squad/train-v2.0.cut", 4719, {}),
        ("cjrc/dev", 6000, {}),
        ("cjrc/train.sample", 275, {}),
        *((f"xquad/{language}", 1190, {}) for language in ("en", "zh", "de", "es", "vi", "ar")),
    ],
)
def test_the_public_sets_load_with_the_defaults(name, questions, mends):
    reading = read_files([shared(f"data/{name}.json.gz")], Use.TRAIN)
    assert len(reading.examples) == questions
    assert {mend: reading.mended[mend] for mend in mends} == mends
    spans = [(example, example.label) for example in reading.examples if example.kind is Kind.SPAN]
    assert all(example.context[label.start : label.end] == label.text for example, label in spans)
    if name == "squad/dev-v2.0.half":
        assert questions - len(spans) == 3168
    assert ({example.kind for example in reading.examples} == set(Kind)) == name.startswith("cjrc")


def test_a_misspelt_column_is_refused_where_another_would_be_read_in_its_place(tmp_path):
    (tmp_path / "d.csv").write_text("question,text,review,answer\nWho?,Not this one.,It is one.,one")
    with pytest.raises(UserError, match=r"no column 'reveiw'.*Did you mean review"):
        read_files([tmp_path / "d.csv"], Use.TRAIN, columns={"context": "reveiw"})
