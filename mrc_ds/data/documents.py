"""People's documents as passages: finding them in folders, reading their text, and saying where an answer stands."""

import os
import re
import zipfile
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from mrc_ds.data.offsets import is_blank
from mrc_ds.data.reading.repairs import MAX_PASSAGE_CHARACTERS, whole_characters
from mrc_ds.system.errors import UserError, first_line
from mrc_ds.system.extras import require_extra
from mrc_ds.system.text import decode

_TEXT_SUFFIXES = ("", ".txt", ".text", ".md", ".markdown", ".rst")
# Hidden files, Office's locks, editors' backups, and what Windows and macOS leave in folders and archives.
_CLUTTER = re.compile(r"\..*|~\$.*|.*~|thumbs\.db|desktop\.ini|__macosx", re.IGNORECASE | re.DOTALL)
_MOST_TEXT_BYTES = 4 * MAX_PASSAGE_CHARACTERS
_MOST_WORD_BYTES = 256 << 20  # unpacked, as all the parts of a Word file are held in memory
_PAGES_NAMED = 10
_WORD = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
# Word stores a text box twice, once for older programs, and a moved text also at its former place.
_WORD_COPIES = ("{http://schemas.openxmlformats.org/markup-compatibility/2006}Fallback", f"{_WORD}moveFrom")
_WORD_MARGINS = ("header", "footer", "footnotes", "endnotes")


class Unreadable(Exception):
    """The message says why, in a sentence that a table can show beside the file's name."""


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
    if (own := os.path.realpath(folder)) in above:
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
    try:
        text = _tidy(decode(path.read_bytes(), path, encoding))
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
    import pypdfium2 as pdfium

    pictures: list[int] = []  # the pages that show something but have no text

    def pages(pdf: Any) -> Iterator[tuple[str, str]]:
        for number in range(1, len(pdf) + 1):
            with closing(pdf[number - 1]) as page, closing(page.get_textpage()) as layer:
                # PDFium joins a word that a hyphen has split over two lines, and leaves a mark of its own there.
                text = re.sub("[\x02\ufffe]", "-", layer.get_text_range())
                if is_blank(text) and next(page.get_objects(), None) is not None:
                    pictures.append(number)
            yield f"page {number}", text

    try:
        with path.open("rb") as file, closing(pdfium.PdfDocument(file)) as pdf:
            document = _joined(pages(pdf))
    except pdfium.PdfiumError as error:
        is_locked = error.err_code == pdfium.raw.FPDF_ERR_PASSWORD
        raise Unreadable("It needs a password." if is_locked else "It is damaged, or not a PDF.") from None
    if not pictures:
        return document
    if is_blank(document.text):
        raise Unreadable("It holds no text, so it is probably scanned. Run OCR on it first.")
    listed = ", ".join(map(str, pictures[:_PAGES_NAMED])) + (", …" if len(pictures) > _PAGES_NAMED else "")
    return document._replace(caveat=f"These pages hold no text, so they may be scanned, and were not read: {listed}.")


def _word(path: Path) -> Document:
    require_extra("documents", "docx")
    import docx
    from docx.oxml import parse_xml

    with path.open("rb") as file:
        try:
            if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > _MOST_WORD_BYTES:
                raise Unreadable(f"It unpacks to more than the limit of {_MOST_WORD_BYTES >> 20} MiB. Split it.")
            word = docx.Document(file)
            margins = [
                (name, parse_xml(link.target_part.blob))
                for name in _WORD_MARGINS
                for link in word.part.rels.values()
                if link.reltype.endswith(f"/{name}")
            ]
        except Unreadable:
            raise
        except Exception:  # the library raises many kinds, all for a file that is no whole Word document
            raise Unreadable("It is damaged, needs a password, or is not a Word document.") from None
    pieces = [(f"paragraph {number}", text) for number, text in enumerate(_paragraphs(word.element), 1)]
    pieces += [(name, text) for name, part in margins for text in _paragraphs(part)]
    if not pieces and any(link.reltype.endswith("/image") for link in word.part.rels.values()):
        raise Unreadable("It holds pictures but no text, so it is probably scanned. Run OCR on it first.")
    return _joined(pieces)


def _paragraphs(part: Any) -> Iterator[str]:
    """Those that hold text. python-docx's own list leaves out tables, form fields, text boxes and tracked additions."""
    for paragraph in part.iter(f"{_WORD}p"):
        own = (run for run in paragraph.iter(f"{_WORD}r") if next(run.iterancestors(f"{_WORD}p")) is paragraph)
        text = "".join(run.text for run in own if not list(run.iterancestors(*_WORD_COPIES)))
        if not is_blank(text):
            yield text


_READERS: dict[str, Callable[[Path], Document]] = {".pdf": _pdf, ".docx": _word}
