"""A PDF's text. pdf_oxide gives its pieces and their places, and PDFium its forms, pictures and a second opinion."""

import ctypes
import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import pdf_oxide
import pypdfium2 as pdfium
from pypdfium2 import raw

from mrc_ds.data.offsets import is_blank
from mrc_ds.documents.document import BLOCK, SCANNED, Document, Unreadable, check_length, listed
from mrc_ds.documents.flow import pieces_of
from mrc_ds.documents.layout import Line, Span, lines_of

_LONGEST_STAMP = 100  # characters that a scanner or a signing service may print on a page that is a picture
_HIDDEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_TICKED_FIELDS = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
_CHOICE_FIELDS = (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX)
_NO_LETTER = re.compile("[\0-\x08\ufffd\ue000-\uf8ff]")
# Both libraries turn Arabic's ligature of lam and alef round. After the article's alef, that order cannot occur.
_TURNED_LIGATURE = re.compile("ا([اأإآ])ل")
_PICTURES = "These pages are pictures, so they may be scanned, and were not read"
_DAMAGED = "These pages are damaged, and were not read whole"
_GARBLED = "These pages have a font that does not say what its letters are, so they need OCR, and were not read"


def read(path: Path) -> Document:
    pages: list[list[Line]] = []
    entries, unread, length = [], defaultdict(list), 0
    try:
        with path.open("rb") as file, closing(pdfium.PdfDocument(file)) as pdf:
            pdf.init_forms()
            placed = _Placed(path)
            for number in range(1, len(pdf) + 1):
                try:
                    with closing(pdf[number - 1]) as page, closing(page.get_textpage()) as layer:
                        check_length(length := length + layer.count_chars())
                        lines, fault = _lines(page, layer, *placed.spans(number - 1))
                        entries += [(f"page {number}", BLOCK, text) for text in _filled_in(pdf.formenv, page, layer)]
                except pdfium.PdfiumError:
                    lines, fault = [], _DAMAGED
                pages.append(lines)
                unread[fault].append(number)
    except pdfium.PdfiumError as error:
        is_locked = error.err_code == raw.FPDF_ERR_PASSWORD
        raise Unreadable("It needs a password." if is_locked else "It is damaged, or not a PDF.") from None
    caveats = [f"{fault}: {listed(numbers)}." for fault, numbers in unread.items() if fault]
    document = Document.of([*pieces_of(pages), *entries], caveats)
    if caveats and not document.text:
        raise Unreadable(SCANNED if _PICTURES in unread else document.caveat)
    return document


class _Placed:
    """pdf_oxide reads a stream that it cannot unpack as an empty one, and says so only in its log."""

    def __init__(self, path: Path) -> None:
        self._log, logger = BufferingHandler(1 << 20), logging.getLogger("pdf_oxide")
        logger.handlers, logger.propagate = [self._log], False
        try:
            self._pdf: Any = pdf_oxide.PdfDocument(str(path))
        except (OSError, RuntimeError, ValueError):
            self._pdf = None

    def spans(self, page: int) -> tuple[list[Span], bool]:
        """With whether the page is damaged. Where this library fails, there are none, and PDFium's text is taken."""
        self._log.flush()
        try:
            found = self._pdf.extract_spans(page) if self._pdf else []
        except (OSError, RuntimeError, ValueError):
            found = []
        spans = [
            Span(_TURNED_LIGATURE.sub(r"ال\1", own.text), left, left + width, y, abs(own.font_size) or 1)
            for own in found
            for left, y, width, _ in [own.bbox]
        ]
        return spans, any(re.search("decompress|corrupt", record.getMessage()) for record in self._log.buffer)


def _lines(page: Any, layer: Any, spans: list[Span], is_damaged: bool) -> tuple[list[Line], str]:
    """With what is wrong with the page, if anything."""
    text = layer.get_text_range()
    if is_damaged and is_blank(text):
        return [], _DAMAGED
    if _is_picture(page, text):
        return [], _PICTURES
    letters, placed = "".join(text.split()), "".join("".join(span.text for span in spans).split())
    if all(len(_NO_LETTER.findall(own)) > len(own) / 2 for own in (letters, placed or letters)):
        return [], _GARBLED
    if len(placed) < 0.9 * len(letters) or _is_sideways(layer):
        lines = re.sub("[\x02\ufffe]", "-\n", text).splitlines()  # its mark for a hyphen at a line's end
        spans = [Span(line, 0, len(line) / 2, -1.2 * number, 1) for number, line in enumerate(lines)]
    return lines_of(spans), _DAMAGED if is_damaged else ""


def _is_sideways(layer: Any) -> bool:
    """Whether most of the text does not run from side to side, as on a turned page or in vertical Chinese."""
    places = range(0, layer.count_chars() - 1, max(layer.count_chars() // 20, 1))
    steps = ([layer.get_charbox(place + step, loose=True) for step in (0, 1)] for place in places)
    downward = [abs(a[1] - b[1]) > abs(a[0] - b[0]) for a, b in steps]
    is_turned = [abs(math.sin(raw.FPDFText_GetCharAngle(layer, place) / 2)) > 0.5 for place in places]
    return len(downward) > 4 and max(sum(downward), sum(is_turned)) > 0.6 * len(downward)


def _is_picture(page: Any, text: str) -> bool:
    if len(text.strip()) > _LONGEST_STAMP:
        return False
    segments = sum(raw.FPDFPath_CountSegments(path) for path in page.get_objects([raw.FPDF_PAGEOBJ_PATH]))
    if is_blank(text) and segments > 200:  # letters may be drawn as outlines, but a rule or a frame is no text
        return True
    covered = 0.0
    for part in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
        area = 1.0
        while part is not None:  # an image fills the unit square, which each form object around it scales again
            a, b, c, d, *_ = part.get_matrix().get()
            area, part = area * abs(a * d - b * c), part.container
        covered += area
    return bool(covered > page.get_width() * page.get_height() * (0.02 if is_blank(text) else 0.5))


def _filled_in(form: Any, page: Any, layer: Any) -> Iterator[str]:
    """What was typed into a form or onto the page, which is no part of its text. Each entry follows its label."""
    for number in range(raw.FPDFPage_GetAnnotCount(page)):
        entry = raw.FPDFPage_GetAnnot(page, number)
        kind, box, value, name = raw.FPDFAnnot_GetSubtype(entry), raw.FS_RECTF(), "", ""
        raw.FPDFAnnot_GetRect(entry, box)
        if raw.FPDFAnnot_GetFlags(entry) & _HIDDEN or box.right == box.left or box.top == box.bottom:
            pass
        elif kind == raw.FPDF_ANNOT_FREETEXT:
            value = _text_from(raw.FPDFAnnot_GetStringValue, entry, b"Contents")
        elif kind == raw.FPDF_ANNOT_WIDGET and form:
            value, name = _shown_in(form, entry), _text_from(raw.FPDFAnnot_GetFormFieldAlternateName, form, entry)
        raw.FPDFPage_CloseAnnot(entry)
        if not is_blank(value):
            label = name or layer.get_text_bounded(0, box.bottom, box.left, box.top)  # what is printed to its left
            yield f"{label.strip().rstrip(':')}: {value}" if label.strip() else value


def _shown_in(form: Any, field: Any) -> str:
    kind = raw.FPDFAnnot_GetFormFieldType(form, field)
    if kind in _TICKED_FIELDS and not raw.FPDFAnnot_IsChecked(form, field):
        return ""
    options = range(raw.FPDFAnnot_GetOptionCount(form, field)) if kind in _CHOICE_FIELDS else ()
    chosen = [option for option in options if raw.FPDFAnnot_IsOptionSelected(form, field, option)]
    labels = "; ".join(_text_from(raw.FPDFAnnot_GetOptionLabel, form, field, option) for option in chosen)
    return labels or _text_from(raw.FPDFAnnot_GetFormFieldValue, form, field)  # a choice's value is only its code


def _text_from(function: Callable[..., int], *arguments: Any) -> str:
    """PDFium says how many bytes of UTF-16 it has, and then fills a buffer of that size."""
    size = function(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size)
    function(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw.decode("utf-16-le", errors="replace").rstrip("\0")
