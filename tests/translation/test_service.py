import random
import shutil
from pathlib import Path

import pytest

from mrc_ds import UserError
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.translation.corpus import distinct_texts
from mrc_ds.translation.exports import remember
from mrc_ds.translation.service import import_texts
from tests.support.files import SAMPLE, shared, write_lines

IMPORT = "translate", "data.jsonl", "--import_texts=back/texts.txt", "--source=xx", "--target=yy", "--output=out.json"


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MRC_CACHE", str(tmp_path / "cache"))


def examples_of(path):
    return read_files([path], Use.TRANSLATE).examples


def imported(tmp_path, examples, text):
    """As if the examples had been exported just so."""
    remember(distinct_texts(examples))
    (tmp_path / "lines.txt").write_bytes(text.encode())
    import_texts(examples, tmp_path / "lines.txt", tmp_path / "corpus.json", "xx", "yy", "a service")
    return [(example.question, example.context) for example in examples_of(tmp_path / "corpus.json")]


def split(line):
    return [line[: len(line) // 2], line[len(line) // 2 :]]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n", "\n\n"])
def test_lines_may_end_in_any_way(tmp_path, ending):
    chinese, english = (examples_of(SAMPLE / f"dev.{language}.json") for language in ("zh", "en"))
    text = "".join(line + ending for line in distinct_texts(english))
    assert imported(tmp_path, chinese, text) == [(example.question, example.context) for example in english]


def test_a_blank_line_never_makes_up_for_a_split_one(tmp_path):
    chinese, lines = examples_of(SAMPLE / "dev.zh.json")[:6], distinct_texts(examples_of(SAMPLE / "dev.en.json")[:6])
    for blank in range(len(lines)):
        for cut in set(range(len(lines))) - {blank}:
            parts = [[""] if n == blank else split(line) if n == cut else [line] for n, line in enumerate(lines)]
            with pytest.raises(UserError, match=rf"line {blank + 1 + (cut < blank)} is blank"):
                imported(tmp_path, chinese, "".join(f"{line}\n" for part in parts for line in part))
    assert not (tmp_path / "corpus.json").exists()


@pytest.mark.parametrize("good", [0, 8])
def test_a_services_error_message_is_no_translation(tmp_path, good):
    examples = examples_of(SAMPLE / "dev.en.json")
    lines = [text if n < good else "Quota exceeded" for n, text in enumerate(distinct_texts(examples))]
    with pytest.raises(UserError, match=rf"lines {good + 1} and \d+ both say 'Quota exceeded'"):
        imported(tmp_path, examples, "\n".join(lines))


@pytest.mark.parametrize("language", ["zh", "de", "ar"])
def test_human_translations_pass_and_shifted_ones_do_not(tmp_path, language):
    english, other = (examples_of(shared(f"data/xquad/{name}.json.gz")) for name in ("en", language))
    done = {}
    for ours, theirs in zip(english, other, strict=True):
        done |= {ours.question: theirs.question, ours.context: theirs.context}
    lines = [" ".join(done[text].split()) for text in distinct_texts(english)]
    assert len(imported(tmp_path, english, "\n".join(lines))) == 1190
    with pytest.raises(UserError, match="the lines have shifted"):
        imported(tmp_path, english, "\n".join([*lines[:100], *lines[101:200], *split(lines[200]), *lines[201:]]))


def save(examples):
    write_lines(Path("data.jsonl"), [example.to_row() for example in examples])


def send_out(cli, examples, translate):
    """Exports the examples, and puts what a service would make of the file in another folder."""
    save(examples)
    cli("translate", "data.jsonl", "--export_texts=texts.txt")
    Path("back").mkdir(exist_ok=True)
    Path("back/texts.txt").write_text("".join(f"{translate(x)}\n" for x in Path("texts.txt").read_text().splitlines()))


@pytest.mark.parametrize("told_by", ["the cache", "the file beside it", "the flag", "lengths", "nothing"])
def test_an_import_finds_its_texts_after_the_data_was_sorted(cli, told_by):
    english, chinese = (examples_of(shared(f"data/xquad/{name}.json.gz")) for name in ("en", "zh"))
    done = {}
    for ours, theirs in zip(english, chinese, strict=True):
        for side in ("question", "context"):
            done[" ".join(getattr(ours, side).split())] = " ".join(getattr(theirs, side).split())
    send_out(cli, english, done.get)
    save(english := sorted(english, key=lambda example: example.context))
    if told_by == "lengths":  # the cache then knows two orders
        cli("translate", "data.jsonl", "--export_texts=texts.txt")
    elif told_by != "the cache":
        shutil.rmtree("cache")
    if told_by == "the file beside it":
        shutil.copy("texts.txt", "back/original.txt")
    if told_by == "nothing":
        assert "--export" in cli(*IMPORT, status=2)
        return
    cli(*IMPORT, *["--exported_texts=texts.txt"] * (told_by == "the flag"))
    wanted = {e.id: (done[" ".join(e.question.split())], done[" ".join(e.context.split())]) for e in english}
    assert {e.id: (e.question, e.context) for e in examples_of("out.json")} == wanted


def test_passages_in_another_order_are_refused(tmp_path):
    """With one question to a passage, every line is still of its text's kind."""
    english, german = (
        list({e.context: e for e in examples_of(shared(f"data/xquad/{name}.json.gz"))}.values())
        for name in ("en", "de")
    )
    pairs = list({a.question: (a, b) for a, b in zip(english, german, strict=True)}.values())
    text = "".join(f"{' '.join(b.context.split())}\n{b.question}\n" for _, b in pairs)
    random.Random(0).shuffle(pairs)
    with pytest.raises(UserError, match="in another order"):
        imported(tmp_path, [a for a, _ in pairs], text)


def test_an_import_serves_a_part_of_the_data_and_refuses_what_it_cannot_tell(cli):
    rows = [{"id": str(n), "question": f"what is {n}?", "context": f"it is {n}."} for n in range(8)]
    examples = examples_of(write_lines(Path("rows.jsonl"), rows))
    send_out(cli, examples, str.upper)
    save(examples[:2:-1])
    cli(*IMPORT)
    assert [example.context for example in examples_of("out.json")] == [f"IT IS {n}." for n in (7, 6, 5, 4, 3)]
    write_lines(Path("data.jsonl"), [*rows[:-1], rows[-1] | {"context": "it was changed."}])
    assert "no line for 1 of its texts, first 'it was changed.'" in cli(*IMPORT, status=2)
    save(examples[::-1])
    cli("translate", "data.jsonl", "--export_texts=again.txt")
    assert "exported in 2 different orders" in cli(*IMPORT, status=2)
    cli(*IMPORT, "--exported_texts=texts.txt")
    assert examples_of("out.json")[0].context == "IT IS 7."
    write_lines(Path("data.jsonl"), [row | {"question": f"{n}?", "context": f"{n}!"} for n, row in enumerate(rows)])
    assert "No export of this data was found" in cli(*IMPORT, status=2)
