"""The server's page, in a real browser."""

import copy
import json
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from mrc_ds import Reader
from mrc_ds.runs.spec import Calibration
from tests.support.answering import PASSAGES, QUESTION, squad_reader
from tests.support.browser import PHONE, browser, watched_page  # noqa: F401
from tests.support.lists import shopping, tagger_run
from tests.support.our_server import SHORT, TOKEN, Passes, call, served, wait_for
from tests.support.serving import serving


@pytest.fixture(scope="module")
def tabs(browser):  # noqa: F811
    """A desktop's and a phone's, which all the tests share."""
    return [watched_page(browser, ["http://127.0.0.1:"], **options) for options in ({}, PHONE)]


@pytest.fixture
def desktop(tabs):
    yield from checked(*tabs[0])


@pytest.fixture
def phone(tabs):
    yield from checked(*tabs[1])


def checked(page, faults):
    """The browser itself logs each request that is refused. Any other error is the page's."""
    faults.clear()
    yield page
    assert [fault for fault in faults if not str(fault).startswith("Failed to load resource")] == []


def ask(page, question=None, text=None):
    """Gives what the page then says."""
    for label, value in (("Passages", text), ("Question", question)):
        if value is not None:
            page.get_by_label(label).fill(value)
    page.get_by_role("button", name="Ask").click()
    page.wait_for_function("() => !['', 'Reading…'].includes(document.querySelector('#status').textContent)")
    return page.inner_text("#status")


def test_an_answer_stands_in_its_sentence_and_text_stays_text(desktop, phone):
    hostile = '😀 <b>New</b> &amp; <img src="x" onerror="document.title = 1">'
    sentence = f"Now {hostile} the granite bridge\nis 120 metres long."
    text = f"{PASSAGES[2]} {'w' * 150}\n \nIt rained. {sentence} It is old."
    for page, fitted in ((desktop, True), (phone, False)):
        reader = copy.copy(squad_reader())
        reader.spec = replace(reader.spec, calibration=Calibration() if fitted else None)
        with served(reader, TOKEN) as url:
            page.goto(url)
            page.get_by_label("Token").fill(TOKEN)
            assert ask(page, QUESTION, text) == "The likeliest answer:"
            assert call(url, "/health")[1]["calibrated"] is fitted
        best = reader.answer(QUESTION, text)
        assert page.inner_text("#answers mark") == page.text_content(".passage mark") == best.text == "120 metres"
        assert page.text_content("#answers .sentence") == sentence
        facts = page.inner_text("#answers small")
        assert f"{int(100 * best.confidence)} % confidence" in facts
        assert (facts.endswith(", paragraph 2"), "not fitted for this model" in facts) == (True, not fitted)
        assert page.inner_text("#model") == "Model: <b>bridges</b>"
        page.click("#whole summary")
        assert page.text_content(".passage") == text
        assert page.locator("b, img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def test_a_guess_and_no_answer_are_called_so(desktop, doubter):
    def colour():
        return desktop.eval_on_selector("#answers mark", "mark => getComputedStyle(mark).backgroundColor")

    with served(squad_reader()) as url:
        desktop.goto(url)
        assert ask(desktop, QUESTION, PASSAGES[3]) == "The likeliest answer:"
        assert desktop.locator("li:visible").count() == 1 < desktop.locator("li").count()
        strong = colour()
        for question in ("Who won the election?", "What do swans eat?"):
            assert ask(desktop, question).startswith("Only a guess")
            assert colour() != strong
        assert "cannot say “no answer”" in desktop.inner_text("#found")
    with served(Reader.from_pretrained(doubter, null_score_diff_threshold=0)) as url:
        desktop.goto(url)
        assert ask(desktop, QUESTION, PASSAGES[2]).startswith("No answer")
        assert desktop.inner_text("#found") == ""


def test_the_parts_of_an_answer_far_down_a_document_come_first(phone, tiny):
    reader, example = Reader.from_pretrained(tagger_run(tiny) / "model"), shopping(2, seed=1)[1]
    text = "今天下雨，路上没有人。\n\n" * 129 + example.context
    with served(reader, max_body_bytes=100_000) as url:  # It takes 4 passages at most.
        phone.goto(url)
        assert ask(phone, example.question, text) == "The likeliest answer has 2 parts:"
    wanted = [part.text for part in example.parts]
    assert phone.locator("#answers mark").all_text_contents() == wanted
    assert phone.locator("#answers .sentence").all_text_contents() == [example.context] * 2
    assert phone.inner_text("#answers small").endswith("paragraph 130")
    expect(phone.locator("#answers mark").first).to_be_in_viewport()
    phone.click("#whole summary")
    assert phone.locator(".passage mark").all_text_contents() == wanted
    expect(phone.locator(".passage mark").first).to_be_in_viewport()


def test_an_answer_goes_when_its_question_changes_and_a_cut_question_is_said_to_be(desktop, trained):
    passes = Passes(trained() / "model")
    with served(passes.reader) as url:
        desktop.goto(url)
        passes.let(3)
        for label in ("Question", "Passages"):
            ask(desktop, "多长？", "桥长120米。")
            assert "too long" not in desktop.inner_text("#found")
            desktop.get_by_label(label).press("x")
            assert desktop.inner_text("#results") == ""
        ask(desktop, "桥" * 24 + "有多长？")
        assert f"read only this much: “{'桥' * 24}”" in desktop.inner_text("#found")

        desktop.get_by_label("Question").press("Enter")
        wait_for(lambda: passes.begun == 4)
        with desktop.expect_event("requestfailed"):  # So the answer that is on its way can never be shown.
            desktop.get_by_label("Question").press("x")
        passes.let(1)
        assert desktop.inner_text("#results") == ""


def test_faults_are_said_plainly_and_an_open_tab_learns_of_a_token(desktop, trained):
    reader = Reader.from_pretrained(trained() / "model")
    with served(reader, max_windows=2) as url:
        desktop.goto(url)
        expect(desktop.locator("#model")).to_contain_text("bridges")
        assert ask(desktop, "多长？", " ") == "Paste some text first."
        for text in ("桥" * 200, "桥" * 2000):  # too many windows, and too many bytes
            assert ask(desktop, text=text) == "The text is longer than this server reads at once. Paste a part of it."
        assert ask(desktop, "长" * 2001, "桥") == "The question is over 2,000 characters long. Shorten it."
        assert "<" not in ask(desktop, "多长？")
        desktop.route("**/answer", lambda route: route.fulfill(status=502, body="<html>Bad Gateway"), times=1)
        assert ask(desktop).startswith("The server failed to answer.")
        assert desktop.locator("li, mark").count() == 0
        assert desktop.get_by_label("Token").is_hidden()
    assert ask(desktop).startswith("The server cannot be reached.")
    with served(reader, TOKEN, port=int(url.rpartition(":")[2])):
        assert ask(desktop).startswith("This server needs a token.")
        desktop.keyboard.type("桥")
        assert ask(desktop).startswith("That token is not right.")
        desktop.get_by_label("Token").fill(TOKEN)
        ask(desktop)
        assert desktop.inner_text("#answers mark") == "桥"


def test_a_page_of_another_site_cannot_put_the_model_to_work(browser, trained):  # noqa: F811
    passes = Passes(trained() / "model")
    passes.let(100)
    with served(passes.reader) as url, serving(lambda _: (200, b"<p>", {"Content-Type": "text/html"})) as other:
        page = browser.new_page()
        post = "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body}).then(() => null)"
        for site, passes_made in ((other, 0), (url, 1)):
            page.goto(site)
            page.evaluate(post, [f"{url}/answer", json.dumps(SHORT)])
            assert passes.begun == passes_made
        page.close()


def test_a_quotation_is_its_whole_sentence_and_a_pasted_line_is_named(desktop):
    sentence = (
        "There is no evidence"
        + ", however hard anyone has looked," * 6
        + " that Mr. J. Smith's bridge is 120 metres long."
    )
    with served(squad_reader()) as url:
        desktop.goto(url)
        said = ask(desktop, QUESTION, f"😀 The mill is old.\nIt rained.\nWe went home. {sentence} So we left.")
        assert (desktop.inner_text("#answers .sentence"), desktop.inner_text("#answers mark")) == (
            sentence,
            "120 metres",
        )
        assert desktop.inner_text("#answers small").endswith(", line 3")
        assert not said.startswith("The answer")
