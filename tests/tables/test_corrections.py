"""Fill, correct, score, train and fill again."""

import csv
import datetime
import json
import shutil
from pathlib import Path

import openpyxl
import pytest

from mrc_ds.tables import extraction
from tests.support.answering import SQUAD_MODEL
from tests.support.files import read_lines

QUESTIONS = """
start: {question: "When does the lease start?", type: date}
rent: {question: "How much is the monthly rent?", type: number}
term: {question: "How long is the lease?", type: duration}
city: In which city is the flat?
"""
LEASES = {
    "a.txt": "The flat is in Leeds. The lease starts on the 30th day of April, 2009. It lasts three (3) years. "
    "The monthly rent is 1,900.50 euros.",
    "b.txt": "The flat is in York. The lease starts on 9/4/12, and lasts 18 months. The monthly rent is $2.5 million.",
    "c.txt": "The flat is in Bath. The lease starts on May 6, 2014. It lasts two years. The monthly rent is 700 euros.",
}
ASKED = "--questions", "q.yaml"


@pytest.fixture(autouse=True)
def _home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("docs").mkdir()
    Path("q.yaml").write_text(QUESTIONS)
    for name, text in LEASES.items():
        Path("docs", name).write_text(text)


@pytest.fixture
def extract(cli, monkeypatch):
    """Gives the (document's city, column) that the model was asked."""
    asked, fill = [], extraction.fill
    monkeypatch.setattr(extraction, "fill", lambda reader, pairs: asked.extend(pairs) or fill(reader, pairs))

    def run(output, *flags, model=SQUAD_MODEL):
        asked.clear()
        cli("extract", model, "docs", *ASKED, "--output", output, *flags)
        return [(document.text.split()[4].rstrip("."), column.name) for document, column in asked]

    return run


def rows_of(path, **options):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return {row["file"]: row for row in csv.DictReader(file, **options)}


def save(path, rows, encoding="utf-8", **options):
    with open(path, "w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, dict.fromkeys(name for row in rows for name in row), **options)
        writer.writeheader()
        writer.writerows(rows)


def test_cells_hold_values_with_their_words_and_sentences_and_doubt_is_shown(extract):
    extract("t.csv")
    a, b, _ = rows_of("t.csv").values()
    assert [a[name] for name in ("start", "rent", "term", "city")] == ["2009-04-30", "1900.5", "3 years", "Leeds"]
    assert (a["rent_text"], a["term_sentence"], a["problem"]) == ("1,900.50 euros", "It lasts three (3) years.", "")
    assert (b["rent"], b["start"]) == ("2500000", "9/4/12") and "2012-09-04 or 2012-04-09" in b["problem"]
    Path("docs/d e.txt").write_text("The flat is in Hull. It has 200 windows.")
    extract("out/t.xlsx")
    sheet = openpyxl.load_workbook("out/t.xlsx").active
    rows = [dict(zip((cell.value for cell in sheet[1]), row, strict=True)) for row in sheet.iter_rows(min_row=2)]
    assert [row["file"].hyperlink.target for row in rows[::3]] == ["../docs/a.txt", "../docs/d%20e.txt"]
    assert (rows[0]["rent"].value, rows[3]["start"].value) == (1900.5, None) and rows[3]["start_confidence"].value > 0.5
    assert [row["start"].fill.fill_type for row in rows[:2]] == [None, "solid"]
    assert all((row["rent"].fill.fill_type == "solid") == (row["rent_confidence"].value < 0.5) for row in rows)
    Path("q.yaml").write_text(QUESTIONS.replace("type: date", "type: date, order: day-first"))
    assert {column for _, column in extract("t.csv")[:3]} == {"start"}
    assert (rows_of("t.csv")["b.txt"]["start"], rows_of("t.csv")["b.txt"]["problem"]) == ("2012-04-09", "")


def test_a_blank_that_the_reader_nearly_filled_is_doubtful(extract):
    extract("t.xlsx", "--min_confidence", 1)
    header, first, *_ = openpyxl.load_workbook("t.xlsx").active.rows
    cells = dict(zip((cell.value for cell in header), first, strict=True))
    assert (
        cells["city"].value is None and cells["city_confidence"].value < 0.5 and cells["city"].fill.fill_type == "solid"
    )


def test_corrections_last_through_a_german_spreadsheet_new_documents_and_a_new_model(extract, trained):
    extract("t.csv")
    rows = rows_of("t.csv")
    for row in rows.values():  # as Excel saves it in Germany
        row |= {name: cell.replace(".", ",") for name, cell in row.items() if name == "rent" or "_confidence" in name}
    rows["a.txt"] |= {"start": "30.04.2009", "city": "Léeds", "note": "Zoë asked"}
    rows["b.txt"] |= {"rent": "2,5E+06", "term": "", "term_text": "", "city_sentence": "mine"}
    rows["c.txt"] |= {"start": "06.05.2014", "start_text": "06-May-14", "Checked": "x"}
    save("t.csv", [*list(rows.values())[::-1], {"note": "total"}], "cp1252", delimiter=";")
    assert extract("t.csv") == []
    Path("docs/0.txt").write_text("The flat is in Hull. The monthly rent is 20.5 euros.")
    Path("docs/a.txt").write_text(LEASES["a.txt"].replace("three (3)", "five"))
    assert extract("t.csv") == [("Hull", name) for name in ("start", "rent", "term", "city")] + [
        ("Leeds", name) for name in ("start", "rent", "term")
    ]
    now = rows_of("t.csv", delimiter=";")
    assert list(now) == ["c.txt", "b.txt", "a.txt", "", "0.txt"] and now["0.txt"]["rent"] == "20,5"
    assert (now["a.txt"]["term"], now["a.txt"]["note"]) == ("5 years", "Zoë asked") and "changed since" in now["a.txt"][
        "problem"
    ]

    asked = extract("t.csv", model=trained() / "model")
    assert {("Leeds", "city"), ("York", "term"), ("Bath", "rent")}.isdisjoint(asked) and ("York", "rent") in asked
    after = rows_of("t.csv", delimiter=";")
    assert (after["a.txt"]["city"], after["b.txt"]["term"], after["b.txt"]["city_sentence"]) == ("Léeds", "", "mine")
    assert after["c.txt"] == now["c.txt"] and after["b.txt"]["city_confidence"] != now["b.txt"]["city_confidence"]
    Path("docs/a.txt").unlink()
    extract("t.csv")
    assert "no longer there" in rows_of("t.csv", delimiter=";")["a.txt"]["problem"]
    extract("t.csv", "--overwrite")
    assert list(rows_of("t.csv")) == ["0.txt", "b.txt", "c.txt"]


def test_a_workbook_keeps_its_formulas_and_other_sheets_and_what_is_typed_during_the_work(
    extract, trained, monkeypatch
):
    extract("t.xlsx")
    book = openpyxl.load_workbook("t.xlsx")
    book.active["B2"], book.active["B4"] = datetime.datetime(2009, 4, 30), datetime.datetime(2014, 6, 5)
    book.active["W1"], book.active["W2"] = "yearly", "=G2*12"
    book.create_sheet("notes")["A1"] = "mine"
    book.save("t.xlsx")
    fill = extraction.fill

    def while_typing(*given):
        book.active["Q3"] = "Typed meanwhile"
        book.save("t.xlsx")
        return fill(*given)

    monkeypatch.setattr(extraction, "fill", while_typing)
    asked = extract("t.xlsx", model=trained() / "model")
    assert ("Leeds", "start") in asked and ("Bath", "start") not in asked
    after = openpyxl.load_workbook("t.xlsx")
    assert [after.active[place].value for place in ("W2", "B4", "Q3")] == [
        book.active[place].value for place in ("W2", "B4", "Q3")
    ]
    assert after["notes"]["A1"].value == "mine"


@pytest.mark.parametrize("name", ["t.csv", "copy/saved as.csv"])
def test_the_labels_of_a_filled_table_are_its_corrections_and_checked_rows(extract, cli, name):
    def convert(status=0):
        return cli("convert", name, "--documents", "docs", *ASKED, "--output", "train.jsonl", status=status)

    extract("t.csv")
    Path("copy").mkdir()
    shutil.copy("t.csv", "copy/saved as.csv")
    assert "holds no labels" in convert(status=2)
    rows = rows_of("t.csv")
    rows["a.txt"] |= {"start": "4/30/2009", "term": "", "checked": "no"}
    rows["b.txt"] |= {"start": "2012-09-04"}
    rows["c.txt"] |= {"start": "5/6/2014", "checked": "TRUE"}
    save(name, rows.values())
    convert()
    labels = {row["id"]: row["answers"]["text"] for row in read_lines("train.jsonl")}
    checked = {"start": "May 6, 2014", "rent": "700", "term": "two years", "city": "Bath"}
    assert labels == {"a.txt:term:0": [], "b.txt:start:0": ["9/4/12"]} | {
        f"c.txt:{k}:0": [v] for k, v in checked.items()
    }
    scores = json.loads(cli("evaluate", name, "t.csv", *ASKED))
    assert scores["columns"]["city"] == {"precision": 100, "recall": 100, "f1": 100, "values": 1}


def test_a_column_that_comes_after_a_row_was_checked_is_filled_but_is_no_label(extract, cli):
    extract("t.csv")
    save("t.csv", [row | {"checked": "x"} for row in rows_of("t.csv").values()])
    Path("q.yaml").write_text(QUESTIONS + "what: What is in the city?")
    assert {column for _, column in extract("t.csv")} == {"what"} and rows_of("t.csv")["a.txt"]["what"]
    cli("convert", "t.csv", "--documents", "docs", *ASKED, "--output", "train.jsonl", "--on_bad_record", "skip")
    assert {row["id"].split(":")[1] for row in read_lines("train.jsonl")} == {"start", "rent", "term", "city"}


def test_a_table_of_values_becomes_training_data_at_the_place_that_answers(cli, tiny):
    filler = "The recipient keeps all papers safe, and returns them when it is asked to do so. " * 11
    parts = [
        "This deal is between ACME, Inc. and Bob Ray. Mr. Ray lives in Washington.",
        "Acme has an office in Delaware.",
        "The laws of the State of Washington govern this deal.",
        *["Nothing else is promised."] * 6,
    ]
    Path("docs/nda.txt").write_text("\n".join(f"{part} {filler}" for part in parts))
    Path("docs/other.txt").write_text("The laws of Delaware govern it. Signed by Eve.")
    Path("q.yaml").write_text("law: Which state's law governs it?\nparty: {question: 'Who are they?', several: true}")
    Path("gold.csv").write_text(
        'NDAs\n\nFile;Law;Party\nnda.txt;washington;"Acme Inc.; Bob Ray"\nother.txt;Delaware;Adam\nno.txt;a;\n'
    )
    words = "convert", "gold.csv", "--documents", "docs", *ASKED, "--output", "train.jsonl"
    assert "3 of the 6 cells are bad records" in cli(*words, status=2) and not Path("train.jsonl").exists()
    assert json.loads(cli(*words, "--on_bad_record", "skip"))["bad_records"] == 3
    assert "'Adam' is not in the document" in [row["cause"] for row in read_lines("train.jsonl.skipped.jsonl")]
    rows = read_lines("train.jsonl")
    label, look_alike, *others = (row for row in rows if row["id"].startswith("nda.txt:law"))
    assert label["context"][: label["answers"]["answer_start"][0]].endswith("the State of ")
    assert "Delaware" in look_alike["context"] and len(others) == 2
    assert all(not row["answers"]["text"] and "Washington" not in row["context"] for row in (look_alike, *others))
    assert next(row for row in rows if "answer_parts" in row)["answers"]["text"] == ["ACME, Inc.", "Bob Ray"]
    cli("train", "--model_name_or_path", tiny, "--train_file", "train.jsonl", "--output_dir", "run")
    summary = json.loads(cli("extract", "run/model", "docs", *ASKED, "--output", "t.csv"))
    assert summary["abstains"] and "sentence" in Path("t.csv").read_text()


def test_a_table_is_scored_by_value(cli):
    Path("q.yaml").write_text(QUESTIONS + "party: {question: 'Who?', several: true}")
    header = "file,start,rent,term,city,party\n"
    Path("gold.csv").write_text(header + "a,2009-04-30,1900,2 years,New York,A Inc.; B\nb,,5,,Leeds,C\nc,,,,,D\n")
    Path("t.csv").write_text(
        header + 'b,9/4/12,,,York,C\na,"April 30, 2009","1,900.0",24 months,new york,"A, Inc; X"\n'
    )
    scores = json.loads(cli("evaluate", "gold.csv", "t.csv", *ASKED))
    found = {
        name: [round(own[key]) for key in ("precision", "recall", "f1")] for name, own in scores["columns"].items()
    }
    assert found == {
        "start": [50, 100, 67],
        "rent": [100, 50, 67],
        "term": [100] * 3,
        "city": [50] * 3,
        "party": [67, 50, 57],
    }
    assert (round(scores["f1"], 1), scores["missing"]) == (63.2, 1)
    Path("gold.csv").write_text(header + "a,9/4/12,,,,\n")
    assert "may be 2012-09-04 or 2012-04-09" in cli("evaluate", "gold.csv", "t.csv", *ASKED, status=2)


def test_a_reader_of_single_spans_fills_a_column_of_several(extract):
    Path("docs/a.txt").write_text(
        "The flat is in Leeds. The parties to the lease are Acme Homes (the landlord) and Ann Lee."
    )
    Path("q.yaml").write_text("party: {question: 'Who are the parties to the lease?', several: true}")
    extract("t.jsonl")
    assert read_lines("t.jsonl")[0]["party"] == ["Acme Homes", "Ann Lee"]
