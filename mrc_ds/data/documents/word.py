"""The text of a Word file as its reader sees it, with tracked changes accepted."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import docx
from docx.oxml import parse_xml
from docx.oxml.ns import qn

from mrc_ds.data.documents.faults import SCANNED, Unreadable
from mrc_ds.data.offsets import is_blank

_MOST_BYTES = 256 << 20  # unpacked, as all the parts of the file are held in memory
_MARGINS = ("header", "footer", "footnotes", "endnotes")
_LEFT_OUT = " | ".join(
    [
        "ancestor::w:del",
        "ancestor::w:moveFrom",
        "ancestor::*[local-name() = 'Fallback']",  # a text box's second copy, for older programs
        "ancestor::w:rt",  # the reading that is printed above Chinese characters
        "ancestor::w:sdt/w:sdtPr/w:showingPlcHdr",  # the prompt in a field that nobody has filled in
        "w:rPr/w:vanish[not(@w:val = '0' or @w:val = 'false')]",  # hidden text
    ]
)


def paragraphs(path: Path) -> list[tuple[str, str]]:
    """The name of each one's place, and its text."""
    with path.open("rb") as file:
        try:
            if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > _MOST_BYTES:
                raise Unreadable(f"It unpacks to more than the limit of {_MOST_BYTES >> 20} MiB. Split it.")
            word = docx.Document(file)
            links = list(word.part.rels.values())
            margins = [
                (name, parse_xml(link.target_part.blob))
                for name in _MARGINS
                for link in links
                if link.reltype.endswith(f"/{name}")
            ]
        except Unreadable:
            raise
        except Exception:  # the library raises many kinds, all for a file that is no whole Word document
            raise Unreadable("It is damaged, needs a password, or is not a Word document.") from None
    body = [(f"paragraph {number}", text) for number, text in enumerate(_texts(word.element), 1)]
    if not body and any(link.reltype.endswith("/image") for link in links):
        raise Unreadable(SCANNED)
    return body + [(name, text) for name, part in margins for text in _texts(part)]


def _texts(part: Any) -> Iterator[str]:
    """python-docx's own list of paragraphs leaves out tables, form fields, text boxes and tracked additions."""
    for paragraph in part.iter(qn("w:p")):
        own = (run for run in paragraph.iter(qn("w:r")) if next(run.iterancestors(qn("w:p"))) is paragraph)
        text = "".join(run.text for run in own if not run.xpath(_LEFT_OUT))
        if not is_blank(text):
            yield text
