"""Small PDF files, written out object by object, and Word files from their XML."""

import docx
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from mrc_ds.documents.folders import Source
from mrc_ds.documents.reading import read_documents

DAMAGED = "x^ these bytes are no packed stream"
# Every character is half an em wide, and its code is its Unicode.
_UNICODE_FONT = (
    "<</Type/Font/Subtype/Type0/BaseFont/U/Encoding/Identity-H/ToUnicode 4 0 R/DescendantFonts[<</Type/Font"
    "/Subtype/CIDFontType2/BaseFont/U/DW 500/CIDSystemInfo<</Registry(Adobe)/Ordering(Identity)/Supplement 0>>>>]>>"
)


def read(*paths, encoding=None):
    """One path gives its document, and several a list."""
    found = [document for _, document in read_documents([Source(str(path), str(path)) for path in paths], encoding)]
    return found if len(paths) > 1 else found[0]


def write_word(path, *blocks, styles=(), numbering=()):
    """Each block, style and part of the numbering is XML, without the declarations of its namespaces."""

    def parsed(xml):
        return parse_xml(f"<w:body {nsdecls('w', 'm')}>{xml}</w:body>")[0]

    word = docx.Document()
    for block in blocks:
        word.element.body.insert(-1, parsed(block))
    word.styles.element.extend(map(parsed, styles))
    word.part.numbering_part.element.extend(map(parsed, numbering))
    word.save(path)
    return path


def placed(*texts):
    """The content of a page, from (x, y, text) or (x, y, text, size). Any character may be in the text."""
    return "".join(
        f"BT /U {size[0] if size else 10} Tf {x} {y} Td <{text.encode('utf-16-be').hex()}> Tj ET\n"
        for x, y, text, *size in texts
    )


def write_pdf(path, pages, locked=False, stamp="", annotations=()):
    """A page is a list of lines, its content as text, or None for a picture with no text, as a scanner makes it.

    `stamp` is printed on each picture, and `annotations` are the first page's.
    """
    objects = ["<</Type/Catalog/Pages 2 0 R>>", "", "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>"]
    ranges = "".join(f"1 beginbfrange <{n:02x}00> <{n:02x}ff> <{n:02x}00> endbfrange\n" for n in range(256))
    letters = f"begincmap 1 begincodespacerange <0000> <ffff> endcodespacerange\n{ranges}endcmap"
    scan = "500 0 0 700 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI"
    objects.append(f"<</Length {len(letters)}>>\nstream\n{letters}\nendstream")
    objects.append(f"<</Subtype/Form/BBox[0 0 500 700]/Length {len(scan)}>>\nstream\n{scan}\nendstream")
    for lines in pages:
        if lines is None:
            content = f"q 500 0 0 700 50 50 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q BT /F 9 Tf 50 20 Td ({stamp}) Tj ET"
        elif isinstance(lines, str):
            content = lines
        else:
            content = "BT /F 12 Tf 14 TL 50 750 Td " + "".join(f"({line}) Tj T* " for line in lines) + "ET"
        packing = "/Filter/FlateDecode" * (content == DAMAGED)
        resources = f"/Font<</F 3 0 R/U {_UNICODE_FONT}>>/XObject<</Scan 5 0 R>>"
        page = f"/Parent 2 0 R/MediaBox[0 0 595 842]/Resources<<{resources}>>/Contents {len(objects) + 2} 0 R"
        objects += [f"<</Type/Page{page}>>", f"<<{packing}/Length {len(content)}>>\nstream\n{content}\nendstream"]
    kids = " ".join(f"{6 + 2 * number} 0 R" for number in range(len(pages)))
    objects[1] = f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]>>"
    if annotations:
        listed = " ".join(f"{len(objects) + 1 + number} 0 R" for number in range(len(annotations)))
        objects[0] = f"<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[{listed}]>>>>"
        objects[5] = objects[5].replace("/Parent", f"/Annots[{listed}]/Parent")
        objects += annotations
    text, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    key = f"<{'ab' * 32}>"
    lock = f"/ID[{key}{key}]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O{key}/U{key}>>" * locked
    trailer = f"trailer\n<</Size {len(objects) + 1}/Root 1 0 R{lock}>>\nstartxref\n{len(text)}\n%%EOF\n"
    path.write_bytes((text + table + trailer).encode())
    return path
