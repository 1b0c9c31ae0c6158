"""The report, in a real headless browser."""

import json
from dataclasses import replace

import numpy as np
import pytest

from mrc_ds.analysis.report_charts import training_charts
from mrc_ds.analysis.report_runs import open_runs
from mrc_ds.analysis.report_verdict import verdict
from mrc_ds.data.examples import Example, Reference
from tests.support.browser import PHONE, browser, watched_page  # noqa: F401 (a fixture)
from tests.support.files import DEV_TRANSLATIONS, SAMPLE, XLRC, logged, read_json, read_lines, write_lines
from tests.support.lists import shopping, tagger_run
from tests.support.results import write_results

HOSTILE = "</script><script>window.hacked=1</script><img src=x onerror='window.hacked=1'>，"
HOSTILE += '<a href="#">河西路</a> &amp; {{ 7*7 }}。'
# A tiny random encoder gets answers right only by learning them, so these runs train on their validation set.
LEARNING = {"train_file": str(SAMPLE / "dev.zh.json"), "max_steps": 24, "eval_steps": 8, "learning_rate": 1e-2}


@pytest.fixture
def opened(browser):  # noqa: F811
    """Opens a page with its charts drawn, and afterwards checks that it made no error and no request."""
    pages = []

    def open_page(path, **options):
        page, faults = watched_page(browser, offline=True, **options)
        pages.append((page, faults))
        page.goto(path.as_uri())
        page.wait_for_function("() => [...document.querySelectorAll('.chart')].every(c => c.querySelector('.xtitle'))")
        return page

    yield open_page
    for page, faults in pages:
        page.close()
        assert not faults


def ids(page):
    return page.locator("#found code").all_text_contents()


def cards(page):
    """What each question in the list shows. One call is much quicker than one for each element."""
    return page.eval_on_selector_all(
        "#found .question",
        """all => all.map(card => {
            const texts = selector => [...card.querySelectorAll(selector)].map(element => element.textContent);
            const runs = [...card.querySelectorAll('.answer[data-run]')].map(box => box.dataset.run);
            return {id: texts('code')[0], passage: texts('.passage')[0], gold: texts('.passage .gold').join(''),
                answers: texts('.answer .text'), parts: texts('.answer .text .part'),
                marked: runs.map(run => texts(`.passage [data-run='${run}']`).join(''))};
        })""",
    )


def assert_the_likeliest_segments_are_tagged(look):
    rows = look.locator(".segments tr:has(td)").evaluate_all(
        """all => all.map(row => [row.querySelector('.tag.predicted')?.textContent,
            ...[...row.querySelectorAll('.chance')].map(td => parseFloat(td.style.getPropertyValue('--chance')))])"""
    )
    for column, tag in ((1, "predicted start"), (2, "predicted end")):
        assert [row[column] for row in rows if row[0] in (tag, "predicted")] == [max(row[column] for row in rows)]


def assert_fits_a_phone(page):
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    # A list that scrolls by itself would catch the swipes that are meant for the page.
    assert page.eval_on_selector("#found", "l => l.scrollWidth <= l.clientWidth && l.scrollHeight <= l.clientHeight")
    rights = page.eval_on_selector_all(".number", "all => all.map(number => number.getBoundingClientRect().right)")
    assert max(rights) < 390
    gaps = page.eval_on_selector_all(
        "figure:has(.chart)",
        """all => all.map(figure => figure.querySelector('.modebar').getBoundingClientRect().top
            - figure.querySelector('figcaption').getBoundingClientRect().bottom)""",
    )
    assert min(gaps) >= 0


def test_the_report_of_two_trained_runs_on_a_phone(opened, trained, cli, tmp_path):
    a, b = trained(head="span", **LEARNING), trained(**XLRC | LEARNING | {"train_translations": DEV_TRANSLATIONS})
    first, second = (read_json(run / "metrics.json")["exact_match"] for run in (a, b))
    assert 0 < first < 100
    assert second > 0
    cli("report", a, b, "--output", tmp_path / "r.html")
    page = opened(tmp_path / "r.html", **PHONE)
    assert_fits_a_phone(page)

    found = json.loads(cli("compare", SAMPLE / "dev.zh.json", a, b, "--json"))
    lead = page.locator("p").first.inner_text()
    assert f"{b.name} scores {abs(found['difference']['f1']):.2f} F1" in lead
    assert "{:+.2f} to {:+.2f}".format(*found["interval_95"]["f1"]) in lead
    assert f"p = {found['mcnemar_p']:.3g}" in lead
    assert f"scoring is raw in {a.name} and linear in {b.name}" in page.inner_text(".caution:has(table)")
    assert page.locator(".caution td b").all_text_contents() == [
        f"{figures['difference'][key]:+.2f}"
        for figures in (found, *found["decoding"]["alike"])
        for key in ("f1", "exact_match")
    ]
    assert page.inner_text(".lead.verdict").startswith("With only 4 passages, it cannot be told")
    assert f"{read_json(b / 'metrics.json')['f1']:.2f}" in page.inner_text("#scores")

    questions = {row["id"]: row for row in read_lines(a / "questions.jsonl")}
    predictions = [read_json(run / "predictions.json") for run in (a, b)]
    drawn = cards(page)
    while page.is_visible("#further"):
        page.click("#further")
        drawn += cards(page)
    assert [card["id"] for card in drawn] == list(questions)
    for card, (id, row) in zip(drawn, questions.items(), strict=True):
        assert (card["passage"], card["gold"]) == (row["context"], row["answers"]["text"][0])
        assert card["answers"] == card["marked"] == [run[id] for run in predictions]

    charts = page.evaluate(
        """Object.fromEntries([...document.querySelectorAll('#breakdown .chart, #training .chart')].map(chart => [
            chart.previousElementSibling.textContent,
            chart._fullData.map(t => ({name: t.name, y: t.y,
                colour: (t.line ?? t.marker).color, width: t.line?.width}))]))"""
    )
    for title in ("Loss: span", "Validation F1", "F1 by answer length", "EM by segments in the answer", "Error types"):
        assert [trace["name"] for trace in charts[title]] == [a.name, b.name]
    assert [trace["name"].split(": ")[1] for trace in charts["F1 by μ"]] == ["linear", "ilf"] * 2
    losses = {title: [trace["name"] for trace in charts[title]] for title in charts if "loss" in title.lower()}
    total = "Total loss: the weighted sum of span, sentence"
    assert losses == {"Loss: span": [a.name, b.name], "Loss: sentence": [b.name], total: [b.name]}
    assert [trace["y"] for trace in charts["Loss: span"]] == [logged(run, "loss_span") for run in (a, b)]
    beneath, above = charts["Learning rate"]
    assert beneath["width"] > above["width"]
    del charts["The length penalty at μ = 0.1"]  # it belongs to no run
    swatches = page.eval_on_selector_all("#scores .run", "all => all.map(run => run.style.getPropertyValue('--run'))")
    assert len(set(swatches)) == 2
    assert {(trace["name"].split(":")[0], trace["colour"]) for traces in charts.values() for trace in traces} == {
        *zip((a.name, b.name), swatches, strict=True)
    }
    buttons = page.eval_on_selector_all(".modebar-btn", "all => all.map(button => button.dataset.title)")
    assert set(buttons) == {"Reset axes", "Download plot as a PNG"}

    looks = page.locator(".look").all()
    assert len(looks) == 2
    assert looks[0].locator("code").inner_text() == [*found["fixed"], *found["broken"]][0]
    for look in looks:
        assert look.locator("h3").all_text_contents() == [a.name, b.name]
        titles = " | ".join(look.locator("figcaption").all_text_contents())
        assert [titles.count(t) for t in ("last layer's attention", "which segment", "(en)", "(ja)")] == [2, 1, 1, 1]
        id = look.locator("code").inner_text()
        for kind, answer in (("gold", questions[id]["answers"]["text"][0]), ("answered", predictions[1][id])):
            segments = look.locator(f".segments tr:has(.tag.{kind}) bdi").all_text_contents()
            assert answer in "".join(segments)
            assert answer not in "".join(segments[1:])
            assert answer not in "".join(segments[:-1])
        assert sum(map(float, look.locator(".chance").all_text_contents())) == pytest.approx(2, abs=0.06)
        assert_the_likeliest_segments_are_tagged(look)
    sums = page.eval_on_selector_all(".look .chart", "all => all.map(c => c._fullData[0].z[1].reduce((a, b) => a + b))")
    assert sums == pytest.approx([1] * 8, abs=1e-3)
    assert "has the question nowhere" in cli("report", a, "--questions=nowhere", "--output", tmp_path / "x", status=2)


def example(id, question, context, answer):
    return Example(id, question, context, (Reference(answer, context.index(answer)),))


def test_search_and_filters(opened, tmp_path, cli):
    tower, mill = "𠮷田钟楼建于１８７６年，高27米。它在旧城北门。", "The Mill (built 1901), stands by the river. "
    mill += "It is old. " * 60 + "Swans nest there."
    cases = [  # the question, and the answers of A and of B
        (example("q10", "钟楼多高？", tower, "27米"), "27米", "27米"),
        (example("q1", "钟楼在哪里？", tower, "旧城北门"), "北门", "旧城北门"),
        (example("q2", "何时建成?", tower, "１８７６年"), "１８７６年", "建于１８７６年"),
        (example("q3", "Where does it stand?", mill, "by the river"), "Mill", "stands by"),
        (Example("q4", "Who built the île’s «Café Fjørd», or the „Old Mill“ in パリ?", mill), "Mill", "Mill"),
    ]
    examples = [case[0] for case in cases]
    long_name = "b_with_a_very_long_name_that_has_no_place_to_break_at_all_lr3e5_seed1"
    a = write_results(tmp_path / "a", examples, [{case[1]: 1} for case in cases])
    b = write_results(tmp_path / long_name, examples, [{case[2]: 1} for case in cases])
    cli("report", a, b, "--output", tmp_path / "r.html")
    page = opened(tmp_path / "r.html", **PHONE)
    assert_fits_a_phone(page)
    assert page.locator(".caution").count() == 0

    chosen = {}

    def found(words="", change="", result="", run=""):
        page.fill("#words", words)
        for control, value in (("#change", change), ("#result", result), ("#run", run)):
            if chosen.get(control, "") != value:
                page.select_option(control, value)
                chosen[control] = value
        return ids(page)

    assert found("多高?") == found("多高？") == found("多高　钟楼") == ["q10"]  # both runs got it right
    assert found("建成？") == ["q2"]
    assert found("1876年, 高27米.") == found("1876年,高27米｡") == ["q10", "q1", "q2"]
    assert found("ＲＩＶＥＲ （built 1901），stands") == ["q3", "q4"]
    for words in ("ile's cafe fjord", "I\u0302LEʼS", '"Café Fjørd"', "“who built”", "'old mill' パリ"):
        assert found(words)[0] == "q4", words
    assert found("ハリ") == []
    assert found("q1") == ["q1", "q10"]
    assert found("北门") == ["q1", "q10", "q2"]
    assert found("钟楼 river") == found(".*") == []
    assert page.inner_text("#count") == "0 of 5 questions"
    assert (found(change="1 fixed"), found(change="1 broken")) == (["q1"], ["q2"])
    assert found(change="differ") == ["q1", "q2", "q3"]
    assert found(result="correct", run="0") == ["q10", "q2"]
    assert found(result="error", run="1") == ["q2", "q3"]
    assert found(result="inside the answer") == ["q1"]
    assert found(result="inside the answer", run="1") == []
    assert found(result="misses the answer") == found(result="overlaps the answer") == ["q3"]
    assert found("钟楼", "differ", "contains the answer") == ["q2"]

    assert found("river", "1 fixed") == []
    assert page.inner_text("#hidden-matches").startswith("The filters hide 2 matching questions (Change: fixed by b_")
    page.click("#clear")
    assert (ids(page), page.is_visible("#hidden-matches")) == (["q3", "q4"], False)
    page.click("text=broke 1")
    assert ids(page) == ["q2"]
    card = page.locator("#found .question")
    assert [(card["gold"], card["marked"][1]) for card in cards(page)] == [("１８７６年", "建于１８７６年")]
    page.select_option("#change", "")
    page.fill("#words", "q3")
    assert "Swans" not in card.inner_text()
    card.locator(".passage button").click()
    assert card.locator(".passage").text_content() == mill


@pytest.mark.full
def test_ten_thousand_questions_are_all_found_and_few_are_drawn(opened, tmp_path, cli):
    examples = [example(f"q{n}", f"问题{n}？", f"北门{n // 5}", "北门") for n in range(10_000)]
    run = write_results(
        tmp_path / "a", examples, [{"北门" if n % 4 else "门": 1} for n in range(10_000)], n_best_size=2
    )
    cli("report", run, "--output", tmp_path / "r.html")
    page = opened(tmp_path / "r.html")
    page.select_option("#result", "error")
    page.click("#next")
    assert page.inner_text("#count") == "2,500 of 10,000 questions, showing 21 to 40"
    assert ids(page) == [f"q{4 * n}" for n in range(20, 40)]
    page.select_option("#result", "correct")
    page.fill("#words", "问题9999?")
    assert ids(page) == ["q9999"]


def test_which_runs_are_compared_and_what_is_said_of_them(opened, tiny, tmp_path, cli):
    examples = [example(f"q{n}", "哪里？", f"在北门{n}", "北门") for n in range(12)]
    right, wrong = [{"北门": 1}], [{"在": 1}]
    translated = [replace(one, question="どこ？") for one in examples[:2]]
    runs = [
        write_results(tmp_path / "whole/out", examples, right * 12),
        write_results(tmp_path / "translated/out", translated, wrong * 2),
        write_results(tmp_path / "half/out", examples[2:], right + wrong * 9),
        write_results(tmp_path / "near", examples, right * 11 + wrong),
    ]
    cli("combine", runs[0], runs[3], "--output_dir", tmp_path / "both")
    cli("report", *runs, tmp_path / "both", tagger_run(tiny), "--questions=1-2", "--output", tmp_path / "r.html")
    page = opened(tmp_path / "r.html")
    assert page.inner_text("#comparisons").startswith("On 10 questions, half/out scores 90.00 F1 below whole/out")
    assert page.locator(".lead.verdict").all_text_contents() == [
        "half/out is significantly worse than whole/out, in F1 and in EM.",
        *["The difference is not significant, in F1 or in EM. It may be chance."] * 2,
    ]
    assert [len(card["answers"]) for card in cards(page)[:15]] == [3, 3, *[4] * 10, 1, 1, 1]
    assert "2 runs combined" in page.inner_text("#scores")
    assert not [name for name in page.locator(".legendtext").all_text_contents() if name.startswith("both:")]

    listing = shopping(3, seed=1)[2]
    page.fill("#words", listing.id)
    card, parts = cards(page)[0], [part.text for part in listing.parts]
    assert (card["parts"], card["gold"], card["marked"]) == (parts, "".join(parts), ["".join(parts)])
    assert page.locator("#found .answer").first.locator(".part").all_text_contents() == parts
    assert page.locator(".segments tr.gold.answered").count() > 0
    assert "F1 by parts of the answer" in page.locator("figcaption").all_text_contents()


def test_a_difference_may_be_significant_in_one_score_only():
    found = {"difference": {"f1": 2, "exact_match": 1}, "interval_95": {"f1": [1, 3], "exact_match": [0.1, 2]}}
    assert verdict(found | {"mcnemar_p": 0.06, "metric": "squad"}, {"a": "A", "b": "B"}, 50) == (
        "In F1, B is significantly better than A. In EM, the difference is not significant."
    )


def test_totals_share_a_chart_only_if_they_weigh_their_terms_alike(tmp_path):
    for seed, (name, beta) in enumerate({"a": 0.8, "b": 0.5, "c": 0.8}.items()):
        terms = np.random.default_rng(seed).uniform(1, 4, (5, 2)).tolist()
        rows = [{"step": 1, "loss": beta * s + (1 - beta) * t, "loss_span": s, "loss_sentence": t} for s, t in terms]
        write_lines(write_results(tmp_path / name, [example("q", "?", "门", "门")], [{}]) / "log.jsonl", rows)
    charts = training_charts(open_runs(sorted(tmp_path.iterdir())))
    assert ["".join(line.name for line in chart.figure.data) for chart in charts] == ["abc", "abc", "ac", "b"]


def test_passages_stay_text(opened, trained, tmp_path, cli):
    data = write_lines(
        tmp_path / "d.jsonl", [{"id": "<b>'\"", "question": HOSTILE, "context": HOSTILE, "answer": HOSTILE[9:]}]
    )
    folders = [tmp_path / "<img src=x onerror=window.hacked=1>", tmp_path / "<a href='#'>b"]
    for folder, longest in zip(folders, (5, 6), strict=True):
        flags = ("--output_dir", folder, "--max_seq_length", 256, "--max_answer_length", longest)
        cli("predict", trained() / "model", data, *flags)
    cli("report", *folders, "--model", trained() / "model", "--output", tmp_path / "r.html")
    page = opened(tmp_path / "r.html")
    assert page.locator("#found .passage").text_content() == page.locator("#found b").text_content() == HOSTILE
    assert "</script>" in page.locator(".segments").first.inner_text()
    assert {folder.name for folder in folders} <= {*page.locator(".legendtext").all_text_contents()}
    assert page.evaluate("window.hacked") is None
    # This model has hardly learnt, so its segment layer and its span layer disagree.
    assert page.locator(".segments tr:has(.tag.predicted):not(.answered)").count()
    assert_the_likeliest_segments_are_tagged(page.locator(".model").first)
    assert page.locator("body img, .question a, .lead a, .caution a, .segments a, svg a").count() == 0


def test_a_chain_shows_each_stage(opened, tiny, tmp_path, cli):
    flags = ("--output_dir", tmp_path / "c", "--model_name_or_path", tiny, "--max_steps=2", "--eval_steps=1")
    cli("chain", "demo_chain", *flags)
    cli("report", tmp_path / "c", "--output", tmp_path / "r.html", "--questions", "pool-1")
    page = opened(tmp_path / "r.html")
    stages = ["c/english", "c/japanese", "c/chinese"]
    assert page.locator("#scores .run").all_text_contents() == page.locator(".look h3").all_text_contents() == stages
    assert "Validation F1" in page.locator("figcaption").all_text_contents()


def test_the_validation_curve_ends_with_the_runs_last_step(trained):
    run = trained(**LEARNING)
    (curve,) = next(chart for chart in training_charts(open_runs([run])) if chart.title == "Validation F1").figure.data
    assert (curve.x, curve.y[-1]) == ((8, 16, 24), read_json(run / "metrics.json")["f1"])


def test_long_names_stay_apart_in_the_legend_and_a_title_is_found_without_its_brackets(opened, tmp_path, cli):
    examples = [Example("title", "《战国无双3》是谁做的？", "光荣做的。", (Reference("光荣", 0),))]
    examples.append(Example("other", "谁？", "别人做的。", (Reference("别人", 0),)))
    names = [f"{'chinese-roberta-wwm-ext-large-cmrc2018-' * 2}seed-{seed}" for seed in (1, 2)]
    for name in names:
        write_results(tmp_path / name, examples, [{"光荣": 1}, {"别人": 1}])
    cli("report", *(tmp_path / name for name in names), "--output", tmp_path / "report.html")
    page = opened(tmp_path / "report.html", **PHONE)
    shown = page.eval_on_selector_all(
        ".legendtext",
        """all => all.map(text => {
            const own = text.getBoundingClientRect();
            const box = text.closest('.legend').querySelector('.bg').getBoundingClientRect();
            return [text.textContent, own.right <= Math.min(box.right, 390) + 1 && own.bottom <= box.bottom + 1];
        })""",
    )
    assert {name for name, _ in shown} >= set(names)
    assert all(is_whole for _, is_whole in shown)
    for words in ("战国无双3是谁", "<战国无双3>是"):
        page.fill("#words", words)
        assert ids(page) == ["title"]
