"""Here a text's translation is the text in capitals, so a wrong pair shows."""

import json
from itertools import count

import pytest

from mrc_ds import UserError
from mrc_ds.data.examples import Example
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.data.reading.translations import join_translations
from mrc_ds.translation.corpus import corpus_data, distinct_texts, provenance
from tests.support.files import read_json, write_lines

both_releases = pytest.mark.parametrize("old", [False, True], ids=["today's corpus", "the first release's"])


def rows(word, ids="q{}", size=6):
    """Questions on the same passage are not neighbours, so a corpus lists them in another order."""
    made = [{"question": f"{word} {n}?", "context": f"a {word} of kind {n % 2}", "answer": word} for n in range(size)]
    return [({"id": ids.format(n)} if ids else {}) | row for n, row in enumerate(made, 1)]


def capitals(data):
    return [row | {key: row[key].upper() for key in ("question", "context", "answer")} for row in data]


@pytest.fixture
def saved(tmp_path):
    numbers = count()
    return lambda data, name=None: write_lines(tmp_path / (name or f"{next(numbers)}.jsonl"), data)


@pytest.fixture
def translated(tmp_path):
    def translate(paths, old=False, limit=None, name="corpus.json"):
        examples = read_files(paths, Use.TRANSLATE, on_bad_record="skip").examples[:limit]
        done = {text: text.upper() for text in distinct_texts(examples)}
        record = provenance(examples, "capitals", "en", "up")
        corpus = {"format_version": 1, "translation": record, "data": corpus_data(examples, done)}
        for question in questions(corpus) if old else ():
            del question["original"]
        (tmp_path / name).write_text(json.dumps(corpus))
        return tmp_path / name

    return translate


def questions(corpus):
    return [question for article in corpus["data"] for passage in article["paragraphs"] for question in passage["qas"]]


def covered(translation, *sets, language="up"):
    """How many questions of each set get a translation, which must be their own."""
    read = [read_files(paths, Use.TRAIN, on_bad_record="skip").examples for paths in sets]
    join_translations(read, {language: translation})
    for example in (example for examples in read for example in examples if example.translations):
        assert example.translations[language] == (example.question.swapcase(), example.context.swapcase())
    return [sum(language in example.translations for example in examples) for examples in read]


def test_rows_without_ids_are_not_paired_by_position(saved):
    for ours, theirs in ((None, None), ("{}", None), (None, "{}")):
        for gap in (0, 1):
            with pytest.raises(UserError, match=rf"record {1 + gap * bool(theirs)} of .* has no id"):
                covered(saved(capitals(rows("mill", theirs))[gap:]), [saved(rows("mill", ours))])
    assert covered(saved(capitals(rows("mill", "{}"))[:0:-1]), [saved(rows("mill", "{}"))]) == [5]


def test_two_files_with_the_same_ids_do_not_share_a_translation(saved):
    mill, ferry = saved(rows("mill"), "mill.jsonl"), saved(rows("ferry"), "ferry.jsonl")
    for sets in ([[mill], [ferry]], [[mill, ferry]]):
        with pytest.raises(UserError, match=r"mill.jsonl and .*ferry.jsonl each have another question with this id"):
            covered(saved(capitals(rows("ferry"))), *sets)
        both = saved(capitals(rows("mill") + rows("ferry", "ferry.jsonl:q{}")))
        assert sum(covered(both, *sets)) == 12


def test_copies_of_a_set_in_two_languages_share_a_translation_by_random_ids(saved):
    ids = "56beb4343aeaaa14008c925{}"
    sets = [read_files([saved(rows(word, ids))], Use.VALIDATE).examples for word in ("Mühle", "moulin")]
    join_translations(sets, {"en": saved(rows("mill", ids))})
    assert [examples[3].translations["en"].question for examples in sets] == ["mill 3?"] * 2


@both_releases
@pytest.mark.parametrize("ids", ["q{}", None])
def test_a_corpus_pairs_with_what_it_was_made_from(saved, translated, old, ids, caplog):
    data = rows("mill", ids)
    data[1]["context"], data[2]["answer"] = "", "absent"  # translating skips the first, and training both
    mill, ferry = saved(data), saved(rows("ferry", ids))
    assert covered(translated([mill], old), [mill]) == [4]
    assert covered(translated([mill], old, limit=3), [mill]) == [2]
    assert covered(translated([ferry], old), [mill, ferry]) == [6]
    assert covered(translated([ferry], old), [mill], [ferry]) == [0, 6]
    assert f"translates no question of {mill}" in caplog.text
    for sets in ([[mill, ferry]], [[ferry, mill]], [[mill], [ferry]]):
        assert sum(covered(translated([mill, ferry], old), *sets)) == 10
    assert covered(translated([ferry], old), [saved(rows("ferry", ids, size=8))]) == [6]


@both_releases
@pytest.mark.parametrize("ids", ["q{}", None])
@pytest.mark.parametrize("field", ["question", "context"])
def test_a_translation_of_an_older_version_is_refused(saved, translated, old, ids, field):
    data = rows("mill", ids)
    corpus = translated([saved(data)], old)
    assert covered(corpus, [saved([row | {"answer": "kind"} for row in data])]) == [6]  # labels may change
    data[3][field] += " (revised)"
    with pytest.raises(UserError, match=r"corpus.json was translated from another version of .*new.jsonl"):
        covered(corpus, [saved(data, "new.jsonl")])


@pytest.mark.parametrize("ids", ["q{}", None])
def test_rows_may_be_sorted_or_dropped_after_translating(saved, translated, ids):
    corpus = translated([saved(rows("mill", ids))])
    assert covered(corpus, [saved(rows("mill", ids)[:0:-1])]) == [5]


def test_a_corpus_of_the_first_release_is_checked_as_far_as_it_can_be(saved, translated, caplog):
    data = sorted(rows("mill"), key=lambda row: row["context"])
    corpus = translated([saved(data)], old=True)
    assert covered(corpus, [saved(data[::-1])]) == [6]
    assert "cannot be checked" not in caplog.text
    assert covered(corpus, [saved(data[1:])]) == [5]
    assert "cannot be checked" in caplog.text
    corpus = translated([saved(rows("mill", None))], old=True)
    assert covered(corpus, [saved([{"guid": row.pop("id")} | row for row in rows("mill")])]) == [6]  # it numbered these
    with pytest.raises(UserError, match="another version"):
        covered(corpus, [saved(rows("mill", None)[1:])])


@pytest.mark.parametrize(("old", "record"), [(True, "translation"), (False, "translation"), (False, "alignment")])
@pytest.mark.parametrize("ids", ["q{}", None])
def test_an_aligned_part_pairs_with_its_original_both_ways(saved, translated, old, record, ids):
    english = saved(rows("mill", ids))
    path = translated([english], old)
    corpus = read_json(path) | {"alignment": {"data": "0"}}
    if record == "alignment":
        del corpus["translation"]
    del corpus["data"][0]["paragraphs"][0]["qas"][1]
    for question in questions(corpus):
        question |= {"answers": [{"text": "MILL", "answer_start": 2}], "is_impossible": False, "label_confidence": 0.9}
    path.write_text(json.dumps(corpus))
    assert covered(english, [path], language="en") == covered(path, [english]) == [5]
    examples = read_files([path], Use.TRAIN).examples
    join_translations([examples], {"other": translated([english], name="other.json")})
    assert [example.translations["other"].question for example in examples] == [e.question for e in examples]
    with pytest.raises(UserError, match="another version"):
        covered(saved([*rows("ferry", ids)[:1], *rows("mill", ids)[1:]]), [path], language="en")


def test_a_translations_own_labels_are_kept_where_they_are_usable(saved, caplog):
    labels = [
        ("mill", {"answers": ["absent", "MILL"]}, (("MILL", 2),)),
        ("YES", {"answer": "YES"}, (("YES", -1),)),
        ("", {"is_impossible": True}, ()),
        ("mill", {"answer": ""}, None),
        ("mill", {"answer": "absent"}, None),
        ("mill", {"answer": "MILL", "is_impossible": True}, None),
        ("mill", {}, None),
    ]
    data = saved([{"id": n, "question": "q", "context": "a mill", "answer": row[0]} for n, row in enumerate(labels)])
    bare = [{"id": n, "question": "Q", "context": "A MILL"} for n in range(len(labels))]
    files = {"up": saved([row | label[1] for row, label in zip(bare, labels, strict=True)]), "bare": saved(bare)}
    for with_labels in (False, True):
        examples = read_files([data], Use.TRAIN, blank_is_no_answer=True).examples
        assert join_translations([examples], files, with_labels=with_labels, blank_is_no_answer=True) == []
        assert all(example.translations.keys() == files.keys() for example in examples)
        assert [example.translation_references for example in examples] == [
            {"up": wanted} if with_labels and wanted is not None else {} for *_, wanted in labels
        ]
    assert "3 translations have a label of their own, and 4 have none" in caplog.text


def test_examples_that_come_from_no_file_are_paired_by_id(saved):
    examples = [Example("q2", "mill 1?", "a mill of kind 1")]
    join_translations([examples], {"up": saved(capitals(rows("mill")))})
    assert examples[0].translations["up"].question == "MILL 1?"
