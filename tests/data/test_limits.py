import gzip
import json
import resource
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mrc_ds import UserError
from mrc_ds.data.reading import Use, read_files
from mrc_ds.system import text

ROW = {"question": "q", "context": "c", "answer": "c"}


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
    (tmp_path / "data").write_bytes(content())
    done = subprocess.run(
        [sys.executable, "-m", "mrc_ds", "convert", tmp_path / "data", "--output", tmp_path / "out"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (500 * 2**20,) * 2),
        capture_output=True,
        text=True,
        check=False,
    )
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
