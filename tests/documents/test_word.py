"""A Word file is read as its page shows it."""

import zipfile

import docx
import pytest
from docx.shared import Inches

from tests.support.documents import read, write_word
from tests.support.files import ROOT


def run(text, looks=""):
    return f'<w:r><w:rPr>{looks}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(*parts, looks=""):
    return f"<w:p><w:pPr>{looks}</w:pPr>{''.join(part if part[0] == '<' else run(part) for part in parts)}</w:p>"


def field(data, name):
    begin = f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData>{data}</w:ffData></w:fldChar></w:r>'
    return f'{begin}<w:r><w:instrText> {name} </w:instrText></w:r><w:r><w:fldChar w:fldCharType="end"/></w:r>'


def box(ticked):
    return field(f'<w:checkBox><w:checked w:val="{ticked}"/></w:checkBox>', "FORMCHECKBOX")


def table(*rows):
    cells = (
        "".join(f"<w:tc>{text if text[:1] == '<' else paragraph(run(text))}</w:tc>" for text in row) for row in rows
    )
    return f"<w:tbl>{''.join(f'<w:tr>{row}</w:tr>' for row in cells)}</w:tbl>"


def numbered(text, level, id=90):
    return paragraph(text, looks=f'<w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="{id}"/></w:numPr>')


def level(number, form, text, start=1):
    facts = f'<w:start w:val="{start}"/><w:numFmt w:val="{form}"/><w:lvlText w:val="{text}"/>'
    return f'<w:lvl w:ilvl="{number}">{facts}</w:lvl>'


def math(text):
    return f"<m:r><m:t>{text}</m:t></m:r>"


RAISED = '<w:vertAlign w:val="superscript"/>'
CHOICES = '<w:ddList><w:result w:val="1"/><w:listEntry w:val="a month"/><w:listEntry w:val="a year"/></w:ddList>'
STYLES = [
    '<w:style w:type="paragraph" w:styleId="Hidden"><w:rPr><w:vanish/></w:rPr></w:style>',
    '<w:style w:type="paragraph" w:styleId="Note"><w:basedOn w:val="Hidden"/></w:style>',
    '<w:style w:type="paragraph" w:styleId="Article"><w:pPr><w:numPr><w:numId w:val="90"/></w:numPr></w:pPr></w:style>',
]
NUMBERING = [
    '<w:abstractNum w:abstractNumId="90">'
    f"{level(0, 'decimal', 'Article %1', 8)}{level(1, 'lowerLetter', '%1(%2)')}{level(2, 'upperRoman', '%3.')}"
    f"{level(3, 'chineseCounting', '第%4条', 12)}</w:abstractNum>",
    '<w:num w:numId="90"><w:abstractNumId w:val="90"/></w:num>',
    '<w:num w:numId="91"><w:abstractNumId w:val="90"/><w:lvlOverride w:ilvl="0"><w:startOverride w:val="1"/>'
    "</w:lvlOverride></w:num>",
]
TEXT_BOX = f"<w:txbxContent>{paragraph('In a box')}</w:txbxContent>"
FILES = {
    "symbols": (
        [
            paragraph(
                "50 ",
                '<w:r><w:sym w:font="Symbol" w:char="F06D"/></w:r>',
                "g at ",
                run("-", '<w:rFonts w:ascii="Symbol"/>'),
                "20",
            )
        ],
        "50 μg at −20",
    ),
    "superscripts": (
        [paragraph("$640", run("2", RAISED), " for 10", run("6", RAISED), " on the 5", run("th", RAISED))],
        "$640 ² for 10⁶ on the 5th",
    ),
    "equations": (
        [
            paragraph(
                "It is ",
                f"<m:oMath>{math('4')}<m:f><m:num>{math('1')}</m:num><m:den>{math('2')}</m:den></m:f>{math('%')}</m:oMath>",
            )
        ],
        "It is 4 1/2%",
    ),
    "forms": (
        [paragraph(box(0), " cash ", box(1), " transfer, for ", field(CHOICES, "FORMDROPDOWN"))],
        "☐ cash ☒ transfer, for a year",
    ),
    "what is hidden or struck out": (
        [
            paragraph(
                "It is ", run("900 ", "<w:strike/>"), run("800 ", "<w:dstrike/>"), run("950", '<w:vanish w:val="off"/>')
            ),
            paragraph("700 euros", run("Shown", '<w:vanish w:val="0"/>'), looks='<w:pStyle w:val="Note"/>'),
        ],
        "It is 950\nShown",
    ),
    "numbering": (
        [
            *(
                numbered(text, depth)
                for text, depth in (("Rent", 0), ("Cash", 1), ("Coins", 2), ("租金", 3), ("Card", 1))
            ),
            paragraph("Termination", looks='<w:pStyle w:val="Article"/>'),
            *(numbered("Notice", 1), numbered("Annex", 0, 91), numbered("Keys", 0, 91)),
        ],
        "Article 8 Rent\n8(a) Cash\nI. Coins\n第十二条 租金\n8(b) Card\nArticle 9 Termination\n9(a) Notice\n"
        "Article 1 Annex\nArticle 2 Keys",
    ),
    "breaks": (
        [paragraph("100", '<w:r><w:br w:type="page"/></w:r>', "30 da", "<w:r><w:softHyphen/></w:r>", "ys")],
        "100\n30 days",
    ),
    "a table": (
        [
            table(
                ["Landlord", "City", "Rent"],
                [f'<w:tcPr><w:vMerge w:val="restart"/></w:tcPr>{paragraph("Ann")}', "Leeds", "950"],
                ["<w:tcPr><w:vMerge/></w:tcPr><w:p/>", "", "700"],
            ),
            paragraph("Signed"),
        ],
        "Landlord: Ann\n\nCity: Leeds\n\nRent: 950\n\nLandlord: Ann\n\nRent: 700\n\nSigned",
    ),
    "names beside values": ([table(["Tenant", "Ann Lee"], ["Rent:", "950"])], "Tenant: Ann Lee\n\nRent: 950"),
    "two headings": ([table(["Rent", "Deposit"], ["950", "1,900"])], "Rent: 950\n\nDeposit: 1,900"),
    "tracked changes, fields, ruby and text boxes": (
        [
            paragraph(
                f"<w:sdt><w:sdtContent>{run('Rent: ')}</w:sdtContent></w:sdt>",
                f"<w:del><w:r><w:delText>900</w:delText></w:r></w:del><w:moveFrom>{run('800')}</w:moveFrom>",
                f"<w:sdt><w:sdtPr><w:showingPlcHdr/></w:sdtPr><w:sdtContent>{run('Click')}</w:sdtContent></w:sdt>",
                f"<w:r><w:ruby><w:rt>{run('えん')}</w:rt><w:rubyBase>{run('円')}</w:rubyBase></w:ruby></w:r>",
                f"<w:ins>{run('9')}</w:ins><w:moveTo>{run('5')}</w:moveTo><w:fldSimple>{run('0')}</w:fldSimple>",
                '<w:r><mc:AlternateContent xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006">'
                f"<mc:Choice>{TEXT_BOX}</mc:Choice><mc:Fallback>{TEXT_BOX}</mc:Fallback></mc:AlternateContent></w:r>",
            )
        ],
        "Rent: 円950\nIn a box",
    ),
}


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    folder = tmp_path_factory.mktemp("word")
    paths = [
        write_word(folder / f"{name}.docx", *blocks, styles=STYLES, numbering=NUMBERING)
        for name, (blocks, _) in FILES.items()
    ]
    return dict(zip(FILES, read(*paths), strict=True))


@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_as_it_looks(documents, name):
    assert (documents[name].text, documents[name].caveat) == (FILES[name][1], "")


def test_the_places_are_paragraphs_and_the_header_also_in_strict_open_xml(tmp_path):
    word = docx.Document()
    for text in ("Lease", "", "Rent"):
        word.add_paragraph(text)
    word.sections[0].header.paragraphs[0].text = "Harbour Homes"
    word.save(tmp_path / "a.docx")
    names = {
        b"schemas.openxmlformats.org/wordprocessingml/2006": b"purl.oclc.org/ooxml/wordprocessingml",
        b"schemas.openxmlformats.org/officeDocument/2006": b"purl.oclc.org/ooxml/officeDocument",
    }
    with zipfile.ZipFile(tmp_path / "a.docx") as usual, zipfile.ZipFile(tmp_path / "strict.docx", "w") as strict:
        for name in usual.namelist():
            data = usual.read(name)
            for old, new in names.items():
                data = data.replace(old, new)
            strict.writestr(name, data)
    for document in read(tmp_path / "a.docx", tmp_path / "strict.docx"):
        assert document.text == "Lease\nRent\n\nHarbour Homes"
        assert [document.place_of(document.text.index(word)) for word in ("Rent", "Homes")] == ["paragraph 2", "header"]


def test_a_scan_and_another_file_inside_are_named_but_a_logo_is_not(tmp_path):
    for name, inches in (("scan", 7), ("logo", 1)):
        word = docx.Document()
        word.add_paragraph("Lease 17")
        word.add_picture(str(ROOT / "docs/report.png"), Inches(inches), Inches(inches))
        word.save(tmp_path / f"{name}.docx")
    write_word(tmp_path / "chunk.docx", paragraph("Lease 17"), "<w:altChunk/>")
    scan, logo, chunk = read(*(tmp_path / f"{name}.docx" for name in ("scan", "logo", "chunk")))
    assert scan.text == logo.text == chunk.text == "Lease 17"
    assert "may be scanned" in scan.caveat and not logo.caveat and "another file" in chunk.caveat
