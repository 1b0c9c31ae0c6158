"""Several passages, confidence, and several sets."""

import json
import random
from dataclasses import replace
from itertools import combinations

import pytest

from mrc_ds import Reader, UserError
from mrc_ds.data.words import is_word_boundary
from tests.support.answering import PASSAGES, QUESTION, squad_reader
from tests.support.files import DEV_TRANSLATIONS, SAMPLE, XLRC, read_json, read_lines, write_lines
from tests.support.texts import PIECES


def test_the_right_passage_wins_and_nonsense_has_no_confidence():
    reader = squad_reader()
    best, *others = reader.answer_from(QUESTION, PASSAGES)
    assert (best.text, best.passage, len(others)) == ("120 metres", 3, 2)
    assert best.confidence > 0.8 > others[0].confidence
    banana, empty, _, alone = reader.answer(QUESTION, PASSAGES)
    assert (banana.probability, empty.probability, empty.confidence) == (1, 1, 0)
    assert banana.confidence < 0.05
    assert alone.confidence == pytest.approx(best.confidence, abs=1e-4)
    keys = ["text", "start", "end", "score", "probability", "confidence", "passage", "calibrated"]
    keys += ["sentence", "sentence_start"]
    assert (list(best.to_dict()), best.calibrated) == (keys, False)


def test_answers_are_distinct_whole_words_whatever_the_order(trained):
    reader, rng = Reader.from_pretrained(trained() / "model", batch_size=3), random.Random(0)
    pieces = [*PIECES, " unbelievably ", " Xylophonists ", " 31415926 "]
    for _ in range(10):
        passages = ["".join(rng.choices(pieces, k=rng.randint(0, 60))) for _ in range(5)] * 2
        found = reader.answer_from("什么？", passages, top_k=6)
        assert len({answer.text for answer in found}) == 6
        assert [a.confidence for a in found] == sorted((a.confidence for a in found), reverse=True)
        for answer in found:
            text = passages[answer.passage]
            assert answer.text == text[answer.start : answer.end]
            assert is_word_boundary(text, answer.start)
            assert is_word_boundary(text, answer.end)
        for a, b in combinations(found, 2):
            assert passages[a.passage] != passages[b.passage] or a.end <= b.start or b.end <= a.start
        shuffled = rng.sample(passages, len(passages))
        again = reader.answer_from("什么？", shuffled, top_k=6)
        assert [replace(a, passage=passages.index(shuffled[a.passage])) for a in again] == found


def test_lists_abstention_and_bad_arguments(trained):
    reader = Reader.from_pretrained(trained() / "model")
    assert reader.answer_from(QUESTION, []) == reader.answer_from(QUESTION, ["", " "]) == []
    assert [len(own) for own in reader.answer_from([QUESTION] * 3, [PASSAGES, [], ["banana"]], 2)] == [2, 0, 1]
    for arguments in ((QUESTION, [7]), (QUESTION, None), ([QUESTION] * 2, PASSAGES[:2]), (QUESTION, PASSAGES, 0)):
        with pytest.raises(UserError):
            reader.answer_from(*arguments)
    careful = Reader.from_pretrained(trained() / "model", min_confidence=0.99)
    assert careful.answer_from(QUESTION, PASSAGES) == []
    assert careful.answer(QUESTION, PASSAGES[3]).text == ""


def test_each_passage_keeps_its_own_translation(trained):
    reader = Reader.from_pretrained(trained(**XLRC) / "model", xlrc_carry=True, xlrc_carry_floor=0)
    passages = ["这座桥全长120米。", "磨坊高14米。"]
    translations = [{"en": (QUESTION, PASSAGES[3])}, {"en": (QUESTION, PASSAGES[2])}]
    alone = reader.answer("桥有多长？", passages, translations=translations)
    (best,) = reader.answer_from("桥有多长？", passages, 1, translations=translations)
    assert best.score == pytest.approx(max(alone, key=lambda answer: answer.confidence).score, abs=1e-4)


def test_ask_and_predict_take_several_passages(trained, tmp_path, cli):
    model = trained() / "model"
    wanted = [answer.to_dict() for answer in Reader.from_pretrained(model).answer_from(QUESTION, PASSAGES)]
    files = [tmp_path / f"{number}.txt" for number in range(len(PASSAGES))]
    for file, text in zip(files, PASSAGES, strict=True):
        file.write_text(text)
    asked = "ask", model, "--question", QUESTION
    for given in (json.dumps(PASSAGES), ",".join(map(str, files))):
        assert json.loads(cli(*asked, "--passages", given)) == wanted
    assert "--context or --passages" in cli(*asked, status=2)
    assert "not valid JSON" in cli(*asked, "--passages", "[a", status=2)

    known = {"id": "q", "question": QUESTION, "answers": [wanted[0]["text"]]}
    layouts = (
        [known | {"passages": PASSAGES}],
        [known | {"ctxs": [{"title": "x", "text": text} for text in PASSAGES]}],
        [known | {"context": text} for text in PASSAGES],
    )
    command = "predict", model, tmp_path / "data.jsonl", "--several_passages", "--output_dir", tmp_path / "out"
    for rows in layouts:
        write_lines(tmp_path / "data.jsonl", rows)
        metrics = json.loads(cli(*command))
        assert (metrics["exact_match"], metrics["total"]) == (100, 1)
        (row,) = read_lines(tmp_path / "out/nbest.jsonl")
        assert [(a["text"], a["passage"]) for a in row["candidates"][:3]] == [(a["text"], a["passage"]) for a in wanted]
    write_lines(tmp_path / "data.jsonl", [*layouts[0], known | {"passages": [{"url": "x"}]}])
    assert "data.jsonl, line 2: Each passage must be text" in cli(*command, status=2)


def test_named_files_are_scored_apart_and_plain_ones_together(trained, tmp_path, cli):
    model, zh, ja = trained() / "model", SAMPLE / "dev.zh.json", SAMPLE / "dev.ja.json"
    apart = json.loads(cli("predict", model, f"zh={zh},ja={ja}", "--output_dir", tmp_path / "apart"))
    assert apart["zh"] == read_json(trained() / "metrics.json") != apart["ja"]
    assert apart == {name: read_json(tmp_path / "apart/eval" / name / "metrics.json") for name in ("zh", "ja")}
    assert list(json.loads(cli("tune", tmp_path / "apart", "--on", "zh", "--dry_run"))["sets"]) == ["ja", "zh"]
    odd = tmp_path / "a=b.json"
    odd.write_bytes(ja.read_bytes())
    together = json.loads(cli("predict", model, f"{zh},{odd}", "--output_dir", tmp_path / "together"))
    assert together["total"] == apart["zh"]["total"] + apart["ja"]["total"]
    assert "a name for each file" in cli("predict", model, f"zh={zh},{ja}", "--output_dir", tmp_path, status=2)
    flags = "--translations", DEV_TRANSLATIONS, "--output_dir", tmp_path / "translated"
    translated = json.loads(cli("predict", trained(**XLRC) / "model", f"zh={zh}", *flags))
    own = read_json(trained(**XLRC) / "metrics.json")
    del own["without_translations"]  # only a run reads its set a second time
    assert translated == {"zh": own}


def test_ask_reads_a_file_of_passages_as_its_passages(trained, tmp_path, cli):
    texts = ['桥长"120"米。\n它很老。', "河在东边。"]
    command = "ask", trained() / "model", "--question=多长？", "--passages"
    wanted = cli(*command, json.dumps(texts))
    (tmp_path / "list.json").write_text(json.dumps(texts, indent=1), encoding="utf-8-sig")
    write_lines(tmp_path / "lines.jsonl", [{"id": 1, "text": texts[0]}, texts[1]])
    assert cli(*command, tmp_path / "list.json") == cli(*command, tmp_path / "lines.jsonl") == wanted
    write_lines(tmp_path / "odd.jsonl", [texts[0], {"body": texts[1]}])
    assert "passage 2 must be text" in cli(*command, tmp_path / "odd.jsonl", status=2)
