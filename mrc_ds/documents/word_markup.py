"""Rewrites a Word file's XML so that it says in plain runs what the page shows.

No library that we tried hides text by its style, spells out automatic numbers, and also reads forms and equations.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import cn2an
import roman
from lxml import etree

W = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
_NAMES = {"w": W, "m": "http://schemas.openxmlformats.org/officeDocument/2006/math"}
_UNSEEN = (
    ".//w:del[not(parent::w:rPr or parent::w:trPr)] | .//w:tr[w:trPr/w:del] | .//w:moveFrom | .//w:rt | .//w:rubyPr"
    " | .//*[local-name() = 'Fallback']"  # a text box's second copy, for older programs
    " | .//w:sdt[w:sdtPr/w:showingPlcHdr]"  # the prompt in a field that nobody has filled in
    " | .//w:footnoteReference | .//w:endnoteReference | .//w:commentReference"
)
_WRAPPERS = "moveTo fldSimple customXml smartTag dir bdo hyperlink ruby rubyBase footnote endnote".split()  # noqa: SIM905
_SCAN = 20 * 914400**2  # a picture of twenty square inches, in Word's units, is large enough to be a page
_SYMBOL_FONTS = ("Symbol", "Wingdings", "Wingdings 2", "Wingdings 3", "Webdings")
_EQUATION_PARTS = {"den": "/", "sup": "^", "sub": "_"}  # what stands before each


def _all(element: Any, path: str) -> list[Any]:
    return list(element.xpath(path, namespaces=_NAMES))


def _value(element: Any, path: str, default: str = "") -> str:
    return str(next(iter(_all(element, f"{path}/@w:val")), default))


def _new(parent: Any, name: str, **attributes: str) -> Any:
    return etree.SubElement(parent, f"{{{W}}}{name}", {f"{{{W}}}{key}": value for key, value in attributes.items()})


def _run(text: str) -> Any:
    run = etree.Element(f"{{{W}}}r")
    _new(run, "t").text = text
    return run


def _remove(elements: Sequence[Any]) -> None:
    for element in elements:
        element.getparent().remove(element)


class Markup:
    def __init__(self, styles: Sequence[Any], numbering: Sequence[Any]) -> None:
        self._styles = {own.get(f"{{{W}}}styleId"): own for part in styles for own in _all(part, "w:style")}
        self._numbering = next(iter(numbering), etree.Element("none"))
        self._counts: dict[str, dict[int, int]] = {}  # by list, and by level
        self._begun: set[tuple[str, int]] = set()
        self.caveats: list[str] = []
        self.has_pictures = False

    def settled(self, body: Any) -> Any:
        _remove(_all(body, _UNSEEN))
        self._take_out_drawings(body)
        etree.strip_tags(body, *(f"{{{W}}}{name}" for name in _WRAPPERS))
        for run in _all(body, ".//w:r/w:r")[::-1]:  # the base of a ruby
            run.getparent().addnext(run)
        for equation in _all(body, ".//m:oMathPara | .//m:oMath[not(ancestor::m:oMathPara)]"):
            equation.getparent().replace(equation, _run(_linear(equation)))
        for choices in _all(body, ".//w:ffData/w:ddList"):
            entries, chosen = (
                _all(choices, "w:listEntry/@w:val"),
                _value(choices, "w:result") or _value(choices, "w:default"),
            )
            _all(choices, "ancestor::w:r")[-1].addprevious(_run("".join(entries[int(chosen or 0) :][:1])))
        for element in _all(body, ".//w:br | .//w:cr | .//w:ptab"):  # mammoth passes over a break of the page
            element.attrib.clear()
            element.tag = f"{{{W}}}{'tab' if element.tag.endswith('ptab') else 'br'}"
        for paragraph in _all(body, ".//w:p"):
            self._settle_paragraph(paragraph)
        return body

    def _take_out_drawings(self, body: Any) -> None:
        for box in _all(body, ".//w:txbxContent")[::-1]:
            for block in list(box)[::-1]:
                _all(box, "ancestor::w:p")[-1].addnext(block)
        for drawing in _all(body, ".//w:drawing | .//w:pict | .//w:object"):
            is_picture = bool(_all(drawing, ".//*[local-name() = 'blip' or local-name() = 'imagedata']"))
            self.has_pictures |= is_picture
            if is_picture and _area(drawing) >= _SCAN:
                self.caveats.append("It has pictures as large as a page, which may be scanned, and were not read.")
            if _all(drawing, "self::w:object | .//*[local-name() = 'chart' or local-name() = 'relIds']"):
                self.caveats.append("Its charts, diagrams or embedded objects were not read.")
        if _all(body, ".//w:altChunk"):
            self.caveats.append("It holds another file, which was not read. Open it in Word and save it again.")
        _remove(_all(body, ".//w:drawing | .//w:pict | .//w:object | .//w:altChunk"))

    def _inherited(self, style: str) -> Iterator[Any]:
        """The style, and then those that it is based on."""
        seen = set()
        while style in self._styles and style not in seen:
            seen.add(style)
            yield self._styles[style]
            style = _value(self._styles[style], "w:basedOn")

    def _settle_paragraph(self, paragraph: Any) -> None:
        styles = list(self._inherited(_value(paragraph, "w:pPr/w:pStyle")))
        number = self._number([paragraph, *styles])
        for run in _all(paragraph, ".//w:r"):
            owners = [run, *self._inherited(_value(run, "w:rPr/w:rStyle")), *styles]
            looks = {
                etree.QName(look).localname: look for owner in owners[::-1] for look in owner.iterfind(f"{{{W}}}rPr/*")
            }
            values = {name: look.get(f"{{{W}}}val", "on") for name, look in looks.items()}
            _remove(run.findall(f"{{{W}}}rPr"))
            if any(values.get(name) in ("on", "true", "1") for name in ("vanish", "strike", "dstrike")):
                _remove([own for own in run if own.tag != f"{{{W}}}fldChar"])
            if values.get("vertAlign") == "superscript":
                _new(_new(run, "rPr"), "vertAlign", val="superscript")
            if (font := looks["rFonts"].get(f"{{{W}}}ascii") if "rFonts" in looks else None) in _SYMBOL_FONTS:
                for text in run.findall(f"{{{W}}}t"):
                    for letter in text.text or "":
                        text.addprevious(_new(run, "sym", font=str(font), char=f"{ord(letter):04X}"))
                    run.remove(text)
        _remove(_all(paragraph, "w:pPr"))
        if number and _all(paragraph, ".//w:t"):
            paragraph.insert(0, _run(f"{number} "))

    def _number(self, owners: Sequence[Any]) -> str:
        """What automatic numbering prints before the paragraph, such as `Article 9` or `2.1`. It counts that in."""
        id, depth = (
            next(filter(None, (_value(owner, f"w:pPr/w:numPr/w:{name}") for owner in owners)), "0")
            for name in ("numId", "ilvl")
        )
        own = next(iter(_all(self._numbering, f"w:num[@w:numId = '{int(id)}']")), None)
        if own is None:
            return ""
        shared, level = str(int(_value(own, "w:abstractNumId", "0"))), int(depth)

        def fact(at: int, name: str, default: str) -> str:
            usual = _value(
                self._numbering, f"w:abstractNum[@w:abstractNumId = '{shared}']/w:lvl[@w:ilvl = '{at}']/w:{name}"
            )
            return _value(own, f"w:lvlOverride[@w:ilvl = '{at}']/w:lvl/w:{name}", usual or default)

        counts = {at: count for at, count in self._counts.get(shared, {}).items() if at <= level}
        restart = _value(own, f"w:lvlOverride[@w:ilvl = '{level}']/w:startOverride") * ((id, level) not in self._begun)
        counts[level] = int(restart or (counts[level] + 1 if level in counts else fact(level, "start", "1")))
        self._counts[shared] = counts
        self._begun.add((id, level))
        text = "•" if fact(level, "numFmt", "") == "bullet" else fact(level, "lvlText", "")
        is_legal = _all(self._numbering, f"*[@w:abstractNumId = '{shared}']/w:lvl[@w:ilvl = '{level}']/w:isLgl")
        for at in range(level + 1):
            form = "decimal" if is_legal else fact(at, "numFmt", "decimal")
            text = text.replace(f"%{at + 1}", _spelt(counts.get(at) or int(fact(at, "start", "1")), form))
        return text


def _spelt(number: int, form: str) -> str:
    if form.endswith("Letter") and 0 < number < 260:
        text = chr(ord("a") + (number - 1) % 26) * ((number - 1) // 26 + 1)
    elif form.endswith("Roman") and 0 < number < 4000:
        text = roman.toRoman(number).lower()
    elif form.startswith(("chinese", "taiwanese", "japanese", "ideographDigital")):
        text = cn2an.an2cn(number, "up" if "Legal" in form else "low")
    else:
        text = {"none": "", "decimalZero": f"{number:02}"}.get(form, str(number))
    return text.upper() if form.startswith("upper") else text


def _area(drawing: Any) -> float:
    for extent in _all(drawing, ".//*[local-name() = 'extent']"):
        return float(extent.get("cx", 0)) * float(extent.get("cy", 0))
    for style in _all(drawing, ".//*[local-name() = 'shape']/@style"):  # an older drawing, in points
        sizes = dict(part.partition(":")[::2] for part in style.replace(" ", "").split(";"))
        if all(sizes.get(side, "").endswith("pt") for side in ("width", "height")):
            return float(sizes["width"][:-2]) * float(sizes["height"][:-2]) * 12700**2
    return 0


def _linear(element: Any) -> str:
    """An equation on one line, as in 1/2 or 10^6."""
    name = etree.QName(element).localname
    text = (element.text or "") if name == "t" else "".join(map(_linear, element))
    if name == "d":
        return _value(element, "m:dPr/m:begChr", "(") + text + _value(element, "m:dPr/m:endChr", ")")
    if name in ("num", "rad", *_EQUATION_PARTS) and text:
        text = text if text.replace(".", "").isalnum() else f"({text})"
        return {"rad": "√", **_EQUATION_PARTS}.get(name, "") + text
    return f" {text}" if name == "f" and element.getprevious() is not None else text  # 2 1/2 is not 21/2
