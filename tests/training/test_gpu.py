"""The checks of `mrc-ds prove`, one test a piece. `make test-gpu` runs them, after those of the operators."""

import pytest

from mrc_ds.proving.pieces import all_pieces
from tests.support.files import read_json, shared

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("piece", [piece.name for piece in all_pieces() if not piece.name.startswith("speed-")])
def test_the_card_passes(cli, tmp_path, piece):
    train, dev = (shared(f"data/cmrc2018/{part}.json.gz") for part in ("train", "dev"))
    cli("prove", "--output_dir", tmp_path, "--only", piece, "--train_file", train, "--validation_file", dev)
    rows = read_json(tmp_path / "proof.json")["pieces"][piece]
    if all(row["result"] == "skip" for row in rows):
        pytest.skip(rows[0]["detail"])
    assert {row["result"] for row in rows} <= {"pass", "skip"}
