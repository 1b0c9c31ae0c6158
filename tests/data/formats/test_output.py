import csv
import gzip
import json
import random
import subprocess
import sys

import openpyxl
import pyarrow.parquet as pq
import pytest

from mrc_ds import UserError
from mrc_ds.data.examples import Example, Reference
from mrc_ds.data.reading.files import Reading, Use, read_files
from tests.support.disks import largest_file

SUFFIXES = ["jsonl", "json", "csv", "tsv", "parquet", "xlsx", "csv.gz", "jsonl.gz", "XLSX.gz"]
PIECES = [*"=+-@'\",;|\t\r\n \x00\x1a\x85\u2028\ufeff桥😀a", '" \n', "\r\n", "_x000D_", "[]", "007", "YES", "'="]
FORMULAS = Example("=1+1", "@who?", "-5 or +5, =SUM(A1)", (Reference("+5", 6),), article="=HYPERLINK()")


def awkward_examples():
    rng, examples = random.Random(0), [FORMULAS]
    for number in range(300):
        before, answer, after = ("".join(rng.choices(PIECES, k=rng.randrange(4))) for _ in range(3))
        answer = rng.choice(["=", "[1]", "'", "007"]) + answer + "."
        span, nowhere = Reference(answer, len(before)), [Reference(text, -1) for text in ("YES", "", "absent")]
        references = rng.choice([None, (), (span,), (nowhere[0],), (nowhere[1], span), (span, nowhere[2], span)])
        texts = f"{answer}?", before + answer + after
        examples.append(Example(f"00{number}", *texts, references, rng.choice(["", "-t"]), rng.choice(["", "civil"])))
    return examples


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_format_reads_back_the_same(tmp_path, suffix):
    path = tmp_path / f"out.{suffix}"
    for examples in (awkward_examples(), [Example("a", "q", "c", ())], [Example("a", "q", "c")]):
        Reading(examples).write(path)
        assert read_files([path], Use.CONVERT).examples == examples


def test_the_suffix_is_the_format_and_text_stays_text(tmp_path):
    for suffix in SUFFIXES:
        Reading([FORMULAS]).write(tmp_path / f"out.{suffix}")
    for suffix, separator in (("csv", ","), ("tsv", "\t")):
        with (tmp_path / f"out.{suffix}").open(encoding="utf-8-sig", newline="") as file:
            (row,) = csv.DictReader(file, delimiter=separator)
        assert list(row.values())[:6] == ["'=1+1", "'@who?", "'-5 or +5, =SUM(A1)", "'+5", "6", "'=HYPERLINK()"]
    assert gzip.decompress((tmp_path / "out.csv.gz").read_bytes()) == (tmp_path / "out.csv").read_bytes()
    assert json.loads((tmp_path / "out.json").read_text()) == [FORMULAS.to_row()]
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == [FORMULAS.to_row()]
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active[2]
    assert [(cell.value, cell.data_type) for cell in cells[:2]] == [("=1+1", "s"), ("@who?", "s")]


def test_an_apostrophe_of_the_users_own_stays(tmp_path):
    (tmp_path / "in.csv").write_text("question,context\nq,'-5'\n")
    assert read_files([tmp_path / "in.csv"], Use.PREDICT).examples[0].context == "'-5'"


@pytest.mark.parametrize(("name", "cause"), [("o.xls", "cannot write .xls"), ("o.xlsx", "question a is longer")])
def test_what_cannot_be_written_is_refused(tmp_path, name, cause):
    with pytest.raises(UserError, match=cause):
        Reading([Example("a", "q", "c" * 32_768)]).write(tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "cause"), [("o.xls", "cannot write .xls"), ("in.jsonl/o.csv", "cannot be written")])
def test_convert_looks_at_its_output_before_it_reads(tmp_path, cli, name, cause):
    (tmp_path / "in.jsonl").write_text("{not JSON")
    assert cause in cli("convert", tmp_path / "in.jsonl", "--output", tmp_path / name, status=2)


@pytest.mark.parametrize("suffix", ["xlsx", "csv", "parquet", "jsonl.gz"])
def test_a_full_disk_gives_one_message(tmp_path, suffix):
    Reading(awkward_examples()).write(tmp_path / "in.jsonl")
    command = [
        sys.executable,
        "-B",
        "-m",
        "mrc_ds",
        "convert",
        tmp_path / "in.jsonl",
        "--output",
        tmp_path / f"o.{suffix}",
    ]
    with largest_file(2000):
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    said = [line for line in done.stderr.splitlines() if "in.jsonl: " not in line]
    assert (done.returncode != 0, len(said), f"o.{suffix}" in said[0]) == (True, 1, True), done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]
