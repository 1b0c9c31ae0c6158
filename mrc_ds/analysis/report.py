"""`mrc-ds report`: one HTML page, with everything that it needs inside it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from mrc_ds.analysis import comparison_text, report_verdict
from mrc_ds.analysis.report_charts import penalty_charts, score_charts, training_charts
from mrc_ds.analysis.report_looks import look_inside
from mrc_ds.analysis.report_runs import Outcome, Pair, Question, Run, compared, open_runs
from mrc_ds.scoring.error_types import CORRECT, ERROR_TYPES
from mrc_ds.system.errors import UserError


def report_page(
    folders: Sequence[Path], questions: Sequence[str] | None, model: Path | None, trust_remote_code: bool
) -> str:
    if not folders:
        raise UserError("Name the folder of at least one run or chain.")
    runs = open_runs(folders)
    pairs = list(compared(runs))
    looks = look_inside(runs, pairs, questions, model, trust_remote_code)
    numbers = {question: n for n, question in enumerate(dict.fromkeys(q for run in runs for q in run.outcomes))}
    environment = jinja2.Environment(loader=jinja2.PackageLoader("mrc_ds.analysis", ""), autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    return environment.get_template("report.html").render(
        runs=runs,
        pairs=pairs,
        wording=comparison_text,
        significance=report_verdict,
        data=_searchable(runs, pairs, numbers),
        looks={numbers[question]: found for question, found in looks.items()},
        score_charts=score_charts(runs),
        penalty_charts=penalty_charts(runs),
        training_charts=training_charts(runs),
        plotly=get_plotlyjs(),
    )


def _searchable(runs: Sequence[Run], pairs: Sequence[Pair], numbers: dict[Question, int]) -> dict[str, Any]:
    """All that the page's search needs. Each passage stands once, and the page draws only the questions in view."""
    passages: dict[str, int] = {}
    questions = []
    for question in numbers:
        outcomes = {run.number: run.outcomes[question] for run in runs if question in run.outcomes}
        example = next(iter(outcomes.values())).example
        gold = dict.fromkeys(tuple(part.text for part in parts) for parts in example.answers)
        questions.append(
            {
                "id": question.id,
                "text": question.question,
                "passage": passages.setdefault(question.context, len(passages)),
                "gold": None if example.references is None else list(gold),
                "answers": [_answer(run, outcome) for run, outcome in outcomes.items()],
            }
        )
    return {
        "runs": [{"name": run.name, "colour": run.colour} for run in runs],
        "correct": CORRECT,
        "errorTypes": ERROR_TYPES,
        "passages": list(passages),
        "questions": questions,
        "changes": [
            {"run": pair.b.number, "fate": fate, "questions": [numbers[question] for question in changed]}
            for pair in pairs
            for fate, changed in (("fixed", pair.fixed), ("broken", pair.broken))
        ],
    }


def _answer(run: int, outcome: Outcome) -> dict[str, Any]:
    return {
        "run": run,
        "parts": [part.text for part in outcome.parts],
        "spans": outcome.spans,
        "goldSpans": outcome.gold_spans,
        "f1": round(100 * outcome.score.f1),
        "type": outcome.type,
    }
