import pytest
import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

from mrc_ds import pipeline
from mrc_ds.answering.pipelines import Pipeline
from tests.support.answering import PASSAGES, QUESTION, SQUAD_MODEL, squad_reader, xquad
from tests.support.files import read_json, shared

CONTEXT = PASSAGES[2]


def as_list(result):
    return result if isinstance(result, list) else [result]


def assert_same(found, wanted):
    assert type(found) is type(wanted)
    assert as_list(found) == [pytest.approx(result, abs=1e-4) for result in as_list(wanted)]


def test_it_gives_what_the_pipeline_of_transformers_gave():
    golden, examples = read_json(shared("golden/pipeline-4.57.json")), {e.id: e for e in xquad("en")}
    assert (golden["model"], len(golden["cases"])) == (SQUAD_MODEL, 40)
    answer = Pipeline(squad_reader())
    for case in golden["cases"]:
        example = examples[case["id"]]
        assert_same(answer(question=example.question, context=example.context, **case["options"]), case["result"])


def test_every_way_to_call_it(trained):
    answer = pipeline("question-answering", model=trained() / "model", device=-1, torch_dtype=torch.float32)
    pair, one = {"question": QUESTION, "context": CONTEXT}, answer(question=QUESTION, context=CONTEXT)
    assert one["answer"] == CONTEXT[one["start"] : one["end"]] != ""
    for found in (answer(QUESTION, CONTEXT), answer(pair), answer([pair]), answer(X=pair), next(answer(iter([pair])))):
        assert_same(found, one)
    for found in (answer([pair, pair], batch_size=2), answer(question=[QUESTION] * 2, context=CONTEXT)):
        assert_same(found, [one, one])
    assert answer([]) == []
    assert [len(found) for found in answer([pair, pair], topk=3)] == [3, 3]
    assert len(pipeline(model=trained() / "model", top_k=2)(pair)) == 2
    nothing = answer(QUESTION, "a", handle_impossible_answer=True, top_k=5)
    assert {(found["answer"], found["start"], found["end"]) for found in nothing} == {("a", 0, 1), ("", 0, 0)}
    for call, message in (
        (lambda: answer(question=QUESTION, context=""), "cannot be empty"),
        (lambda: answer({"question": QUESTION}), "must be text"),
        (lambda: answer(pair, top_k=0), "top_k must be at least 1"),
        (lambda: answer(pair, max_answer_length=3), "Did you mean max_answer_len"),
        (lambda: answer(pair, max_seq_len=9999), "at most 512"),
        (lambda: pipeline("fill-mask"), "use transformers.pipeline"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("kind", ["roberta", pytest.param("xlm-roberta", marks=pytest.mark.full)])
def test_a_loaded_model_serves_and_chinese_answers_are_no_whole_passages(encoders, kind):
    folder = encoders(kind)  # their tokenizers take each of these passages for one word
    model, tokenizer = AutoModelForQuestionAnswering.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    answer = pipeline("question-answering", model=model, tokenizer=tokenizer)
    for context in (
        "这座桥用花岗岩建成全长一百二十米是镇上最老的桥",
        "この橋は花崗岩で造られた町で最も古い橋です",
    ):
        found = answer("桥有多长？", context, max_answer_len=2, top_k=5)
        assert len(found) == 5
        assert all(0 < len(result["answer"]) < len(context) / 2 for result in found)
