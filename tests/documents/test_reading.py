"""Documents as people have them: their text, the places in it, and why one cannot be read."""

import json
import os
import random
import re
import zipfile
import zlib

import docx

from mrc_ds.documents import reading
from mrc_ds.documents.folders import files_below
from mrc_ds.documents.passages import PASSAGE_SIZE, passage_spans
from tests.support.documents import read, write_pdf
from tests.support.files import ROOT, read_json, read_lines, shared
from tests.support.texts import PIECES


def places(document, *words):
    return [document.place_of(document.text.index(word)) for word in words]


def test_a_text_reads_the_same_however_it_was_saved(tmp_path):
    text = "Le café ouvre à sept heures.\n\nLe loyer s'élève à 950 €, payé dès le début du mois."
    for encoding, ending in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", " \r\n"), ("cp1252", "\r")):
        (tmp_path / "a.TXT").write_bytes(f"{text}\n".replace("\n", ending).replace(" €", "\xa0€").encode(encoding))
        document = read(tmp_path / "a.TXT")
        assert (document.text, places(document, "Le café", "950"), document.place_of(-1)) == (text, [1, 3], None)
        assert read(tmp_path / "a.TXT", encoding="cp1252").text == text
    (tmp_path / "a.TXT").write_text(text)
    assert read(tmp_path / "a.TXT", encoding="cp1252").text == text
    for encoding, short in (("koi8-r", "да"), ("cp874", "ค่าเช่า"), ("big5", "租金")):  # too short to be detected
        for saved in (encoding, "utf-8"):
            (tmp_path / "a.TXT").write_bytes(short.encode(saved))
            assert read(tmp_path / "a.TXT", encoding=encoding).text == short


def test_each_unreadable_file_has_its_cause(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pdf(tmp_path / "scan.pdf", [None, None])
    write_pdf(tmp_path / "stamped.pdf", [None], stamp="Scanned with a phone")
    word = docx.Document()
    word.add_picture(str(ROOT / "docs/report.png"))
    word.sections[0].footer.paragraphs[0].text = "Page 1"
    word.save("scan.docx")
    write_pdf(tmp_path / "locked.pdf", [["Secret"]], locked=True)
    for name in ("broken.pdf", "broken.docx", "binary.txt", "old.doc"):
        (tmp_path / name).write_bytes(bytes(range(256)))
    (tmp_path / "empty.md").write_text(" \n")
    (tmp_path / "long.txt").write_text("a" * 101)
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(1 << 30)
    (tmp_path / "link.txt").symlink_to("nowhere")
    os.mkfifo("pipe.txt")
    monkeypatch.setattr("mrc_ds.documents.document.MAX_PASSAGE_CHARACTERS", 100)
    causes = {"scan.pdf": "scanned", "locked.pdf": "needs a password", "broken.pdf": "damaged", "old.doc": "Save it as"}
    causes |= {"broken.docx": "damaged", "binary.txt": "not text", "empty.md": "no text", "link.txt": "broken link"}
    causes |= {
        "pipe.txt": "no regular file",
        "huge.txt": "20,000,000 bytes",
        "long.txt": "100 ch",
    }
    causes |= {"stamped.pdf": "scanned", "scan.docx": "scanned"}
    for (name, cause), document in zip(causes.items(), read(*causes), strict=True):
        assert document.text == "" and cause in document.caveat, name
    monkeypatch.setattr("mrc_ds.system.extras.find_spec", lambda _: None)
    assert "mrc-ds[documents]" in read("scan.pdf").caveat


def test_a_file_that_would_take_all_the_memory_or_time_costs_only_itself(tmp_path, monkeypatch):
    def packed_page(name, content):
        data = zlib.compress(content)
        path = write_pdf(tmp_path / name, ["@" * len(data)])
        path.write_bytes(
            path.read_bytes()
            .replace(b"@" * len(data), data)
            .replace(b"<</Length %d>>" % len(data), b"<</Filter/FlateDecode/Length %d>>" % len(data))
        )
        return path

    def paragraphs(name, count):
        docx.Document().save(tmp_path / "empty.docx")
        with (
            zipfile.ZipFile(tmp_path / "empty.docx") as old,
            zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as new,
        ):
            for part in old.namelist():
                new.writestr(
                    part,
                    old.read(part).replace(b"<w:body>", b"<w:body>" + b"<w:p><w:r><w:t>a</w:t></w:r></w:p>" * count),
                )
        return tmp_path / name

    monkeypatch.setattr(reading, "GIBIBYTES", 0.5)
    monkeypatch.setattr(reading, "SECONDS", 2)
    good = write_pdf(tmp_path / "good.pdf", [["The rent is 950 euros."]])
    huge = packed_page("huge.pdf", b"BT /F 1 Tf " + (b"(" + b"a" * 1000 + b") Tj ") * 96_000 + b"ET")
    found = read(huge, good, paragraphs("huge.docx", 5_000_000), paragraphs("slow.docx", 100_000), good, good)
    assert [document.text for document in found] == [
        "",
        "The rent is 950 euros.",
        "",
        "",
        *["The rent is 950 euros."] * 2,
    ]
    assert "over the limit" in found[0].caveat and "32 MiB" in found[2].caveat and "limit of 2 s" in found[3].caveat


def test_the_reported_faults_of_other_readers():
    cases = read_json(shared("cases/documents/expected.json"))
    for (name, wanted), document in zip(
        cases.items(), read(*(shared("cases/documents") / name for name in cases)), strict=True
    ):
        assert all(re.search(pattern, document.text) for pattern in wanted.get("has", ())), name
        assert not any(re.search(pattern, document.text) for pattern in wanted.get("lacks", ())), name
        assert bool(document.caveat) == bool({"problem", "has_or_problem"} & wanted.keys()), name


def test_passages_hold_all_the_text_once_and_are_never_too_long():
    rng = random.Random(0)
    for text in ["a" * 9000, "桥" * 3000, *("".join(rng.choices(PIECES, k=rng.randrange(3000))) for _ in range(20))]:
        passages = [text[start:end] for start, end in passage_spans(text)]
        assert "".join("".join(passages).split()) == "".join(text.split())
        assert all(0 < len(passage) <= 2 * PASSAGE_SIZE for passage in passages)


def test_convert_writes_passages_of_whole_sentences_with_their_places(tmp_path, cli):
    (folder := tmp_path / "docs/sub").mkdir(parents=True)
    sentences = [f"Dr. Lee paid {number}.50 euros for the flat on the {number}th floor." for number in range(4, 44)]
    (folder / "a.md").write_text("\n".join(sentences))
    write_pdf(folder / "b.pdf", [[], ["The rent is 950 euros."]])
    write_pdf(folder / "scan.pdf", [None])
    for _ in range(2):  # the second time, its own output lies among the documents
        summary = json.loads(cli("convert", folder.parent, "--output", output := folder / "p.jsonl"))
        assert summary == {"output": str(output), "documents": 3, "passages": 4, "problems": 1}
    *passages, last = read_lines(output)
    assert last == {"file": "sub/b.pdf", "line": "page 2", "context": "The rent is 950 euros."}
    assert "\n".join(passage["context"] for passage in passages) == "\n".join(sentences)
    assert all(passage["context"].startswith(sentences[passage["line"] - 1]) for passage in passages)
    assert [row["file"] for row in read_lines(f"{output}.skipped.jsonl")] == ["sub/scan.pdf"]
    assert ".jsonl" in cli("convert", folder, "--output", tmp_path / "p.csv", status=2)


def test_files_come_in_path_order_without_clutter_or_loops(tmp_path):
    wanted = ["a/b/c.txt", "a/z.md", "a b.txt", "b.txt", "linked/d.txt"]
    for name in (*wanted[:-1], "../far/d.txt", ".git/config", "~$b.docx", "b.txt~", "a/Thumbs.db", "__MACOSX/b.txt"):
        (path := tmp_path / "top" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (tmp_path / "top/linked").symlink_to("../far")
    (tmp_path / "top/a/up").symlink_to("..")
    (tmp_path / "top/above").symlink_to("..")
    assert [str(path.relative_to(tmp_path / "top")) for path in files_below(tmp_path / "top")] == wanted
