"""A user's file as bytes, and as text."""

import gzip
import logging
import zlib
from pathlib import Path

from mrc_ds.system.errors import UserError

log = logging.getLogger(__name__)

MAX_UNPACKED_BYTES = 2 << 30
# Fewer candidates make the detector right more often on short files. `--encoding` takes any other.
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_OLDER = ("gb18030", "big5", "cp932", "cp949", "cp1252", "cp1251")


def require_file(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"{path} is a folder, not a file." if path.is_dir() else f"{path} does not exist.")


def check_size(path: Path, size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise UserError(
            f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB. Split it into several files."
        )


def read_bytes(path: Path) -> bytes:
    """The file's content, unpacked if it is gzipped."""
    require_file(path)
    check_size(path, path.stat().st_size)
    try:
        data = path.read_bytes()
        if not data.startswith(b"\x1f\x8b"):
            return data
        with gzip.open(path) as file:
            check_size(path, file.seek(MAX_UNPACKED_BYTES + 1))  # seeking unpacks without keeping anything
        return gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {error}.") from None


def encoding_of(data: bytes, older: str | None = None) -> str | None:
    """None if it is no text. `older` is the encoding that it has if it is not Unicode, where that is known."""
    import chardet

    candidates = (*_UNICODE, older) if older else (*_UNICODE, *_OLDER)
    try:
        return chardet.detect(
            data, max_bytes=max(len(data), 1), include_encodings=candidates, no_match_encoding=older or "cp1252"
        )["encoding"]
    except ValueError:
        raise UserError(f"--encoding: we know no text encoding called {older!r}.") from None


def decode(data: bytes, path: Path, encoding: str | None = None) -> str:
    name = encoding or encoding_of(data)
    if name is None:
        raise UserError(f"{path} is not a text file. Save it as JSON, JSON Lines, CSV, TSV, .xlsx or Parquet.")
    try:
        text = data.decode(name)
    except LookupError:
        raise UserError(f"--encoding: Python knows no text encoding called {name!r}.") from None
    except UnicodeError as error:
        raise UserError(f"{path} is not valid {name}: {error}. Name its encoding with --encoding.") from None
    if not encoding and not name.lower().startswith(("utf", "ascii")):
        log.info("%s: read as %s. If that is wrong, pass --encoding.", path, name)
    return text.removeprefix("\ufeff")


def read_text(path: Path, encoding: str | None = None) -> str:
    return decode(read_bytes(path), path, encoding)
