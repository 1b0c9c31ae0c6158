"""Building an index, keeping it up to date, and searching it."""

import csv
import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mrc_ds import Index, UserError
from tests.support.documents import write_pdf, write_word
from tests.support.files import SAMPLE, read_json, shared

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = {
    "bridge": "The granite bridge is 120 metres long.",
    "mill": "The mill was built in 1901. It is 14 metres tall.",
    "zh": "长江大桥于一九五七年建成通车，全长一千六百七十米。",
    "ja": "東京タワーは昭和三十三年に完成した電波塔です。",
    "th": "กรุงเทพมหานครเป็นเมืองหลวงของประเทศไทย",
    "ko": "경복궁은 조선 시대에 지어진 궁궐이다.",
    "fr": "Le café de l'ÉCOLE ferme à midi.",
}
ROWS = [{"id": id, "text": text, "shelf": "a"} for id, text in TEXTS.items()]


@pytest.fixture(autouse=True)
def _home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def index(cli):
    return lambda source, *flags: json.loads(cli("index", source, "--output_dir", "idx", *flags))


def write_rows(rows, path="p.jsonl"):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def ids(question, count=1):
    return [passage.id for passage in Index("idx").search(question, count)]


@pytest.mark.parametrize(
    ("question", "right", "wrong"),
    [
        ("When was the mill sold?", "Dogs were ill. The mill was sold.", "The mill was ill. Dogs were sold."),
        ("Where is the bank loan?", "A river bank loan is here.", "A loan river bank is here."),
    ],
    ids=["in one sentence", "side by side"],
)
@pytest.mark.parametrize("order", [1, -1])
def test_of_two_passages_with_the_same_words_the_one_that_has_them_together_wins(index, question, right, wrong, order):
    index(write_rows([{"id": "right", "text": right}, {"id": "wrong", "text": wrong}][::order]))
    assert ids(question, 2) == ["right", "wrong"]


def test_each_script_is_searched_without_a_setting_and_no_question_is_syntax(index):
    assert index(write_rows(ROWS))["passages"] == len(TEXTS)
    asked = {
        "bridge": "How long are the bridges?",
        "zh": "长江大桥哪一年通车？",
        "ja": "電波塔はいつ完成しましたか",
        "th": "เมืองหลวงคืออะไร",
        "ko": "경복궁을 언제 지었나요?",
        "fr": "ecole",
        "mill": "１９０１",
    }
    assert {id: ids(question)[0] for id, question in asked.items()} == {id: id for id in asked}
    for question in ("-mill", "NOT mill", 'unit:"mill', "mill^0 AND (", "[mill TO *]", "/mill/ \\ \0"):
        assert ids(question, 9) == ["mill"], question
    assert ids("zebra") == []
    with pytest.raises(UserError, match="has no word to search for"):
        ids("?! *")


@pytest.mark.parametrize("name", ["p.csv", "p.tsv", "p.json", "p.jsonl.gz", "p.parquet"])
def test_a_file_of_passages_gives_the_same_however_it_was_saved(index, name):
    if name.endswith("sv"):
        with open(name, "w", encoding="utf-8-sig" if name == "p.csv" else "utf-16", newline="") as file:
            writer = csv.DictWriter(file, ROWS[0], delimiter=";" if name == "p.csv" else "\t")
            writer.writeheader()
            writer.writerows(ROWS)
    elif name == "p.parquet":
        pq.write_table(pa.Table.from_pylist(ROWS), name)
    else:
        data = json.dumps(ROWS).encode() if name == "p.json" else gzip.compress(Path(write_rows(ROWS)).read_bytes())
        Path(name).write_bytes(data)
    assert index(name)["passages"] == len(ROWS)
    (found,) = Index("idx").search("长江", 1)
    assert (found.id, found.text, found.file, found.metadata) == ("zh", TEXTS["zh"], name, {"shelf": "a"})


@pytest.mark.parametrize(
    "text", ["Our passages\n\nid|text\nm|{}\n", "sep=;\r\nid;text;a, b, or c\r\nm;{};\r\n;;\r\n", "Text;;\n{};;\n"]
)
def test_a_table_of_passages_may_have_lines_above_its_header_and_any_separator(index, text):
    Path("p.csv").write_bytes(text.format("The mill, of stone.").encode())
    assert index("p.csv")["passages"] == 1
    assert Index("idx").search("mill")[0].text == "The mill, of stone."


def test_a_data_set_gives_each_passage_once(index):
    articles = read_json(SAMPLE / "train.zh.json")["data"]
    assert index(SAMPLE / "train.zh.json")["passages"] == len({p["context"] for a in articles for p in a["paragraphs"]})


def test_a_folder_is_updated_in_place_and_an_open_index_follows(index, monkeypatch):
    Path("docs/more").mkdir(parents=True)
    Path("docs/a.txt").write_text(f"Bridges\n\n{TEXTS['bridge']}\n")
    write_pdf(Path("docs/more/b.pdf"), [["Nothing here."], [TEXTS["mill"]]])
    write_word(Path("docs/c.docx"), f"<w:p><w:r><w:t>{TEXTS['zh']}</w:t></w:r></w:p>")
    Path("docs/d.pdf").write_bytes(b"%PDF-1.4 broken")
    assert index("docs") == {"output_dir": "idx", "passages": 3, "added": 3, "removed": 0, "problems": 1}
    opened = Index("idx")
    (mill,), (bridge,) = opened.search("mill", 1), opened.search("granite", 1)
    assert (mill.file, mill.line_of(mill.text.index("1901"))) == ("more/b.pdf", "page 2")
    assert bridge.line_of(bridge.text.index("120")) == 3
    assert index("docs")["added"] == 0

    Path("docs/a.txt").write_text("The steel bridge is 90 metres long.")
    Path("docs/c.docx").unlink()
    assert index("docs") == {"output_dir": "idx", "passages": 2, "added": 1, "removed": 2, "problems": 1}
    assert (ids("granite"), ids("长江"), ids("steel")) == ([], [], ["a.txt#1"])
    opened._words.engine.reload()  # which it does by itself within a second
    assert opened.search("steel", 1)


def test_a_new_row_in_a_large_file_rewrites_only_its_neighbours(index):
    rows = [{"id": n, "text": f"Entry number {n}."} for n in range(5000)]
    index(write_rows(rows))
    summary = index(write_rows([*rows[:10], {"id": "new", "text": "A zebra."}, *rows[10:]]))
    assert (summary["passages"], summary["added"] - summary["removed"], ids("zebra")) == (5001, 1, ["new"])
    assert summary["added"] < 2000


KILLED = """
import os, signal, sys
from mrc_ds.cli import main
from mrc_ds.search import building, words

entry, entries = words.WordIndex.entry, iter(range(10**6))
words.WordIndex.entry = lambda *given: os.kill(os.getpid(), signal.SIGKILL) if next(entries) == 2000 else entry(*given)
building._SECONDS_BETWEEN_COMMITS = 0
main(["index", "p.jsonl", "--output_dir", "idx"])
"""


def test_a_killed_build_goes_on_and_a_killed_update_changes_nothing(index):
    def killed(word):
        write_rows({"id": n, "text": f"{word} number {n}."} for n in range(3000))
        assert subprocess.run([sys.executable, "-c", KILLED], check=False).returncode == -signal.SIGKILL

    killed("Entry")
    with pytest.raises(UserError, match="is not finished"):
        Index("idx")
    summary = index("p.jsonl")
    assert summary["passages"] == 3000 > summary["added"] > 0
    killed("Zebra")
    assert (len(Index("idx")), ids("zebra"), ids("entry 7")) == (3000, [], ["7"])
    assert index("p.jsonl")["passages"] == 3000
    assert (ids("entry"), ids("zebra 7")) == ([], ["7"])


def test_what_cannot_be_done_says_why_and_costs_no_index(index, cli, caplog):
    def refusal(source, *flags, folder="idx"):
        return cli("index", source, "--output_dir", folder, *flags, status=2)

    assert "would be empty" in refusal(write_rows([{"text": " "}], "blank.jsonl"))
    index(write_rows(ROWS))
    assert "whose passages would be lost" in refusal(write_rows(ROWS[:1], "other.jsonl"))
    assert "would be empty" in refusal("blank.jsonl", "--overwrite")
    assert "made with no embedding model" in refusal("p.jsonl", "--embedding_model", EMBEDDER)
    assert "is not empty, and is no index" in refusal("p.jsonl", "--overwrite", folder=".")
    assert "row 2" in refusal(write_rows([ROWS[0], {"id": 2}]))
    os.remove("p.jsonl")
    assert "p.jsonl does not exist. The index stays as it is" in refusal("p.jsonl")
    assert len(Index("idx")) == len(ROWS)
    assert "has gone. The index answers from its own copy" in caplog.text

    with pytest.raises(UserError, match="is not an index"):
        Index(".")
    facts = Path("idx/index.json")
    facts.write_text(json.dumps(read_json(facts) | {"format_version": 2}))
    with pytest.raises(UserError, match="Upgrade mrc-ds"):
        Index("idx")
    assert "Upgrade mrc-ds" in refusal("other.jsonl", "--overwrite")


def test_an_embedding_model_finds_by_meaning_and_another_is_refused(index, tiny):
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(EMBEDDER).save("embedder")
    rows = [*ROWS[:2], {"id": "doctor", "text": "Our physician treats sick children."}]
    index(write_rows(rows), "--embedding_model", "embedder")
    assert (ids("Which doctor helps ill kids?"), ids("mill")) == (["doctor"], ["mill"])
    assert index(write_rows([*ROWS[:2], {"id": "dog", "text": "A puppy barks."}]))["passages"] == 3
    assert ids("young dog") == ["dog"]
    assert sorted(ids("doctor", 9)) == ["bridge", "dog", "mill"]
    shutil.rmtree("embedder")
    shutil.copytree(tiny, "embedder")
    with pytest.raises(UserError, match="another embedding model"):
        Index("idx")


def test_a_large_collection_is_clustered_and_can_still_be_updated(index, monkeypatch):
    monkeypatch.setattr("mrc_ds.search.vectors._EXACT_UP_TO", 300)
    rows = [{"id": number, "text": f"Invoice {number}."} for number in range(400)]
    index(write_rows([*rows, {"id": "doctor", "text": "Our physician is in."}]), "--embedding_model", EMBEDDER)
    assert Index("idx")._vectors._table.list_indices()
    assert ids("Which doctor helps?") == ["doctor"]
    index(write_rows([*rows, {"id": "dog", "text": "A puppy barks."}]))
    assert ids("young dog") == ["dog"]
    assert "doctor" not in ids("Which doctor helps?", 30)


@pytest.mark.parametrize(("language", "least"), [("en", 0.97), ("zh", 0.97)])
def test_the_right_passage_of_xquad_is_among_the_best_five(index, language, least):
    from tests.support.answering import xquad

    index(shared(f"data/xquad/{language}.json.gz"))
    search = Index("idx").search
    found = [any(own.text == asked.context for own in search(asked.question, 5)) for asked in xquad(language)]
    assert sum(found) / len(found) > least
