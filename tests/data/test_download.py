from pathlib import Path

import pytest

from mrc_ds.data import download
from tests.support.serving import serving

BODY = b'{"data": ["whole"]}'


@pytest.fixture
def mirror(monkeypatch):
    monkeypatch.setattr(download, "_PAUSES", (0, 0, 0))
    replies, asked = [], []

    def reply(path):
        asked.append(path)
        return replies.pop(0) if replies else (200, BODY)

    with serving(reply) as url:
        monkeypatch.setenv("MRC_MIRROR", url)
        yield replies, asked


def test_faults_are_retried_and_files_that_are_there_are_kept(mirror, tmp_path, cli):
    replies, asked = mirror
    replies += [(503, b""), (200, BODY[:9], {"Content-Length": len(BODY)}), (200, b"<html>Log in</html>")]
    for _ in range(2):
        cli("download", "drcd", "squad_ja_fr", "--output_dir", tmp_path)
    assert asked[:5] == ["/drcd/DRCD_training.json"] * 4 + ["/drcd/DRCD_dev.json"]
    assert len(asked) == 3 + 5
    assert [path.read_bytes() for path in tmp_path.glob("*/*")] == [BODY] * 5


@pytest.mark.parametrize(("failure", "tries"), [((404, b""), 1), ((200, BODY[:9]), 4)])
def test_a_failed_download_leaves_no_file(mirror, tmp_path, cli, failure, tries):
    replies, asked = mirror
    replies += [failure] * 4
    assert "drcd/DRCD_training.json could not be downloaded" in cli(
        "download", "drcd", "--output_dir", tmp_path, status=2
    )
    assert (len(asked), list(tmp_path.rglob("*"))) == (tries, [])


def test_names_are_checked_before_any_download(mirror, tmp_path, cli):
    assert "Did you mean cmrc2018?" in cli("download", "drcd", "cmrc", "--output_dir", tmp_path, status=2)
    assert not mirror[1]


def test_without_a_mirror_the_addresses_are_the_publishers(monkeypatch):
    monkeypatch.delenv("MRC_MIRROR")
    addresses = {path: url for name in download.SETS for path, url in download.files_of(name, Path()).items()}
    assert addresses[Path("cmrc2018/cmrc2018_dev.json")].endswith(
        "/ymcui/cmrc2018/HEAD/squad-style-data/cmrc2018_dev.json"
    )
    assert all(url.startswith("https://") and url.isascii() for url in addresses.values())
