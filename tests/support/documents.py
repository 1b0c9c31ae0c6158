"""Small PDF files, written out object by object."""


def write_pdf(path, pages, locked=False, stamp="", annotations=()):
    """A page is a list of lines, or None for a picture with no text, as a scanner makes it.

    `stamp` is printed on each picture, and `annotations` are the first page's.
    """
    objects = ["<</Type/Catalog/Pages 2 0 R>>", "", "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>"]
    for lines in pages:
        if lines is None:
            content = f"q 500 0 0 700 50 50 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q BT /F 9 Tf 50 20 Td ({stamp}) Tj ET"
        else:
            content = "BT /F 12 Tf 14 TL 50 750 Td " + "".join(f"({line}) Tj T* " for line in lines) + "ET"
        page = f"/Parent 2 0 R/MediaBox[0 0 595 842]/Resources<</Font<</F 3 0 R>>>>/Contents {len(objects) + 2} 0 R"
        objects += [f"<</Type/Page{page}>>", f"<</Length {len(content)}>>\nstream\n{content}\nendstream"]
    kids = " ".join(f"{4 + 2 * number} 0 R" for number in range(len(pages)))
    objects[1] = f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]>>"
    if annotations:
        listed = " ".join(f"{len(objects) + 1 + number} 0 R" for number in range(len(annotations)))
        objects[0] = f"<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[{listed}]>>>>"
        objects[3] = objects[3].replace("/Parent", f"/Annots[{listed}]/Parent")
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
