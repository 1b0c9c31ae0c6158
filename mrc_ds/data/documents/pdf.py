"""The text of a PDF's pages, through PDFium."""

import ctypes
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from mrc_ds.data.documents.faults import Unreadable
from mrc_ds.data.offsets import is_blank

_LONGEST_STAMP = 100  # characters that a scanner or a signing service may print on a page that is a picture
_TICKED_FIELDS = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
# PDFium joins a word that a hyphen has split over two lines, and leaves a mark of its own there.
_SPLIT_WORD = re.compile(r"\b(\w*+)[\x02\ufffe](\w*)")


def pages(path: Path) -> Iterator[str | None]:
    """None for a page that is only a picture."""
    try:
        with path.open("rb") as file, closing(pdfium.PdfDocument(file)) as pdf:
            pdf.init_forms()
            for number in range(len(pdf)):
                with closing(pdf[number]) as page, closing(page.get_textpage()) as layer:
                    text = "\n".join([layer.get_text_range(), *_filled_in(pdf.formenv, page, layer)])
                    is_picture = _is_picture(page, text)
                yield None if is_picture else text
    except pdfium.PdfiumError as error:
        is_locked = error.err_code == raw.FPDF_ERR_PASSWORD
        raise Unreadable("It needs a password." if is_locked else "It is damaged, or not a PDF.") from None


def _is_picture(page: Any, text: str) -> bool:
    if is_blank(text):
        return next(page.get_objects(), None) is not None
    if len(text.strip()) > _LONGEST_STAMP:
        return False
    boxes = (image.get_bounds() for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    covered = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
    return bool(covered > page.get_width() * page.get_height() / 2)


def _filled_in(form: Any, page: Any, layer: Any) -> Iterator[str]:
    """What was typed into a form or onto the page, which is no part of its text. Each entry follows its label."""
    for number in range(raw.FPDFPage_GetAnnotCount(page)):
        entry = raw.FPDFPage_GetAnnot(page, number)
        kind, box, value, name = raw.FPDFAnnot_GetSubtype(entry), raw.FS_RECTF(), "", ""
        raw.FPDFAnnot_GetRect(entry, box)
        if kind == raw.FPDF_ANNOT_FREETEXT:
            value = _text_from(raw.FPDFAnnot_GetStringValue, entry, b"Contents")
        elif kind == raw.FPDF_ANNOT_WIDGET and form:
            is_box = raw.FPDFAnnot_GetFormFieldType(form, entry) in _TICKED_FIELDS
            if not is_box or raw.FPDFAnnot_IsChecked(form, entry):
                value = _text_from(raw.FPDFAnnot_GetFormFieldValue, form, entry)
            name = _text_from(raw.FPDFAnnot_GetFormFieldAlternateName, form, entry)
        raw.FPDFPage_CloseAnnot(entry)
        if not is_blank(value):
            label = name or layer.get_text_bounded(0, box.bottom, box.left, box.top)  # what is printed to its left
            yield f"{label.strip().rstrip(':')}: {value}" if label.strip() else value


def _text_from(function: Callable[..., int], *arguments: Any) -> str:
    """PDFium says how many bytes of UTF-16 it has, and then fills a buffer of that size."""
    size = function(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size)
    function(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw.decode("utf-16-le", errors="replace").rstrip("\0")


def rejoin_words(texts: Sequence[str]) -> list[str]:
    """A hyphen at a line's end may belong to its word. It goes only if the document also has the word without it."""
    words = {word for text in texts for word in re.findall(r"\w+", text.lower())}

    def joined(split: re.Match[str]) -> str:
        return split[1] + ("" if (split[1] + split[2]).lower() in words else "-") + split[2]

    return [_SPLIT_WORD.sub(joined, text) for text in texts]
