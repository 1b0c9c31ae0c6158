"""The public data sets, from their publishers."""

import json
import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote
from urllib.request import urlretrieve

import tenacity

from mrc_ds.system.errors import UserError, suggest
from mrc_ds.system.files import lack_of_room, require_writable, written_aside
from mrc_ds.system.logs import bars_shown

log = logging.getLogger(__name__)

_GITHUB = "https://raw.githubusercontent.com/{}/{}/{}".format
# Each set's address and files. A checksum holds only for a commit, so each address names one.
SETS = {
    "squad": (
        _GITHUB("rajpurkar/SQuAD-explorer", "eee5fdbf62f8613a7812b03419e6b29617b74fd1", "dataset/"),
        [f"{part}-v{version}.json" for part in ("train", "dev") for version in ("1.1", "2.0")],
    ),
    "cmrc2018": (
        _GITHUB("ymcui/cmrc2018", "c0eb1b6ba219847457e6af3180da722bbeb656af", "squad-style-data/"),
        [f"cmrc2018_{part}.json" for part in ("train", "dev", "trial")],
    ),
    "drcd": (
        _GITHUB("DRCKnowledgeTeam/DRCD", "b944790de5af02c5fbb7cd9cb1473d27d169eebf", ""),
        [f"DRCD_{part}.json" for part in ("training", "dev", "test")],
    ),
    "cjrc": (
        _GITHUB("china-ai-law-challenge/CAIL2019", "010ebcedb4a1faf0ae25576254d134fa518e4830", quote("阅读理解/data/")),
        ["big_train_data.json", "dev_ground_truth.json", "test_ground_truth.json"],
    ),
    "xquad": (
        _GITHUB("google-deepmind/xquad", "7d30520c717524000f0d9d2f9c10a069acd9d285", ""),
        [
            f"xquad.{language}.json"
            for language in ["ar", "de", "el", "en", "es", "hi", "ro", "ru", "th", "tr", "vi", "zh"]
        ],
    ),
    "squad_ja_fr": (
        _GITHUB("AkariAsai/extractive_rc_by_runtime_mt", "66611b8b6c4ebf2465b590fa09a03f86b071cf5c", "data/"),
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
_TRIES, _FIRST_PAUSE = 4, 1  # in seconds, and it doubles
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
    files = [item for name in names for item in files_of(name, folder).items()]
    for path in (path for path, _ in files if not path.exists()):
        require_writable(path)
    for path, url in files:
        download(path, url)


def download(path: Path, url: str) -> None:
    """Leaves the whole file at `path`, or nothing. A file that is there is kept."""
    if path.exists():
        return
    name = f"{path.parent.name}/{path.name}"

    def warn(state: Any) -> None:
        log.warning("%s: %s. Trying again.", path.name, _cause(state.outcome.exception(), path))

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        stop=tenacity.stop_after_attempt(_TRIES),
        wait=tenacity.wait_exponential(_FIRST_PAUSE),
        before_sleep=warn,
        reraise=True,
    )
    try:
        body = retrying(_fetch, url, CHECKSUMS.get(name))
    except (OSError, ValueError) as error:
        raise UserError(f"{name} could not be downloaded: {_cause(error, path)}.") from None
    with written_aside(path) as aside:
        aside.write_bytes(body)
    log.info("Downloaded %s (%.1f MB).", path, len(body) / 1e6)


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _may_pass(error: BaseException) -> bool:
    """Whether another try may go better."""
    if status := _status(error):
        return status >= 500 or status in (408, 429)
    return isinstance(error, OSError | ValueError) and not lack_of_room(error)


def _fetch(url: str, checksum: str | None) -> bytes:
    """Through a folder of its own, as pooch makes files that only their owner can read."""
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)  # it would log the address, and a mirror's may hold a token
    downloader = pooch.HTTPDownloader(progressbar=bars_shown(), chunk_size=1 << 18, timeout=_TIMEOUT)
    if url.startswith("file:"):  # a mirror that is a folder
        downloader = _copy
    with tempfile.TemporaryDirectory(prefix="mrc-ds-") as folder:
        body = Path(pooch.retrieve(url, checksum, "download", folder, downloader=downloader)).read_bytes()
    json.loads(body)  # neither cut short, nor a proxy's login page
    return body


def _copy(url: str, target: str, _pooch: object) -> None:
    urlretrieve(url, target)


def _cause(error: Exception, path: Path) -> str:
    """In our own words, as the libraries' messages quote the address."""
    if status := _status(error):
        return f"the server answered with status {status}"
    if isinstance(error, json.JSONDecodeError | UnicodeError):
        return "the reply is not whole JSON"
    if isinstance(error, OSError):
        return error.strerror or f"the connection failed ({type(error).__name__})"
    return f"its checksum is not that of the published file. To use another version, put it at {path} yourself"
