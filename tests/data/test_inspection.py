import json

import pytest

from tests.support.files import shared, write_lines


def test_the_share_of_answers_by_segments_is_near_the_papers(cli):
    for name, published in (("cmrc2018/train", [74.6, 13.1, 12.3]), ("drcd/dev", [99.2, 0.7, 0.1])):
        found = json.loads(cli("inspect", shared(f"data/{name}.json.gz"), "--json"))
        assert list(found["segments_per_answer"].values()) == pytest.approx(published, abs=1)


def test_it_lists_faults_and_its_advice_works(cli, tiny, tmp_path):
    context = "".join(map(chr, range(0x4E00, 0x4E00 + 100))) + "，😀。"
    answers = [context[20:50], context[99:102], "不在", ""]
    data = write_lines(
        tmp_path / "d.jsonl", [{"question": f"问{n}", "context": context, "answer": a} for n, a in enumerate(answers)]
    )
    flags = (
        "inspect",
        data,
        "--model_name_or_path",
        tiny,
        "--max_seq_length",
        40,
        "--doc_stride",
        4,
        "--max_answer_length",
        10,
    )
    found = json.loads(cli(*flags, "--json"))
    assert (found["questions"], found["passages"], found["passage_characters"]["max"]) == (4, 1, 103)
    assert found["answers"] == {"span": 2, "yes": 0, "no": 0, "unanswerable": 0, "unlabelled": 1}
    assert found["segments_per_answer"] == {"one": 50, "two": 50, "more": 0}
    assert found["mended"] == {"no offset: found": 2, "blank answer: read as not labelled": 1}
    assert found["bad_records"] == [f'{data}, question 3 (line 3): the answer "不在" is not in its passage.']
    fit = found["model"]
    assert fit["windows_per_question"]["max"] == 4
    assert 10 < fit["unknown_token_percent"] < 60
    assert fit["answers_in_no_window"]["first_ids"] == fit["answers_too_long"]["first_ids"] == ["1"]
    assert "answers_in_no_window" in cli(*flags)

    advice = fit["answers_in_no_window"]["fix"].split(",")[0].split() + fit["answers_too_long"]["fix"].split()
    fixed = json.loads(cli(*flags, *advice, "--json"))["model"]
    assert fixed["answers_in_no_window"] == fixed["answers_too_long"] == {"count": 0}


def test_it_reads_as_train_does(tmp_path, cli):
    (sheet := tmp_path / "sheet.csv").write_text("question,context,answer\nq,a mill,mill\nr,a mill,\ns,a mill,barn\n")
    found = [json.loads(cli("inspect", sheet, "--json", *flags)) for flags in ((), ["--blank_is_no_answer"])]
    assert [(own["answers"]["unanswerable"], len(own["bad_records"])) for own in found] == [(0, 1), (1, 1)]
    assert "is not in its passage" in cli("inspect", sheet, "--on_bad_record=error", status=2)
    (tmp_path / "set").mkdir()
    sheet.rename(tmp_path / "set/train.csv")
    assert json.loads(cli("inspect", "--dataset_name", tmp_path / "set", "--json"))["questions"] == 3
