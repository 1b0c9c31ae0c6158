"""Finding documents in folders, reading their text, and saying where an answer stands."""

import os
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mrc_ds.data.documents.faults import SCANNED, Unreadable
from mrc_ds.data.offsets import is_blank
from mrc_ds.data.reading.repairs import MAX_PASSAGE_CHARACTERS, whole_characters
from mrc_ds.system.errors import UserError, first_line
from mrc_ds.system.extras import require_extra
from mrc_ds.system.text import decode, encoding_of

_TEXT_SUFFIXES = ("", ".txt", ".text", ".md", ".markdown", ".rst")
# Hidden files, Office's locks, editors' backups, and what Windows and macOS leave in folders and archives.
_CLUTTER = re.compile(r"\..*|~\$.*|.*~|thumbs\.db|desktop\.ini|__macosx", re.IGNORECASE | re.DOTALL)
_MOST_TEXT_BYTES = 4 * MAX_PASSAGE_CHARACTERS
_PAGES_NAMED = 10


class Document(NamedTuple):
    text: str  # every line ends in \n alone
    # For a file without lines: where each page or paragraph starts in the text, and what it is called.
    starts: Sequence[int] = ()
    names: Sequence[str] = ()
    caveat: str = ""  # says what could not be read, if that is only a part

    def place_of(self, offset: int) -> int | str | None:
        """The number of the line, or a name such as "page 3". A yes or a no has no place."""
        if offset < 0:
            return None
        if self.starts:
            return self.names[bisect_right(self.starts, offset) - 1]
        return self.text.count("\n", 0, offset) + 1


def files_below(folder: Path, above: tuple[str, ...] = ()) -> Iterator[Path]:
    """In path order. Links are followed, except back up. A folder that cannot be listed stands for its files."""
    own = os.path.realpath(folder)
    if any(Path(passed).is_relative_to(own) for passed in above):
        return
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        yield folder
        return
    for path in (folder / name for name in names if not _CLUTTER.fullmatch(name)):
        yield from files_below(path, (*above, own)) if os.path.isdir(path) else [path]


def needs_library(path: Path) -> bool:
    return path.suffix.lower() in _READERS


def is_document(path: Path) -> bool:
    return needs_library(path) or path.suffix.lower() in _TEXT_SUFFIXES


def read_document(path: Path, encoding: str | None = None) -> Document:
    """Raises `Unreadable` for whatever is wrong with this one file."""
    try:
        if path.is_dir():
            raise Unreadable("This folder cannot be listed.")
        if not path.is_file():
            raise Unreadable("It is a broken link, or no regular file.")
        if not is_document(path):
            raise Unreadable(f"Files ending in {path.suffix} are not read. Save it as text, Markdown, PDF or .docx.")
        document = _READERS[path.suffix.lower()](path) if needs_library(path) else _plain(path, encoding)
    except OSError as error:
        raise Unreadable(f"It cannot be read: {error.strerror or first_line(error)}.") from None
    except UserError as error:  # a library is not installed
        raise Unreadable(str(error)) from None
    if is_blank(document.text):
        raise Unreadable("It holds no text.")
    return document


def _check_length(characters: int) -> None:
    if characters > MAX_PASSAGE_CHARACTERS:
        raise Unreadable(f"It is over the limit of {MAX_PASSAGE_CHARACTERS:,} characters. Split it.")


def _tidy(text: str) -> str:
    """The model would read what people cannot see: a system's line endings, no-break spaces and trailing blanks."""
    lines = re.split(r"\r\n?|\n", re.sub("[\xa0\u2007\u202f]", " ", text))
    return whole_characters("\n".join(line.rstrip() for line in lines).rstrip())


def _plain(path: Path, encoding: str | None) -> Document:
    if path.stat().st_size > _MOST_TEXT_BYTES:
        raise Unreadable(f"It is over the limit of {_MOST_TEXT_BYTES:,} bytes. Split it.")
    data = path.read_bytes()
    try:  # A folder mixes encodings, so the one that is named for its old files must not garble the others.
        text = _tidy(decode(data, path, encoding and encoding_of(data, encoding)))
    except UserError:
        raise Unreadable(
            f"It is not {encoding} text." if encoding else "It is not text, or needs its encoding named in --encoding."
        ) from None
    _check_length(len(text))
    return Document(text)


def _joined(pieces: Iterable[tuple[str, str]]) -> Document:
    """From the name and the text of each page or paragraph."""
    starts, names, texts, length = [], [], [], 0
    for name, text in pieces:
        starts.append(length)
        names.append(name)
        texts.append(_tidy(text))
        _check_length(length := length + len(texts[-1]) + 1)
    return Document("\n".join(texts), starts, names)


def _pdf(path: Path) -> Document:
    require_extra("documents", "pypdfium2")
    from mrc_ds.data.documents import pdf

    texts, length = [], 0
    for text in pdf.pages(path):
        _check_length(length := length + len(text or ""))
        texts.append(text)
    pages = pdf.rejoin_words([text or "" for text in texts])
    document = _joined((f"page {number}", text) for number, text in enumerate(pages, 1))
    pictures = [number for number, text in enumerate(texts, 1) if text is None]
    if not pictures:
        return document
    if is_blank(document.text):
        raise Unreadable(SCANNED)
    listed = ", ".join(map(str, pictures[:_PAGES_NAMED])) + (", …" if len(pictures) > _PAGES_NAMED else "")
    return document._replace(caveat=f"These pages are pictures, so they may be scanned, and were not read: {listed}.")


def _word(path: Path) -> Document:
    require_extra("documents", "docx")
    from mrc_ds.data.documents import word

    return _joined(word.paragraphs(path))


_READERS: dict[str, Callable[[Path], Document]] = {".pdf": _pdf, ".docx": _word}
