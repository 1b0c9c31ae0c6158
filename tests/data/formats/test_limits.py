import gzip
import io
import json
import os
import resource
import subprocess
import sys

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl.styles import PatternFill
from openpyxl.worksheet.cell_range import CellRange

from mrc_ds import UserError
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.system import text
from tests.support.files import read_lines

ROW = {"question": "q", "context": "c", "answer": "c"}
HEADER, CELLS = "question,context,answer", "q,c,c"


def converted(tmp_path, content):
    """In a process that may use 500 MB, and 20 seconds of a processor however busy the machine is."""

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (500 * 2**20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    (tmp_path / "data").write_bytes(content.encode() if isinstance(content, str) else content)
    command = [sys.executable, "-m", "mrc_ds", "convert", tmp_path / "data", "--output", tmp_path / "out"]
    one_thread = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each reserves address space
    return subprocess.run(command, preexec_fn=limit, env=one_thread, capture_output=True, text=True, check=False)


def workbook(rows, coloured=None, written=None, merged=None):
    book, sink = openpyxl.Workbook(), io.BytesIO()
    for row in (ROW, *[ROW.values()] * rows):
        book.active.append(list(row))
    if coloured:
        book.active[coloured].fill = PatternFill("solid", fgColor="FFFF00")
    if written:
        book.active[written] = "a note"
    if merged:
        book.active.merged_cells.add(CellRange(merged))
    book.save(sink)
    return sink.getvalue()


@pytest.mark.parametrize(
    ("content", "questions"),
    [
        pytest.param(lambda: workbook(2, coloured="A1048576"), 2, id="a far coloured row"),
        pytest.param(
            lambda: workbook(5000, coloured="XFD1048576", written="XFC1", merged="D9:XFB1048576"),
            5000,
            id="far columns and a vast merged range",
        ),
        pytest.param(lambda: f"{HEADER}\n{CELLS}" + "\n" * 20_000_000 + CELLS, 2, id="blank lines"),
        pytest.param(
            lambda: "\r\n" * 5_000_000 + f"{HEADER}\r\n{CELLS}\r\n" + ",,\r\n" * 5_000_000, 1, id="empty rows"
        ),
        pytest.param(lambda: ("," * 16381 + "\n").join([HEADER, *[CELLS] * 1000, ""]), 1000, id="empty columns"),
        pytest.param(lambda: ("\n" * 20_000_000).join([json.dumps(ROW)] * 2), 2, id="blank lines in JSON Lines"),
    ],
)
def test_what_is_empty_costs_next_to_nothing(tmp_path, content, questions):
    done = converted(tmp_path, content())
    assert done.returncode == 0, done.stderr[-2000:]
    assert [row["answers"]["text"] for row in read_lines(tmp_path / "out")] == [["c"]] * questions


def test_empty_lines_keep_their_place_in_a_cell_and_in_the_count(tmp_path):
    (tmp_path / "data").write_bytes(f'\n,,\r\n{HEADER}\r\r\n,q\n"",""\nq,"a\n\n,,\nc",c\n\nq,c,x'.encode())
    reading = read_files([tmp_path / "data"], Use.TRAIN, on_bad_record="skip")
    assert [record.place for record in reading.bad] == ["line 5", "line 12"]
    assert [example.context for example in reading.examples] == ["a\n\n,,\nc"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: gzip.compress(b" " * 2**24) * 160, "limit of 2 GiB"),
        (lambda: b"[" * 10**6, "nests deeper than the limit of 64"),
        (lambda: b"[" * 65 + b"]" * 65, "nests deeper than the limit of 64"),
        (lambda: json.dumps(ROW | {"context": "c" * 5_000_001}).encode(), "limit of 5,000,000"),
    ],
    ids=["unpacked size", "far too deep", "just too deep", "passage"],
)
def test_input_past_a_limit_is_refused_within_500_mb(tmp_path, content, message):
    done = converted(tmp_path, content())
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "out").exists()


def test_input_at_the_limits_is_read(tmp_path):
    (tmp_path / "data").write_text("[" * 63 + json.dumps(ROW | {"context": "c" + "d" * 4_999_999}) + "]" * 63)
    assert len(read_files([tmp_path / "data"], Use.TRAIN).examples[0].context) == 5_000_000


def test_a_parquet_file_is_measured_as_it_unpacks(tmp_path, monkeypatch):
    pq.write_table(pa.Table.from_pylist([ROW | {"context": "c" * 10_000}] * 500), tmp_path / "data")
    monkeypatch.setattr(text, "MAX_UNPACKED_BYTES", 10**6)
    with pytest.raises(UserError, match="unpacks to more than"):
        read_files([tmp_path / "data"], Use.TRAIN)
