"""Answers of several spans, from every file that can hold them and back."""

import json
from dataclasses import replace

import pytest

from mrc_ds import UserError
from mrc_ds.data.examples import Example, Reference
from mrc_ds.data.formats.output import write_examples
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.translation.corpus import input_digests
from tests.support.files import read_json, shared, write_lines
from tests.support.lists import shopping

PASSAGE = "Ann met Bo and Cy."
ANN, BO, CY = Reference("Ann", 0), Reference("Bo", 8), Reference("Cy", 15)


def answers(tmp_path, *labels, use=Use.TRAIN, **options):
    rows = [{"id": "q", "question": "Who?", "context": PASSAGE} | own for own in labels]
    (example,) = read_files([write_lines(tmp_path / "rows.jsonl", rows)], use, **options).examples
    return example.answers


def annotations(*lists):
    results = [[{"value": {"start": span.start, "end": span.end, "labels": ["A"]}} for span in own] for own in lists]
    return {"data": {"question": "Who?", "text": PASSAGE}, "annotations": [{"result": own} for own in results]}


def test_the_tools_and_cjrc_mark_parts():
    for name, expected in read_json(shared("cases/expected-several.json")).items():
        examples = read_files([shared(f"cases/{name}")], Use.TRAIN).examples
        assert {e.id: [list(part) for part in e.parts] for e in examples} == expected["parts"]


def test_multispanqa_is_read_as_words_with_tags(tmp_path):
    reading = read_files([shared("data/multispanqa/valid.json.gz")], Use.TRAIN)
    assert (len(reading.examples), sum(len(example.parts) for example in reading.examples)) == (653, 1911)
    assert all(e.context[part.start : part.end] == part.text for e in reading.examples for part in e.parts)

    words = {"question": ["who", "met"], "context": ["Ann", "Lee", "Bo", "and", "Cy"]}
    assert answers(tmp_path, words | {"label": list("BIBOI")}) == [(("Ann Lee", 0), ("Bo", 8), ("Cy", 15))]
    assert answers(tmp_path, words, use=Use.PREDICT) == []
    with pytest.raises(UserError, match="for each of the passage's 5 words"):
        answers(tmp_path, words | {"label": list("BO")})


def test_one_annotation_is_one_answer_and_several_are_alternatives(tmp_path):
    assert answers(tmp_path, annotations([CY, ANN], [BO])) == [(ANN, CY), (BO,)]
    assert answers(tmp_path, annotations([ANN], [BO]), several_answers=True) == [(ANN,), (BO,)]
    assert answers(tmp_path, annotations([ANN, ANN])) == [(ANN,)]
    doccano = {"label": [[0, 3, "A"], [8, 10, "A"]]}, {"label": [[15, 17, "A"]]}
    assert answers(tmp_path, *doccano) == [(ANN, BO), (CY,)]
    assert answers(tmp_path, {"label": [[0, 3, "A"]]}, doccano[1], several_answers=True) == [(ANN,), (CY,)]


def test_listed_answers_are_parts_only_when_the_user_says_so(tmp_path):
    assert answers(tmp_path, {"answers": ["Cy", "Ann"], "answer_parts": "the first"}) == [(CY,), (ANN,)]
    assert answers(tmp_path, {"answers": ["Cy", "Ann", "Cy", ""]}, several_answers=True) == [(ANN, CY)]
    assert answers(tmp_path, {"answer": "Bo"}, {"answer": "Ann"}, several_answers=True) == [(ANN, BO)]


def test_a_part_is_not_found_inside_another(tmp_path):
    row = {"context": "Chest pain, painful joints and pain.", "answers": [["pain", "Chest pain"]]}
    assert answers(tmp_path, row) == [(("Chest pain", 0), ("pain", 31))]
    stated = row | {"answers": {"text": ["pain", "Chest pain"], "answer_start": [6, 0]}}
    for said in ({"answer_parts": [2]}, {}):
        assert answers(tmp_path, stated | said, several_answers=True) == [(("Chest pain", 0), ("pain", 6))]


def test_an_answer_with_a_part_missing_is_not_trained_on(tmp_path):
    with pytest.raises(UserError, match='the part "Di" of its answer is not in its passage'):
        answers(tmp_path, {"answers": [["Ann", "Di"]]})
    assert answers(tmp_path, {"answers": [["Ann", "Di"]]}, use=Use.SCORE) == [(("Di", -1), ANN)]


def test_several_answers_false_leaves_no_answer_with_parts(tmp_path):
    assert answers(tmp_path, annotations([CY, ANN]), several_answers=False) == [(CY,), (ANN,)]
    for label in ({"answers": [["Ann", "Bo"]]}, {"label": [[0, 3, "A"], [8, 10, "A"]]}):
        with pytest.raises(UserError, match="one answer consists of 2 spans"):
            answers(tmp_path, label, several_answers=False)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "xlsx", "parquet"])
def test_every_written_format_keeps_parts_apart_from_alternatives(tmp_path, suffix):
    sorts = [[(ANN, CY), (BO,)], [(ANN, BO, CY)], [(ANN,), (BO,)], [(BO,)], []]
    asked = Example("", "Who?", PASSAGE)
    examples = [replace(asked, id=f"q{number}").with_answers(own) for number, own in enumerate(sorts)]
    write_examples(path := tmp_path / f"out.{suffix}", examples)
    assert read_files([path], Use.TRAIN).examples == examples
    assert [Example.from_row(example.to_row()) for example in examples] == examples


def test_convert_keeps_what_the_flag_said_and_inspect_counts_it(tmp_path, cli):
    rows = [{"question": "Who?", "context": PASSAGE, "answers": own} for own in (["Ann", "Bo", "Cy"], ["Bo"])]
    listed = write_lines(tmp_path / "listed.jsonl", rows)
    assert "answers_of_several_spans" not in json.loads(cli("inspect", listed, "--json"))
    cli("convert", listed, "--output", tmp_path / "parts.csv", "--several_answers")
    for words in ([tmp_path / "parts.csv"], [listed, "--several_answers"]):
        found = json.loads(cli("inspect", *words, "--json"))["answers_of_several_spans"]
        assert (found["count"], found["parts"]["max"]) == (1, 3)


def test_carried_labels_stay_the_parts_of_one_answer(tiny, tmp_path, cli):
    examples = shopping(3)
    rows = [{"id": e.id, "question": e.question, "context": e.context} for e in examples]
    copy = write_lines(tmp_path / "copy.jsonl", rows)
    rows = [row | {"answers": [part.text for part in e.parts]} for row, e in zip(rows, examples, strict=True)]
    flags = "--model", tiny, "--output", tmp_path / "carried.json", "--several_answers"
    cli("align", write_lines(tmp_path / "listed.jsonl", rows), copy, *flags)
    carried = read_files([tmp_path / "carried.json"], Use.TRAIN).examples
    assert [example.answers for example in carried] == [example.answers for example in examples]
    digests = [input_digests([copy], {"several_answers": said}) for said in (True, None, False)]
    assert digests[0] != digests[1] == digests[2]  # so a chain does not reuse labels that were carried as alternatives
