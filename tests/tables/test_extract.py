"""`mrc-ds extract`, and `ask` on a folder."""

import csv
import json
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest

from mrc_ds import Reader
from mrc_ds.documents import groups
from tests.support.answering import PASSAGES, QUESTION, SQUAD_MODEL
from tests.support.documents import write_pdf
from tests.support.files import ROOT, read_lines
from tests.support.lists import shopping, tagger_run

ASKED = "docs", "--questions", "q.yaml"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_files(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(text.encode())

    return write_files


def table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_real_reader_fills_a_table_and_finds_the_file_and_line(write, cli, caplog, monkeypatch):
    write({"docs/b.txt": "Notes\r\n\r\nThe iron bridge is 45\r\nmetres long.\r\n", "docs/sub/c.md": PASSAGES[2]})
    write({"docs/q.txt": f"length: {QUESTION}\nstuff: What is the bridge made of?", "docs/photo.png": "?"})
    write_pdf(Path("docs/a.pdf"), [["A survey of the town."], [PASSAGES[3]]])
    write_pdf(Path("docs/scan.pdf"), [None])
    command = "extract", SQUAD_MODEL, "docs", "--questions", "docs/q.txt", "--output", "docs/t.csv"
    summary = json.loads(cli(*command))
    assert (summary["documents"], summary["problems"], summary["abstains"]) == (5, 2, False)
    assert "This model cannot abstain" in caplog.text
    rows = table("docs/t.csv")
    endings = "", "_text", "_line", "_confidence", "_sentence"
    assert list(rows[0]) == ["file", *(name + ending for name in ("length", "stuff") for ending in endings), "problem"]
    assert [row["file"] for row in rows] == ["a.pdf", "b.txt", "photo.png", "scan.pdf", "sub/c.md"]
    assert [(row["length"], row["length_line"], row["stuff"], row["problem"]) for row in rows[:2]] == [
        ("120 metres", "page 2", "granite", ""),
        ("45 metres", "3", "iron", ""),
    ]
    assert [name for name, cell in rows[3].items() if cell] == ["file", "problem"]
    assert "scanned" in rows[3]["problem"]
    assert float(rows[4]["stuff_confidence"]) < 0.5 < float(rows[0]["length_confidence"])

    assert json.loads(cli(*command, "--min_confidence", 0.5))["abstains"]  # over its own table, which is no document
    again = table("docs/t.csv")
    assert (len(again), again[0]["length"]) == (5, "120 metres")
    assert [again[4][name] for name in ("stuff", "stuff_line", "problem")] == [""] * 3

    monkeypatch.setattr(groups, "_QUESTIONS_IN_A_GROUP", 1)
    found = json.loads(cli("ask", SQUAD_MODEL, "--question", QUESTION, "--passages", "docs", "--top_k", 2))
    assert {(" ".join(a["text"].split()), a["file"], a["line"]) for a in found} == {
        ("120 metres", "docs/a.pdf", "page 2"),
        ("45 metres", "docs/b.txt", 3),
    }
    assert found[0]["confidence"] > found[1]["confidence"]


def test_the_formats_agree_and_no_cell_is_a_formula(write, trained, cli):
    write({"docs/=1+1.txt": "=", "docs/b\x1b.txt": "桥", "q.yaml": "'@a': 什么？"})
    for suffix in ("csv", "tsv", "xlsx", "jsonl"):
        cli("extract", trained() / "model", *ASKED, "--output", f"out/t.{suffix}")
    assert sorted(path.name for path in Path("out").glob("[!.]*")) == ["t.csv", "t.jsonl", "t.tsv", "t.xlsx"]
    first, second = read_lines("out/t.jsonl")
    confidence = round(Reader.from_pretrained(trained() / "model").answer("什么？", "=").confidence, 3)
    texts = dict.fromkeys(("@a", "@a_text", "@a_sentence"), "=")
    assert first == {"file": "=1+1.txt", **texts, "@a_line": 1, "@a_confidence": confidence, "problem": None}
    assert (second["file"], second["@a"]) == ("b\x1b.txt", "桥")
    escaped = {f"'{name}": "'=" for name in texts}
    escaped |= {"file": "'=1+1.txt", "'@a_line": "1", "'@a_confidence": str(confidence), "problem": ""}
    assert table("out/t.csv")[0] == escaped
    assert Path("out/t.tsv").read_text() == Path("out/t.csv").read_text().replace(",", "\t")
    sheet = openpyxl.load_workbook("out/t.xlsx").active
    assert list(sheet.values)[:2] == [tuple(first), tuple(first.values())]
    assert {cell.data_type for row in sheet for cell in row} == {"s", "n"}


def test_a_cell_is_blank_where_the_model_abstains(write, doubter, cli, caplog):
    write({"docs/a.txt": PASSAGES[2], "q.yaml": f"a: {QUESTION}"})
    cli("extract", doubter, *ASKED, "--output=t.csv", "--null_score_diff_threshold=0")
    assert [name for name, cell in table("t.csv")[0].items() if cell] == ["file", "a_confidence"]
    assert "cannot abstain" not in caplog.text


def test_answers_of_several_spans(write, tiny, cli):
    model, (one, _, three) = tagger_run(tiny) / "model", shopping(3, seed=1)
    text, wanted = three.context.replace("，", "，\n"), [part.text for part in three.parts]
    lines = [three.context.count("，", 0, part.start) + 1 for part in three.parts]
    write({"docs/1.txt": one.context, "docs/3/a.txt": text, "docs/e.txt": ""})
    write({"q.yaml": f"a: {{question: {one.question}, several: true}}\nb: {one.question}"})
    for suffix in ("csv", "jsonl"):
        cli("extract", model, *ASKED, f"--output=t.{suffix}")
    listed, joined = read_lines("t.jsonl"), table("t.csv")
    assert [row["a"] for row in listed] == [[one.parts[0].text], wanted, []]
    assert [row["a"] for row in joined] == [one.parts[0].text, "; ".join(wanted), ""]
    assert listed[1]["b"] in wanted  # a column has one value unless it says otherwise
    assert (listed[1]["a_line"], joined[1]["a_line"]) == (lines, "; ".join(map(str, lines)))
    assert float(joined[1]["a_confidence"]) == min(listed[1]["a_confidence"])

    def ask(*words):
        return json.loads(cli("ask", model, "--question", one.question, *words))

    found = ask("--passages", "docs/3", "--min_confidence", 0.5)
    assert [(a["text"], a["line"]) for a in found] == list(zip(wanted, lines, strict=True))
    assert [a["text"] for a in ask("--context", text)] == wanted
    assert [(a["text"], a["passage"]) for a in ask("--passages", json.dumps(["", text]))] == [(w, 1) for w in wanted]
    assert len(ask("--context", text, "--top_k", 1)) == 1


def test_it_goes_on_where_it_stopped_and_reads_again_what_has_changed(write, trained, cli, monkeypatch):
    write({f"docs/{n}.txt": f"第{n}座桥全长{n}米。" for n in range(6)} | {"q.yaml": "a: 桥有多长？"})
    monkeypatch.setattr(groups, "_QUESTIONS_IN_A_GROUP", 1)
    read, decoded = [], Reader.decoded

    def watched(reader, examples):
        texts = [example.context for example in examples]
        if stop_at in texts:
            raise KeyboardInterrupt
        read.extend(text[1] for text in texts)
        return decoded(reader, examples)

    def extract(*flags, status=0):
        read.clear()
        message = cli("extract", trained() / "model", *ASKED, "--output=t.csv", *flags, status=status)
        assert status == 0 or "Run the same command again" in message
        return "".join(read)

    monkeypatch.setattr(Reader, "decoded", watched)
    stop_at = Path("docs/4.txt").read_text()
    assert extract(status=130) == "0123"
    assert extract("--max_answer_length=1", status=130) == "0123"  # other settings give other answers
    assert not Path("t.csv").exists()
    with Path(".t.csv.parts/rows.jsonl").open("a") as journal:
        journal.write('{"format_version": 1, "ke')
    Path("docs/0.txt").unlink()
    write({"docs/2.txt": "第2座桥已经拆了。", "docs/10.txt": "第9座桥。"})
    stop_at = None
    assert extract() == "9245"
    resumed = Path("t.csv").read_bytes()
    assert (extract(), Path("t.csv").read_bytes()) == ("", resumed)
    assert (extract("--overwrite"), Path("t.csv").read_bytes()) == ("192345", resumed)
    assert sorted(path.name for path in Path().iterdir()) == [
        ".digests.json",
        ".t.csv.filled.jsonl",
        "docs",
        "q.yaml",
        "t.csv",
    ]


def test_a_long_document_is_read_a_few_passages_at_a_time(write, trained, cli, monkeypatch):
    write({"docs/a.txt": "这座桥全长120米。", "q.yaml": "a: 多长？  # a comment\nb: 什么？\nc: 哪里？"})
    command, asked, decoded = ("extract", trained() / "model", *ASKED), [], Reader.decoded
    monkeypatch.setattr(Reader, "decoded", lambda *given: asked.append(len(given[1])) or decoded(*given))
    cli(*command, "--output=together.csv")
    monkeypatch.setattr("mrc_ds.tables.filling._PASSAGES_AT_ONCE", 1)
    cli(*command, "--output=apart.csv")
    assert (asked, table("apart.csv")) == ([3, 1, 1, 1], table("together.csv"))


def test_bad_input_is_refused_before_the_work(write, trained, cli):
    write({"docs/a.txt": "桥", "pictures/a.png": "", "mine.csv": "mine", "blank/a.txt": ""})
    Path("link.csv").symlink_to("docs/a.txt")
    for questions, words, cause in (
        ("", [], "holds no questions"),
        ("- 什么？", [], "`key: value` pairs"),
        ("a: [b, c]", [], "one question, as text"),
        ("a: b\nc:", [], "the column 'c' needs"),
        ("a: b\na: c", [], "stands twice"),
        ("a: b\na_line: c", [], "two columns called a_line"),
        ("a: Which invoice #?", [], "in quotes"),
        ("a: {question: b, typ: date}", [], "Did you mean type?"),
        ("a: {question: b, type: money}", [], "one of text, date"),
        ("a: {question: b, order: day-first}", [], "for `type: date`"),
        ("file: b", [], "two columns called file"),
        ("a: b", ["--docs=nowhere"], "does not exist"),
        ("a: b", ["--docs=pictures"], "holds no text, Markdown"),
        ("a: b", ["--output=t.xls"], "must end in one of"),
        ("a: b", ["--output=mine.csv"], "mrc-ds did not write it"),
        ("a: b", ["--output=link.csv", "--overwrite"], "is also the input"),
        ("a: b", ["--encoding=base64"], "no text encoding"),
    ):
        write({"q.yaml": questions})
        assert cause in cli("extract", "no/model", "--docs", *ASKED, "--output=t.csv", *words, status=2), cause
    assert "None of the files" in cli("ask", trained() / "model", "--question=a", "--passages=blank", status=2)
    assert not list(Path().glob("*t.csv*"))


@pytest.mark.full
@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_process_loses_no_finished_row(write, trained, cli, caplog, signum):
    write({f"docs/{n:04}.txt": f"第{n}座桥全长{n}米。" * 8 for n in range(1500)} | {"q.yaml": "a: 桥有多长？"})
    command = "extract", str(trained() / "model"), *ASKED, "--output=t.csv"
    journal = Path(".t.csv.parts/rows.jsonl")
    with subprocess.Popen([sys.executable, "-m", "mrc_ds", *command]) as process:
        while not (journal.exists() and journal.stat().st_size > 20_000):
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.02)
        process.send_signal(signum)
    cli(*command)
    assert 0 < int(re.search(r"(\d+) of 1500 documents are left", caplog.text)[1]) < 1500
    cli(*command, "--output=whole.csv")
    assert [row["a"] for row in table("t.csv")] == [row["a"] for row in table("whole.csv")]


@pytest.mark.full
def test_the_readme_shows_the_real_table(cli, tmp_path, monkeypatch):
    readme = (ROOT / "README.md").read_text().replace("\\\n", " ")
    command, rest = re.search(r"^    mrc-ds (extract deepset/[^\n]*)\n(.*)", readme, re.M | re.S).groups()
    header, _, *rows = re.search(r"(^\|.*\n)+", rest, re.M)[0].splitlines()
    monkeypatch.chdir(ROOT)
    cli(*shlex.split(command, comments=True), "--output", tmp_path / "t.csv")
    names, *shown = ([cell.strip() for cell in line.strip("|").split("|")] for line in (header, *rows))
    for cells, row in zip(shown, table(tmp_path / "t.csv"), strict=True):
        for name, cell in zip(names, cells, strict=True):
            if cell and name.endswith("_confidence"):
                assert float(cell) == pytest.approx(float(row[name]), abs=0.002)
            else:
                assert cell == row[name]


def test_a_question_that_is_too_long_is_cut_and_the_table_says_so(write, trained, cli):
    write({"docs/a.txt": "桥", "q.yaml": f"a: {'长' * 25}"})
    summary = json.loads(cli("extract", trained() / "model", *ASKED, "--output=t.csv"))
    assert summary["questions_cut_to"] == {"a": "长" * 24}
    assert f'the model read only ""{"长" * 24}""' in Path("t.csv").read_text()


def test_no_answer_crosses_from_one_cell_into_the_next(write, cli):
    text, question = "The flat is let by Margaret\n\nJones of Leeds.", "Who lets the flat?"
    write({"docs/a.txt": text, "q.yaml": f"a: {question}"})
    assert "\n\n" in Reader.from_pretrained(SQUAD_MODEL).answer(question, text).text
    cli("extract", SQUAD_MODEL, *ASKED, "--output=t.csv")
    assert table("t.csv")[0]["a"] in ("Margaret", "Jones", "Leeds", "Jones of Leeds")
