"""Questions without passages, in every command; and the passages of other people's searches."""

import json
import random

import numpy as np
import pytest
from playwright.sync_api import expect

from mrc_ds import Index, Reader, Settings, fit
from mrc_ds.analysis.search_tuner import Outcomes
from mrc_ds.data.examples import Example, Reference
from mrc_ds.runs.spec import SearchFit
from mrc_ds.search.building import build_index
from mrc_ds.search.negatives import wrong_passages
from mrc_ds.settings.groups import FileSettings
from tests.support.answering import QUESTION, SQUAD_MODEL, squad_reader
from tests.support.browser import browser, watched_page  # noqa: F401
from tests.support.files import SAMPLE, XLRC, quick_settings, read_json, read_lines
from tests.support.our_server import call, served

SENTENCE = "The <b>granite</b> bridge is 120 metres long."
DOCUMENTS = {
    "bridge.txt": "Nothing happened on that day. " * 60 + f"No.\n\n😀 It rained.\n{SENTENCE}\n",
    "mill.txt": "The mill was built in 1901. It is 14 metres tall.",
    "ferry.txt": "The ferry leaves at noon.",
}
TWINS = ["The bridge is 120 metres long.", "The bridge is 450 metres long."]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    home = tmp_path_factory.mktemp("collection")
    (home / "docs").mkdir()
    for name, text in DOCUMENTS.items():
        (home / "docs" / name).write_text(text)
    build_index([home / "docs"], home / "idx", FileSettings())
    return home / "idx"


def test_ask_python_and_the_server_give_one_answer_with_its_place(folder, cli):
    best = json.loads(cli("ask", SQUAD_MODEL, "--index", folder, "--question", QUESTION))[0]
    assert (best["text"], best["file"], best["line"], best["sentence"]) == ("120 metres", "bridge.txt", 4, SENTENCE)
    assert DOCUMENTS["bridge.txt"][best["start"] : best["end"]] == best["text"]
    assert best["passage_id"].startswith("bridge.txt#")
    index = Index(folder)
    assert squad_reader().answer_from(QUESTION, index)[0].to_dict() == best
    both = squad_reader().answer_from(["When was the mill built?", "zebra"], index, top_k=1)
    assert [[answer.text for answer in own] for own in both] == [["1901"], []]
    with served(squad_reader(), index=index) as url:
        reply = call(url, "/answer", {"question": QUESTION})[1]["answers"][0]
        assert reply == pytest.approx(best, abs=1e-4)
        assert call(url, "/answer", {"question": "zebra"}) == (200, {"answers": []})
        assert "no word to search for" in call(url, "/answer", {"question": "?"})[1]["error"]
        own = call(url, "/answer", {"question": QUESTION, "passages": [{"id": 7, "text": TWINS[1]}]})[1]["answers"][0]
        assert (own["text"], own["passage_id"]) == ("450 metres", "7")
    with served(squad_reader()) as url:
        assert "no --index" in call(url, "/answer", {"question": QUESTION})[1]["error"]
    assert "no word to search for" in cli("ask", SQUAD_MODEL, "--index", folder, "--question", "？", status=2)
    assert "from an --index" in cli("ask", "m", "--question", "q", "--context", "c", "--top_passages", 3, status=2)


def test_the_page_searches_the_collection_or_reads_a_text(folder, browser):  # noqa: F811
    page, faults = watched_page(browser, ["http://127.0.0.1:"])
    with served(squad_reader(), index=Index(folder)) as url:
        page.goto(url)
        expect(page.get_by_label("Passages")).to_be_hidden()
        page.get_by_role("searchbox").fill(QUESTION)
        page.get_by_role("button", name="Ask").click()
        expect(page.locator("#answers mark")).to_have_text("120 metres", timeout=60_000)
        assert page.text_content("#answers .sentence") == SENTENCE
        assert page.inner_text("#answers small").endswith("bridge.txt, line 4")
        page.get_by_label("Search the collection").uncheck()
        page.get_by_label("Passages").fill(TWINS[1])
        page.get_by_role("button", name="Ask").click()
        expect(page.locator("#answers mark")).to_have_text("450 metres", timeout=60_000)
    assert faults == []


@pytest.mark.parametrize("name", ["q.csv", "q.jsonl"])
def test_predict_says_whether_the_search_or_the_reader_failed(folder, cli, tmp_path, name):
    rows = [
        (QUESTION, "120 metres"),
        ("When was the mill built?", "14 metres"),  # in the passage, but not the reader's answer
        ("Who owns the zebra?", "Nobody at all"),
        ("???", "noon"),
    ]
    lines = ["question,answer", *map(",".join, rows)]
    if name == "q.jsonl":
        lines = [json.dumps({"question": question, "answers": [answer]}) for question, answer in rows]
    (tmp_path / name).write_text("\n".join(lines))
    cli("predict", SQUAD_MODEL, tmp_path / name, "--index", folder, "--output_dir", tmp_path / "out")
    metrics = read_json(tmp_path / "out/metrics.json")
    assert (metrics["recall"], metrics["exact_match"]) == (50, 25)
    assert read_lines(tmp_path / "out/nbest.jsonl")[0]["candidates"][0]["file"] == "bridge.txt"


def test_the_score_of_a_search_decides_between_equal_answers_and_ids_come_back(cli, tmp_path):
    for scores, wanted in (([9, 1], "a"), ([1, 9], "b"), ([-0.1, -3], "a")):
        passages = [{"id": id, "text": text, "score": s} for id, text, s in zip("ab", TWINS, scores, strict=True)]
        assert squad_reader().answer_from(QUESTION, passages)[0].passage_id == wanted
    (tmp_path / "q.jsonl").write_text(json.dumps({"question": QUESTION, "ctxs": passages}))
    cli("predict", SQUAD_MODEL, tmp_path / "q.jsonl", "--several_passages", "--output_dir", tmp_path / "out")
    best = read_lines(tmp_path / "out/nbest.jsonl")[0]["candidates"][0]
    assert (best["passage_id"], best["search_score"]) == ("a", -0.1)


def test_the_fit_finds_the_weight_the_number_of_passages_and_the_confidence():
    """The right passage is one of the first two, and the reader is surer, but wrong, in the third."""
    draw = np.random.default_rng(0)
    right = np.eye(6)[draw.integers(0, 2, 400)] * (draw.random((400, 1)) < 0.6)
    confidence = np.where(right, 0.99, 0.9) + np.array([0, 0, 0.099, 0, 0, 0])
    outcomes = Outcomes(
        confidence, np.tile(np.linspace(0, 0.1, 6), (400, 1)), np.dstack([right] * 2), np.zeros((400, 2))
    )
    found = outcomes.fitted()
    odds, scores = outcomes.chosen(found)
    assert (found.passages, scores[:, 0].mean()) == (2, right.sum() / 400)
    assert outcomes.chosen(SearchFit())[1].sum() == 0
    assert (1 / (1 + np.exp(-found.slope * odds - found.bias))).mean() == pytest.approx(scores[:, 0].mean(), abs=0.03)


def test_training_with_negatives_then_tuning_over_an_index(tiny, trained, cli, tmp_path):
    train = SAMPLE / "train.zh.json"
    epoch = {"max_steps": None, "num_train_epochs": 1, "batch_size": 64}
    fit(Settings(**quick_settings(tiny, tmp_path / "run", negatives=1, **epoch, **XLRC)))
    model = tmp_path / "run/model"
    assert not Reader.from_pretrained(model).spec.abstains  # none of the user's own questions lacks an answer
    steps = [read_json(run / "status.json")["total_steps"] for run in (tmp_path / "run", trained(**epoch, **XLRC))]
    assert steps[0] > 1.5 * steps[1]
    cli("index", train, "--output_dir", tmp_path / "idx")
    asked = model, train, "--index", tmp_path / "idx"
    cli("predict", *asked, "--top_passages", 4, "--output_dir", tmp_path / "before")
    tuned = json.loads(cli("tune", tmp_path / "before", "--model", model, "--output_dir", tmp_path / "tuned"))
    assert tuned["before"]["f1"] == pytest.approx(read_json(tmp_path / "before/metrics.json")["f1"])
    cli("predict", tmp_path / "tuned", *asked[1:], "--output_dir", tmp_path / "after")
    after = read_json(tmp_path / "after/metrics.json")
    assert (after["f1"], after["search"]["passages"]) == (
        pytest.approx(tuned["after"]["f1"]),
        tuned["after"]["passages"],
    )
    assert (after["calibrated"], read_json(tmp_path / "tuned/config.json")["format_version"]) == (True, 4)
    assert "Name the model that gave" in cli("tune", tmp_path / "before", "--model", SQUAD_MODEL, "--dry_run", status=2)


def test_a_negative_is_the_nearest_passage_that_lacks_the_answer():
    texts = [TWINS[0], "That long bridge: 120 Metres.", "The bridge was long closed.", "The old ferry."]
    examples = [Example(str(n), "Unasked?", text, ()) for n, text in enumerate(texts)]
    examples[0] = Example("0", QUESTION, texts[0], (Reference("120 metres", 14),))
    random.Random(0).shuffle(examples)
    (wrong,) = wrong_passages(examples, 1)
    assert (wrong.question, wrong.context, wrong.references) == (QUESTION, texts[2], ())


def test_haystack_runs_the_reader_behind_its_retriever_also_from_a_stored_pipeline():
    from haystack import Document, Pipeline
    from haystack.components.retrievers.in_memory import InMemoryBM25Retriever
    from haystack.document_stores.in_memory import InMemoryDocumentStore

    from mrc_ds.integrations.haystack import MrcReader

    store, pipeline = InMemoryDocumentStore(), Pipeline()
    store.write_documents([Document(id=name, content=text) for name, text in DOCUMENTS.items()])
    pipeline.add_component("search", InMemoryBM25Retriever(store))
    pipeline.add_component("reader", MrcReader(SQUAD_MODEL, top_k=1))
    pipeline.connect("search.documents", "reader.documents")
    stored = Pipeline.loads(pipeline.dumps(), allowed_modules=["mrc_ds"])
    (answer,) = stored.run({"query": QUESTION})["reader"]["answers"]
    span = answer.document_offset
    assert (answer.document.id, answer.document.content[span.start : span.end]) == ("bridge.txt", "120 metres")
    assert answer.data == "120 metres"


def test_langchain_keeps_the_sentence_that_answers():
    from langchain_core.documents import Document

    from mrc_ds.integrations.langchain import MrcCompressor

    documents = [Document(f"It rained. {text}", id=str(n), metadata={"score": n}) for n, text in enumerate(TWINS)]
    compressor = MrcCompressor(reader=squad_reader(), top_k=1, score_key="score")
    (kept,) = compressor.compress_documents(documents, QUESTION)
    assert (kept.id, kept.page_content, kept.metadata["score"]) == ("1", TWINS[1], 1)
    assert kept.metadata["answer"]["text"] == "450 metres"
    assert compressor.compress_documents([], QUESTION) == []
