import pytest

from mrc_ds import UserError
from mrc_ds.data.reading import Use, read_files
from mrc_ds.translation.corpus import distinct_texts
from mrc_ds.translation.service import import_texts
from tests.support.files import SAMPLE, shared


def examples_of(path):
    return read_files([path], Use.TRANSLATE).examples


def imported(tmp_path, examples, text):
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
