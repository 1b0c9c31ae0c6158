"""The public data sets, from their publishers."""

import json
import logging
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote
from urllib.request import urlretrieve

from mrc_ds.system.errors import UserError, suggest
from mrc_ds.system.files import written_aside
from mrc_ds.system.logs import bars_shown

log = logging.getLogger(__name__)

_GITHUB = "https://raw.githubusercontent.com/{}/HEAD/{}".format
# Each set's address and files.
SETS = {
    "squad": (
        "https://rajpurkar.github.io/SQuAD-explorer/dataset/",
        [f"{part}-v{version}.json" for part in ("train", "dev") for version in ("1.1", "2.0")],
    ),
    "cmrc2018": (
        _GITHUB("ymcui/cmrc2018", "squad-style-data/"),
        [f"cmrc2018_{part}.json" for part in ("train", "dev", "trial")],
    ),
    "drcd": (_GITHUB("DRCKnowledgeTeam/DRCD", ""), [f"DRCD_{part}.json" for part in ("training", "dev", "test")]),
    "cjrc": (
        _GITHUB("china-ai-law-challenge/CAIL2019", quote("阅读理解/data/")),
        ["big_train_data.json", "dev_ground_truth.json", "test_ground_truth.json"],
    ),
    "xquad": (
        _GITHUB("google-deepmind/xquad", ""),
        [
            f"xquad.{language}.json"
            for language in ["ar", "de", "el", "en", "es", "hi", "ro", "ru", "th", "tr", "vi", "zh"]
        ],
    ),
    "squad_ja_fr": (
        _GITHUB("AkariAsai/extractive_rc_by_runtime_mt", "data/"),
        ["squad_japanese_test.json", "squad_french_test.json"],
    ),
}
# The SHA-256 of the publishers' files of which we have had a copy. Any other file need only be whole JSON.
CHECKSUMS = {
    "squad/dev-v1.1.json": "95aa6a52d5d6a735563366753ca50492a658031da74f301ac5238b03966972c9",
    "drcd/DRCD_dev.json": "e236df03861ba241bd7b29628cd48b3b8e339c60137e041a4358b5320ed61928",
    "cjrc/dev_ground_truth.json": "5b93979df9085fcf1b3f72481aa19e6625c4b2da175925d4c9a90f6494c4ef8b",
    "cmrc2018/cmrc2018_train.json": "5497aa2f81908e31d6b0e27d99b1f90ab63a8f58fa92fffe5d17cf62eba0c212",
    "cmrc2018/cmrc2018_dev.json": "e9ff74231f05c230c6fa88b84441ee334d97234cbb610991cd94b82db00c7f1f",
    "cmrc2018/cmrc2018_trial.json": "f3fae95b57da8e03afb2b57467dd221417060ef4d82db13bf22fc88589f3a6f3",
    "xquad/xquad.ar.json": "abdabd7afed5c635d99cca0f3f0d0c9d9ed0bc77451e963c2e4e0638c29e486d",
    "xquad/xquad.de.json": "990b5d746746ed65ed4702ea5f35f99ffa4e2f1c390c07d003642acd937916f9",
    "xquad/xquad.en.json": "e4c57d1c9143aaa1c5d265ba5987a65f4e69528d2a98f29d6e75019b10344f29",
    "xquad/xquad.es.json": "dcbae93ec3a9f4b9e78fd834a171d6f96c1a875e10e15b7530b7e4ef4971e37e",
    "xquad/xquad.vi.json": "f619a1eb11fb42d3ab0834259e488a65f585447ef6154437bfb7199d85161a04",
    "xquad/xquad.zh.json": "691d0b3359bc6b8faa8de931dfdfe21d50a65861ae348e32a0d1a0190b0c8835",
}
_PAUSES = (0.5, 2, 4)  # seconds before each further try
_TIMEOUT = 15


def files_of(name: str, folder: Path) -> dict[Path, str]:
    """Where each file of a set goes, and where it comes from. $MRC_MIRROR is laid out like `folder`."""
    if name not in SETS:
        raise UserError(f"There is no data set {name}, only {', '.join(SETS)}.{suggest(name, SETS)}")
    address, files = SETS[name]
    if mirror := os.environ.get("MRC_MIRROR"):
        address = f"{mirror.rstrip('/')}/{name}/"
    return {folder / name / file: address + file for file in files}


def download_sets(names: Sequence[str], folder: Path) -> None:
    if not names:
        raise UserError(f"Name the sets to download: {', '.join(SETS)}.")
    for path, url in [item for name in names for item in files_of(name, folder).items()]:
        download(path, url)


def download(path: Path, url: str) -> None:
    """Leaves the whole file at `path`, or nothing. A file that is there is kept."""
    if path.exists():
        return
    name = f"{path.parent.name}/{path.name}"
    for pause in (*_PAUSES, None):
        try:
            body = _fetch(url, CHECKSUMS.get(name))
            json.loads(body)  # neither cut short, nor a proxy's login page
        except (OSError, ValueError) as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            cause = f"the server answered with status {status}" if status else _cause(error, path)
            if pause is None or (status and status < 500 and status not in (408, 429)):
                raise UserError(f"{name} could not be downloaded: {cause}.") from None
            log.warning("%s: %s. Trying again.", path.name, cause)
            time.sleep(pause)
        else:
            with written_aside(path) as aside:
                aside.write_bytes(body)
            log.info("Downloaded %s (%.1f MB).", path, len(body) / 1e6)
            return


def _fetch(url: str, checksum: str | None) -> bytes:
    """Through a folder of its own, as pooch makes files that only their owner can read."""
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)  # it would log the address, and a mirror's may hold a token
    downloader = pooch.HTTPDownloader(progressbar=bars_shown(), chunk_size=1 << 18, timeout=_TIMEOUT)
    if url.startswith("file:"):  # a mirror that is a folder
        downloader = _copy
    with tempfile.TemporaryDirectory(prefix="mrc-ds-") as folder:
        return Path(pooch.retrieve(url, checksum, "download", folder, downloader=downloader)).read_bytes()


def _copy(url: str, target: str, _pooch: object) -> None:
    urlretrieve(url, target)


def _cause(error: Exception, path: Path) -> str:
    """In our own words, as the libraries' messages quote the address."""
    if isinstance(error, json.JSONDecodeError | UnicodeError):
        return "the reply is not whole JSON"
    if isinstance(error, OSError):
        return error.strerror or f"the connection failed ({type(error).__name__})"
    return f"its checksum is not that of the published file. To use another version, put it at {path} yourself"
