"""Documents as people have them: their text, the places in it, and why one cannot be read."""

import os

import docx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from mrc_ds.data.documents import files
from mrc_ds.data.documents.faults import Unreadable
from mrc_ds.data.documents.files import files_below, read_document
from tests.support.documents import write_pdf
from tests.support.files import ROOT


def places(document, *words):
    return [document.place_of(document.text.index(word)) for word in words]


def test_a_text_reads_the_same_however_it_was_saved(tmp_path):
    text = "Le café ouvre à sept heures.\n\nLe loyer s'élève à 950 €, payé dès le début du mois."
    for encoding, ending in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", " \r\n"), ("cp1252", "\r")):
        (tmp_path / "a.TXT").write_bytes(f"{text}\n".replace("\n", ending).replace(" €", "\xa0€").encode(encoding))
        document = read_document(tmp_path / "a.TXT")
        assert (document.text, places(document, "Le café", "950"), document.place_of(-1)) == (text, [1, 3], None)
        assert read_document(tmp_path / "a.TXT", "cp1252").text == text
    (tmp_path / "a.TXT").write_text(text)
    assert read_document(tmp_path / "a.TXT", "cp1252").text == text
    for encoding, short in (("koi8-r", "да"), ("cp874", "ค่าเช่า"), ("big5", "租金")):  # too short to be detected
        for saved in (encoding, "utf-8"):
            (tmp_path / "a.TXT").write_bytes(short.encode(saved))
            assert read_document(tmp_path / "a.TXT", encoding).text == short


def test_a_pdf_has_pages_and_names_those_that_may_be_scanned(tmp_path):
    pages = [["A well-", "known ware-", "house."], [], None, ["The warehouse rent is 950 euros."]]
    document = read_document(write_pdf(tmp_path / "a.pdf", pages, stamp="Scanned, page 3"))
    assert " ".join(document.text.split()) == "A well-known warehouse. The warehouse rent is 950 euros."
    assert places(document, "A well", "The ware", "950") == ["page 1", "page 4", "page 4"]
    assert document.caveat.endswith("were not read: 3.")


def test_what_was_typed_into_a_pdf_follows_its_label(tmp_path):
    entries = [
        "<</Subtype/Widget/FT/Tx/T(Text1)/V(950 euros)/Rect[200 747 300 760]>>",
        "<</Subtype/Widget/FT/Tx/T(Text2)/TU(Floor area)/V(64 m2)/Rect[200 100 300 120]>>",
        "<</Subtype/Widget/FT/Tx/T(Text3)/TU(Notice)/Rect[200 200 300 220]>>",
        "<</Subtype/Widget/FT/Btn/T(Box)/TU(Pets)/V/Off/AS/Off/Rect[200 300 210 310]>>",
        "<</Subtype/FreeText/Contents(none)/Rect[200 733 300 744]>>",
    ]
    document = read_document(write_pdf(tmp_path / "a.pdf", [["Rent:", "Deposit"]], annotations=entries))
    assert document.text.splitlines()[2:] == ["Rent: 950 euros", "Floor area: 64 m2", "Deposit: none"]


def test_all_the_text_of_a_word_file_is_read_once(tmp_path):
    word = docx.Document()
    word.add_paragraph("Lease")
    word.add_paragraph("")
    word.add_table(1, 2).cell(0, 1).text = "In a table"
    box = "<w:txbxContent><w:p><w:r><w:t>In a box</w:t></w:r></w:p></w:txbxContent>"
    tracked = f"""<w:p {nsdecls("w")} xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006">
        <w:sdt><w:sdtContent><w:r><w:t>Rent:</w:t><w:tab/></w:r></w:sdtContent></w:sdt>
        <w:del><w:r><w:delText>900</w:delText><w:tab/></w:r></w:del>
        <w:moveFrom><w:r><w:t>800</w:t></w:r></w:moveFrom>
        <w:sdt><w:sdtPr><w:showingPlcHdr/></w:sdtPr><w:sdtContent><w:r><w:t>Click</w:t></w:r></w:sdtContent></w:sdt>
        <w:r><w:rPr><w:vanish/></w:rPr><w:t>hidden</w:t></w:r>
        <w:r><w:ruby><w:rt><w:r><w:t>えん</w:t></w:r></w:rt><w:rubyBase><w:r><w:t>円</w:t></w:r></w:rubyBase></w:ruby></w:r>
        <w:ins><w:r><w:t>950</w:t></w:r></w:ins>
        <w:r><mc:AlternateContent><mc:Choice>{box}</mc:Choice><mc:Fallback>{box}</mc:Fallback></mc:AlternateContent></w:r>
    </w:p>"""
    word.element.body.insert(-1, parse_xml(tracked))
    word.sections[0].header.paragraphs[0].text = "Harbour Homes"
    word.save(tmp_path / "a.docx")
    document = read_document(tmp_path / "a.docx")
    assert document.text == "Lease\nIn a table\nRent:\t円950\nIn a box\nHarbour Homes"
    assert places(document, "table", "950", "Harbour") == ["paragraph 2", "paragraph 3", "header"]


def test_each_unreadable_file_has_its_cause(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pdf(tmp_path / "scan.pdf", [None, None])
    write_pdf(tmp_path / "stamped.pdf", [None], stamp="Scanned with a phone")
    word = docx.Document()
    word.add_picture(str(ROOT / "docs/report.png"))
    word.sections[0].footer.paragraphs[0].text = "Page 1"
    word.save("scan.docx")
    write_pdf(tmp_path / "locked.pdf", [["Secret"]], locked=True)
    write_pdf(tmp_path / "long.pdf", [["a" * 60]] * 2)
    for name in ("broken.pdf", "broken.docx", "binary.txt", "old.doc"):
        (tmp_path / name).write_bytes(bytes(range(256)))
    (tmp_path / "empty.md").write_text(" \n")
    (tmp_path / "long.txt").write_text("a" * 101)
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(1 << 30)
    (tmp_path / "link.txt").symlink_to("nowhere")
    os.mkfifo("pipe.txt")
    monkeypatch.setattr(files, "MAX_PASSAGE_CHARACTERS", 100)
    causes = {"scan.pdf": "scanned", "locked.pdf": "needs a password", "broken.pdf": "damaged", "old.doc": "Save it as"}
    causes |= {"broken.docx": "damaged", "binary.txt": "not text", "empty.md": "no text", "link.txt": "broken link"}
    causes |= {
        "pipe.txt": "no regular file",
        "huge.txt": "20,000,000 bytes",
        "long.txt": "100 ch",
        "long.pdf": "100 ch",
    }
    causes |= {"stamped.pdf": "scanned", "scan.docx": "scanned"}
    for name, cause in causes.items():
        with pytest.raises(Unreadable, match=cause):
            read_document(tmp_path / name)
    monkeypatch.setattr("mrc_ds.system.extras.find_spec", lambda _: None)
    with pytest.raises(Unreadable, match=r"mrc-ds\[documents\]"):
        read_document(tmp_path / "scan.pdf")


def test_files_come_in_path_order_without_clutter_or_loops(tmp_path):
    wanted = ["a/b/c.txt", "a/z.md", "a b.txt", "b.txt", "linked/d.txt"]
    for name in (*wanted[:-1], "../far/d.txt", ".git/config", "~$b.docx", "b.txt~", "a/Thumbs.db", "__MACOSX/b.txt"):
        (path := tmp_path / "top" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (tmp_path / "top/linked").symlink_to("../far")
    (tmp_path / "top/a/up").symlink_to("..")
    (tmp_path / "top/above").symlink_to("..")
    assert [str(path.relative_to(tmp_path / "top")) for path in files_below(tmp_path / "top")] == wanted
