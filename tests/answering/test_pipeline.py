import shutil
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

from mrc_ds import Reader, pipeline
from mrc_ds.answering.pipelines import Pipeline
from mrc_ds.runs.spec import ModelSpec, read_config
from tests.support.answering import PASSAGES, QUESTION, SQUAD_MODEL, squad_reader, xquad
from tests.support.files import read_json, read_lines, shared, write_lines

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


def test_a_model_of_ours_answers_as_in_predict_until_an_option_is_set(trained, tmp_path):
    rows = read_lines(trained() / "questions.jsonl")
    answer = pipeline(model=trained() / "model")
    for found, row in zip(answer(rows), read_lines(trained() / "nbest.jsonl"), strict=True):
        best = row["candidates"][0]
        assert_same(
            found, {"score": best["probability"], "start": best["start"], "end": best["end"], "answer": best["text"]}
        )
    unpenalised = pipeline(model=trained(head="span") / "model")
    assert max(len(result["answer"]) for found in unpenalised(rows, top_k=20) for result in found) > 20
    for options, settings in (
        ({"max_answer_len": 2}, {"max_answer_length": 2}),
        (
            {"max_seq_len": 32, "doc_stride": 3, "max_question_len": 4},
            {"max_seq_length": 32, "doc_stride": 3, "max_question_length": 4},
        ),
    ):
        reader = Reader.from_pretrained(trained() / "model", **settings)
        wanted = reader.answer([row["question"] for row in rows], [row["context"] for row in rows])
        assert [found["answer"] for found in answer(rows, **options)] == [found.text for found in wanted]
        chosen = answer.defaults.changed(options)
        (example,) = answer.examples(rows[0]["question"], rows[0]["context"], chosen)
        assert answer.count_windows(example, chosen) == len(reader.logits([example]).null)
    (widened,) = {found["answer"] for found in as_list(answer(QUESTION, "unbelievably", top_k=5, align_to_words=True))}
    assert widened == "unbelievably"

    model = shutil.copytree(trained() / "model", tmp_path / "model")
    spec = ModelSpec.read(model)
    for changes in ({"null_score_diff_threshold": -100}, {"min_confidence": 1}):
        replace(spec, abstains=True, answers=replace(spec.answers, **changes)).write(model, read_config(model))
        answer = pipeline(model=model)
        assert [answer(QUESTION, CONTEXT)[key] for key in ("answer", "start", "end")] == ["", 0, 0]
        assert answer(QUESTION, CONTEXT, handle_impossible_answer=False)["answer"]


def test_a_model_of_ours_says_yes(trained, tmp_path):
    yes = write_lines(tmp_path / "yes.jsonl", [{"question": "是吗？", "context": "是的。", "answer": "YES"}])
    model = trained(train_file=yes, validation_file=None) / "model"
    assert pipeline(model=model)("是吗？", "是的。")["answer"] == "YES"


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
