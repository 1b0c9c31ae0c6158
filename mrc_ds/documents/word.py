"""A Word file as its reader sees it. mammoth makes HTML of it, once `word_markup.py` has settled the rest."""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lxml.html
import mammoth
from lxml import etree

from mrc_ds.documents.cells import cell_texts
from mrc_ds.documents.document import BLOCK, PARAGRAPH, SCANNED, Document, Unreadable, raised
from mrc_ds.documents.word_markup import Markup, W

_MOST_BYTES = 32 << 20  # of a part's XML, unpacked
_MARGINS = ("header", "footer", "footnotes", "endnotes")
_STRICT = {
    b"http://purl.oclc.org/ooxml/wordprocessingml/main": W.encode(),
    b"http://purl.oclc.org/ooxml/officeDocument/math": b"http://schemas.openxmlformats.org/officeDocument/2006/math",
}


def read(path: Path) -> Document:
    try:
        with zipfile.ZipFile(path) as package:
            main = _related(package, "", "officeDocument")[0]
            styles, numbering = (_parts(package, main, kind) for kind in ("styles", "numbering"))
            markup = Markup(styles, numbering)
            body = list(_texts(markup.settled(_xml(package, main).find(f"{{{W}}}body"))))
            has_pictures = markup.has_pictures
            margins = [
                (name, BLOCK, text)
                for name in _MARGINS
                for part in _parts(package, main, name)
                for _, text in _texts(markup.settled(part))
            ]
    except (zipfile.BadZipFile, etree.XMLSyntaxError, LookupError, ValueError, AttributeError, TypeError, EOFError):
        raise Unreadable("It is damaged, needs a password, or is not a Word document.") from None
    if not body and has_pictures:
        raise Unreadable(SCANNED)
    numbered = ((f"paragraph {number}", *piece) for number, piece in enumerate(body, 1))
    return Document.of([*numbered, *dict.fromkeys(margins)], markup.caveats)


def _xml(package: zipfile.ZipFile, name: str) -> Any:
    if package.getinfo(name).file_size > _MOST_BYTES:
        raise Unreadable(f"Its text unpacks to more than the limit of {_MOST_BYTES >> 20} MiB. Split it.")
    data = package.read(name)
    for strict, usual in _STRICT.items():
        data = data.replace(strict, usual)
    return etree.fromstring(data, etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True))


def _related(package: zipfile.ZipFile, part: str, kind: str) -> list[str]:
    folder, name = posixpath.split(part)
    listing = posixpath.join(folder, "_rels", f"{name}.rels")
    links = _xml(package, listing) if listing in package.namelist() else []
    targets = (link.get("Target") for link in links if link.get("Type", "").endswith(f"/{kind}"))
    return [posixpath.normpath(posixpath.join("/", folder, target)).lstrip("/") for target in targets]


def _parts(package: zipfile.ZipFile, main: str, kind: str) -> list[Any]:
    return [_xml(package, name) for name in _related(package, main, kind) if name in package.namelist()]


def _texts(body: Any) -> Iterator[tuple[str, str]]:
    """Each paragraph and cell, with what parts it from the one before. mammoth is given nothing but this text."""
    document = etree.Element(f"{{{W}}}document", nsmap={"w": W})
    etree.SubElement(document, f"{{{W}}}body").extend(body)
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as package:
        package.writestr("word/document.xml", etree.tostring(document))
    html = mammoth.convert_to_html(packed, include_default_style_map=False, include_embedded_style_map=False).value
    page, parting = lxml.html.fragment_fromstring(html, create_parent=True), PARAGRAPH
    for element in page.iter("sup", "br", "input"):
        ticked = "☒" if element.get("checked") else "☐"
        text = {"sup": raised(element.text_content()), "br": "\n", "input": ticked}[element.tag]
        element[:], element.text = [], text
    for element in page:
        if element.tag == "table":
            yield from ((BLOCK, text) for text in _cells(element))
            parting = BLOCK
        elif text := _paragraph(element):
            yield parting, text
            parting = PARAGRAPH


def _paragraph(element: Any) -> str:
    return "\n".join(re.sub(" +", " ", line) for line in element.text_content().split("\n") if line.strip())


def _cells(table: Any) -> list[str]:
    """A cell that is merged over several rows counts for each, and a heading for each of its columns."""
    rows: list[dict[int, str]] = [{} for _ in table.xpath("tr | */tr")]
    for number, row in enumerate(table.xpath("tr | */tr")):
        for cell in row:
            texts = (BLOCK.join(_cells(part)) if part.tag == "table" else _paragraph(part) for part in cell)
            text, first = (
                PARAGRAPH.join(filter(None, texts)),
                min(set(range(len(rows[number]) + 1)) - set(rows[number])),
            )
            for below in rows[number : number + int(cell.get("rowspan", 1))]:
                columns = range(first, first + min(int(cell.get("colspan", 1)), 64))
                is_heading = number == 0 and len(row) > 1 and cell.tag == "th"
                below |= {column: text if column == first or is_heading else "" for column in columns}
    grid = [[row[column] for column in sorted(row)] for row in rows]
    titles = 0
    while titles < len(grid) - 1 and len(grid[titles]) > 1 and not any(grid[titles][1:]):
        titles += 1
    return [*(row[0] for row in grid[:titles] if row[0]), *cell_texts(grid[titles:], bool(table.xpath("thead")))]
