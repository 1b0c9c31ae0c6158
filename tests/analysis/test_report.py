"""The report, in a real headless browser."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.support.files import XLRC, read_json, read_lines, write_lines

HOSTILE = "</script><script>window.hacked=1</script><img src=x onerror='window.hacked=1'>，"
HOSTILE += '<a href="#">河西路</a> &amp; {{ 7*7 }}。'


@pytest.fixture(scope="module")
def browser():
    program = os.environ.get("MRC_BROWSER") or shutil.which("chromium") or shutil.which("google-chrome")
    if not program and not os.environ.get("CI"):
        pytest.skip("needs Chromium on the PATH, or MRC_BROWSER")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def opened(browser, path):
    page, faults = browser.new_page(offline=True), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on(
        "request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or faults.append(request.url)
    )
    page.goto(path.as_uri())
    page.wait_for_function(
        "() => [...document.querySelectorAll('.chart')].every(chart => chart.querySelector('.gtitle'))"
    )
    assert not faults
    return page


def test_the_report_shows_a_run(browser, trained, tmp_path, cli):
    run = trained(**XLRC)
    cli("report", run, trained(head="span"), "--output", tmp_path / "r.html", "--questions", "tower-2")
    page = opened(browser, tmp_path / "r.html")
    assert f"{read_json(run / 'metrics.json')['f1']:.2f}" in page.inner_text("#scores")
    titles = " | ".join(page.locator(".gtitle").all_text_contents())
    for title in ("Loss", "answer length", "segments in the answer", "Error types", "length penalty", "Scores by μ"):
        assert title in titles
    assert [
        titles.count(title) for title in ("last layer's attention", "which segment", "translation (en)", "(ja)")
    ] == [2, 1, 1, 1]
    sums = page.evaluate(
        "[...document.querySelectorAll('.look .chart')].map(c => c._fullData[0])"
        ".map(t => (t.z ? t.z[1] : t.x).reduce((a, b) => a + b))"
    )
    assert sums == pytest.approx([1] * 5, abs=1e-3)

    section, predictions = page.locator("section").first, read_json(run / "predictions.json")
    questions = {row["id"]: row for row in read_lines(run / "questions.jsonl")}
    errors = section.locator(".error").all()
    assert len(errors) == round(16 * (1 - read_json(run / "metrics.json")["exact_match"] / 100))
    for error in errors:
        row = questions[error.locator("code").inner_text()]
        assert error.locator(".passage").text_content() == row["context"]
        assert "".join(error.locator(".passage .gold").all_text_contents()) == row["answers"]["text"][0]
        assert "".join(error.locator(".passage .predicted").all_text_contents()) == predictions[row["id"]]
    section.locator("input").fill("钟楼")
    assert 0 < section.locator(".error:visible").count() <= 4
    assert "has the question nowhere" in cli(
        "report", run, "--questions", "nowhere", "--output", tmp_path / "x.html", status=2
    )


def test_passages_stay_text(browser, trained, tmp_path, cli):
    data = write_lines(
        tmp_path / "d.jsonl", [{"id": "<b>'\"", "question": HOSTILE, "context": HOSTILE, "answer": HOSTILE[9:]}]
    )
    folder = tmp_path / "<img src=x onerror=window.hacked=1>"
    cli("predict", trained() / "model", data, "--output_dir", folder, "--max_seq_length", 256, "--max_answer_length", 5)
    cli("report", folder, "--model", trained() / "model", "--output", tmp_path / "r.html")
    page = opened(browser, tmp_path / "r.html")
    assert page.locator(".error .passage").text_content() == HOSTILE
    assert any("</script>" in label for label in page.locator(".ytick").all_text_contents())
    assert page.evaluate("window.hacked") is None
    assert page.locator("body img, .passage a, .ytick a").count() == 0


def test_a_chain_gives_a_section_for_each_stage(browser, tiny, tmp_path, cli):
    cli(
        "chain",
        "demo_chain",
        "--output_dir",
        tmp_path / "c",
        "--model_name_or_path",
        tiny,
        "--max_steps=2",
        "--eval_steps=1",
    )
    cli("report", tmp_path / "c", "--output", tmp_path / "r.html", "--questions", "pool-1")
    page = opened(browser, tmp_path / "r.html")
    assert page.locator("section h2").all_text_contents() == ["c/english", "c/japanese", "c/chinese"]
    assert "Validation F1" in page.locator(".gtitle").all_text_contents()
