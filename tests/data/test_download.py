import gzip
import os
import re
from pathlib import Path

import pytest

from mrc_ds.data import download
from tests.support.files import shared
from tests.support.serving import serving

BODY = b'{"data": ["whole"]}'


@pytest.fixture
def mirror(monkeypatch):
    monkeypatch.setattr(download, "_FIRST_PAUSE", 0)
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
        cli("download", "squad_ja_fr", "--output_dir", tmp_path)
    assert asked == ["/squad_ja_fr/squad_japanese_test.json"] * 4 + ["/squad_ja_fr/squad_french_test.json"]
    assert [path.read_bytes() for path in tmp_path.glob("*/*")] == [BODY] * 2
    (tmp_path / "plain").touch()
    assert {path.stat().st_mode for path in tmp_path.glob("*/*")} == {(tmp_path / "plain").stat().st_mode}


def test_a_file_must_have_its_checksum_and_no_message_shows_the_address(mirror, tmp_path, cli, caplog):
    message = cli("download", "drcd", "--output_dir", tmp_path, status=2)
    assert "drcd/DRCD_dev.json could not be downloaded: its checksum" in message
    assert [path.name for path in tmp_path.glob("*/*")] == ["DRCD_training.json"]  # which has no known checksum
    mirror[0].append((403, b""))
    message += cli("download", "drcd", "--output_dir", tmp_path, status=2)
    assert "status 403" in message
    assert os.environ["MRC_MIRROR"].removeprefix("http://") not in message + caplog.text


def test_the_published_files_pass_their_checksums(mirror, tmp_path):
    for name in download.CHECKSUMS:
        folder, file = name.split("/")
        short = re.sub(r"^(cmrc2018_|DRCD_|xquad\.)|_ground_truth", "", file)
        body = gzip.decompress(shared(f"data/{folder}/{short}.gz").read_bytes())
        mirror[0].append((200, body))
        download.download(tmp_path / name, download.files_of(folder, tmp_path)[tmp_path / name])
        assert (tmp_path / name).read_bytes() == body


def test_a_mirror_may_be_a_folder(tmp_path):
    (tmp_path / "there.json").write_bytes(BODY)
    download.download(tmp_path / "here.json", (tmp_path / "there.json").as_uri())
    assert (tmp_path / "here.json").read_bytes() == BODY


@pytest.mark.parametrize(("failure", "tries"), [((404, b""), 1), ((200, BODY[:9]), 4)])
def test_a_failed_download_leaves_no_file(mirror, tmp_path, cli, failure, tries):
    replies, asked = mirror
    replies += [failure] * 4
    assert "drcd/DRCD_training.json could not be downloaded" in cli(
        "download", "drcd", "--output_dir", tmp_path, status=2
    )
    assert (len(asked), list(tmp_path.rglob("*"))) == (tries, [])


def test_names_and_the_output_are_checked_before_any_download(mirror, tmp_path, cli):
    assert "Did you mean cmrc2018?" in cli("download", "drcd", "cmrc", "--output_dir", tmp_path, status=2)
    (tmp_path / "xquad").touch()
    assert "cannot be written" in cli("download", "drcd", "xquad", "--output_dir", tmp_path, status=2)
    assert not mirror[1]


def test_without_a_mirror_the_addresses_are_fixed_commits_of_the_publishers(monkeypatch):
    monkeypatch.delenv("MRC_MIRROR")
    addresses = {path: url for name in download.SETS for path, url in download.files_of(name, Path()).items()}
    assert addresses[Path("cmrc2018/cmrc2018_dev.json")].endswith(
        "/ymcui/cmrc2018/c0eb1b6ba219847457e6af3180da722bbeb656af/squad-style-data/cmrc2018_dev.json"
    )
    assert all(
        re.match(r"https://raw\.githubusercontent\.com/[^/]+/[^/]+/[0-9a-f]{40}/", url) and url.isascii()
        for url in addresses.values()
    )
