"""When someone else's checkpoint gives no answer."""

import json
import shutil

import pytest

from mrc_ds import Reader, pipeline
from mrc_ds.modeling.abstention import trained_to_abstain
from tests.support.answering import PASSAGES, QUESTION
from tests.support.files import read_json, write_lines
from tests.support.hub import mock_hub

CONTEXT = PASSAGES[2]


def reasons(caplog):
    lines = [line for line in caplog.messages if "may give no answer" in line]
    caplog.clear()
    return lines


@pytest.mark.parametrize(
    ("name", "datasets", "reason"),
    [
        ("team/reader", "[squad_v2]", "card lists squad_v2"),
        ("team/reader", "rajpurkar/squad_v2", "card lists rajpurkar/squad_v2"),
        ("team/reader", "[squad, theatticusproject/cuad-qa]", "card lists theatticusproject/cuad-qa"),
        ("team/roberta-base-squad2", None, "name has squad2"),
        ("team/bert-SQuAD-v2.0-large", "[our-own-set]", "name has SQuAD-v2.0"),
        ("team/bert_squad_v2_epoch3", "[a: b: [", "name has squad_v2"),
        ("team/bert-squad2", "7", "name has squad2"),
        ("team/roberta-base-squad2-finetuned-squad", "[rajpurkar/squad]", None),
        ("squad2-experiments/bert-squad", None, None),
        *((f"team/bert-squad{end}", None, None) for end in ("", "-v1.1", "-2epochs", "-2-epochs", "-2023", "-2e-5")),
    ],
)
def test_the_card_decides_or_else_the_name(tmp_path, caplog, name, datasets, reason):
    if datasets:
        (tmp_path / "README.md").write_text(f"---\r\ndatasets: {datasets}\r\n---\r\nBetter than squad_v2.")
    assert trained_to_abstain(name, tmp_path) == bool(reason)
    assert [reason in line for line in reasons(caplog)] == [True] * bool(reason)


def test_a_folders_name_changes_nothing(doubter, tmp_path, cli):
    named = shutil.copytree(doubter, tmp_path / "bert-squad2")
    assert Reader.from_pretrained(named).answer(QUESTION, CONTEXT) == Reader.from_pretrained(doubter).answer(
        QUESTION, CONTEXT
    )
    (named / "README.md").write_text("---\ndatasets: [squad_v2]\n---\n")
    data = write_lines(tmp_path / "data", [{"question": QUESTION, "context": CONTEXT, "answer": "1901"}])
    cli("train", "--model_name_or_path", named, "--train_file", data, "--max_steps=0", "--output_dir", tmp_path / "run")
    cli("export", tmp_path / "run/model", "--output_dir", tmp_path / "plain")
    assert not (tmp_path / "plain/README.md").exists()
    assert Reader.from_pretrained(tmp_path / "plain").answer(QUESTION, CONTEXT).text == ""


def test_a_checkpoint_that_was_trained_to_abstain_does(doubter, tmp_path, cli, caplog, monkeypatch):
    carded = shutil.copytree(doubter, tmp_path / "carded")
    (carded / "README.md").write_text("---\ndatasets:\n- squad_v2\n---\n")
    data = write_lines(tmp_path / "data.jsonl", [{"id": "q", "question": QUESTION, "context": CONTEXT}])
    asked = "ask", "team/reader", "--question", QUESTION, "--context", CONTEXT
    with mock_hub(monkeypatch, tmp_path / "hub", {"main": doubter, "v2": carded}):
        assert json.loads(cli(*asked))["text"]
        assert reasons(caplog) == []
        assert json.loads(cli(*asked, "--model_revision", "v2"))["text"] == ""
        assert len(reasons(caplog)) == 1
    cli("predict", carded, data, "--output_dir", tmp_path / "out")
    assert read_json(tmp_path / "out/predictions.json") == {"q": ""}
    cli("export", carded, "--format", "onnx", "--output_dir", tmp_path / "exported")
    for model in (carded, tmp_path / "exported"):
        reader = Reader.from_pretrained(model)
        assert (reader.answer(QUESTION, CONTEXT).text, reader.answer_from(QUESTION, [CONTEXT])) == ("", [])
        assert pipeline(model=model)(QUESTION, CONTEXT)["answer"]  # as in the old pipeline, until it is asked to


@pytest.mark.parametrize("flags", [(), ("--several_passages",)])
def test_labelled_data_with_unanswerable_questions_decides_for_itself_alone(doubter, tmp_path, cli, caplog, flags):
    bare = {"id": "q", "question": QUESTION, "context": CONTEXT}
    labelled = [bare | {"answers": ["14 metres"]}, bare | {"id": "none", "answers": []}]
    sets = {"labelled": labelled, "bare": [bare], "answerable": labelled[:1], "mixed": [bare, labelled[1]]}
    sets["hidden"] = [bare | {"answers": []}]  # as test sets are published
    data = ",".join(f"{name}={write_lines(tmp_path / f'{name}.jsonl', rows)}" for name, rows in sets.items())
    found = json.loads(cli("predict", doubter, data, "--output_dir", tmp_path / "out", *flags))
    answers = {name: read_json(tmp_path / "out/eval" / name / "predictions.json")["q"] for name in sets}
    assert [name for name, text in answers.items() if not text] == ["labelled"]
    assert found["labelled"]["unanswerable"]["f1"] == 100
    assert ["the labelled data" in line for line in reasons(caplog)] == [True]


@pytest.mark.parametrize("flags", [(), ("--several_passages",)])
def test_a_blank_cell_is_no_sign_of_an_unanswerable_question(doubter, tmp_path, cli, flags):
    sheet = tmp_path / "half.csv"
    sheet.write_text(f"id,question,context,answer\nq,{QUESTION},{CONTEXT},14 metres\nblank,When?,{CONTEXT},\n")
    command = "predict", doubter, sheet, "--output_dir", tmp_path / "out", *flags
    found = json.loads(cli(*command))
    assert (found["total"], found["unlabelled"]) == (1, 1)
    assert all(read_json(tmp_path / "out/predictions.json").values())
    assert json.loads(cli(*command, "--can_abstain"))["unanswerable"]["f1"] == 100


@pytest.mark.full
def test_deepsets_reader_abstains():
    mill, bridge = Reader.from_pretrained("deepset/roberta-base-squad2").answer(QUESTION, PASSAGES[2:])
    assert (mill.text, bridge.text) == ("", "120 metres")
