"""The public data sets, from their publishers."""

import http.client
import json
import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import urlopen

from mrc_ds.system.errors import UserError, suggest
from mrc_ds.system.files import written_aside
from mrc_ds.system.logs import progress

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
    """Leaves a whole JSON file at `path`, or nothing. A file that is there is kept."""
    if path.exists():
        return
    for pause in (*_PAUSES, None):
        try:
            body = _fetch(url, path.name)
            json.loads(body)  # neither cut short, nor a proxy's login page
        except (OSError, http.client.HTTPException, ValueError) as error:
            cause = "the reply is not whole JSON" if isinstance(error, json.JSONDecodeError) else type(error).__name__
            cause = str(error) if isinstance(error, OSError) else cause
            refused = isinstance(error, HTTPError) and error.code < 500 and error.code not in (408, 429)
            if pause is None or refused:  # the address is not shown, as a mirror's may hold a token
                raise UserError(f"{path.parent.name}/{path.name} could not be downloaded: {cause}.") from None
            log.warning("%s: %s. Trying again.", path.name, cause)
            time.sleep(pause)
        else:
            with written_aside(path) as aside:
                aside.write_bytes(body)
            log.info("Downloaded %s (%.1f MB).", path, len(body) / 1e6)
            return


def _fetch(url: str, label: str) -> bytes:
    blocks = []
    with urlopen(url, timeout=_TIMEOUT) as reply, progress(label, getattr(reply, "length", None), "bytes") as advance:
        while block := reply.read(1 << 18):
            blocks.append(block)
            advance(len(block))
    return b"".join(blocks)
