"""What a workbook's cell shows. A spreadsheet stores the typed answers $5, 12% and 007 as 5, 0.12 and 7."""

import datetime
from typing import Any

from openpyxl.utils.escape import unescape

from mrc_ds.data.formats.number_formats import format_moment, format_number

# The separators in a number, and a date in the short format, follow the region of whoever opens the file.
_REGIONS = ("en", "de", "fr", "de_CH")
_REGIONAL_FORMATS = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd h:mm"}  # as openpyxl names them
# A spreadsheet takes a typed date apart and shows it in a form of its own. These are the usual ways to type one.
_DATES = (
    *("yyyy-mm-dd", "yyyy/mm/dd", "yyyy/m/d", 'yyyy"年"m"月"d"日"', "mmmm d, yyyy", "d mmmm yyyy", "mmm d, yyyy"),
    *("d mmm yyyy", "m/d/yyyy", "mm/dd/yyyy", "d/m/yyyy", "dd/mm/yyyy", "d.m.yyyy", "dd.mm.yyyy"),
)
_PARTS_OF_DATES = {"mmm-yy": ("mmmm yyyy", "mmm yyyy"), "d-mmm": ("mmmm d", "d mmmm")}


def spellings(cell: Any) -> list[Any]:
    """The cell as the sheet shows it, and then the other ways in which its author may have seen or typed it."""
    value = cell.value
    if isinstance(value, str | bool):
        return [unescape(value) if isinstance(value, str) else value]
    code = _REGIONAL_FORMATS.get(cell.number_format, cell.number_format)
    try:
        if isinstance(value, int | float):
            texts = [format_number(value, code, region) for region in _REGIONS]
        else:
            is_day = isinstance(value, datetime.date) and value.timetuple()[3:6] == (0, 0, 0)
            texts = [format_moment(value, form) for form in (code, *(_PARTS_OF_DATES.get(code, _DATES) * is_day))]
    except (ArithmeticError, ValueError):  # a code that is not valid, or a value that it cannot hold
        texts = []
    return list(dict.fromkeys(filter(None, texts))) or [str(value).removesuffix(" 00:00:00").removesuffix(".0")]
