"""The command that has a language model write data."""

from pathlib import Path
from typing import Any

from mrc_ds.cli.registry import command, show, take
from mrc_ds.settings.groups import FileSettings


@command(FileSettings)
def generate(
    documents: tuple[str, ...],
    *,
    model: str,
    output: str,
    endpoint: str | None = None,
    per_passage: int = 3,
    max_passages: int | None = None,
    examples: str | None = None,
    questions: str | None = None,
    answers: bool = True,
    unanswerable: float = 0.25,
    check: str | None = None,
    max_reply_tokens: int = 128,
    concurrency: int = 8,
    timeout: float = 120.0,
    batch_size: int = 16,
    model_revision: str | None = None,
    trust_remote_code: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    **flags: str,
) -> None:
    """Have a language model write questions about documents, or answer yours. The same command resumes it.

    Args:
        documents: A folder of documents, a file of passages, or a data set; or several.
        model: Its name at the endpoint. Without one, a chat model or a T5, in a folder or on the Hub.
        output: The data file to write.
        endpoint: An OpenAI-compatible URL, as http://127.0.0.1:8000/v1. Its key is read from OPENAI_API_KEY.
        per_passage: The most questions for a passage, each about another sentence.
        max_passages: Take only so many passages, from all over the documents.
        examples: Real questions to imitate: a data file, or a .txt with one on each line.
        questions: A YAML file as for `extract`, whose questions are answered on each passage. None are written.
        answers: Ask for answers too. A T5 gives none, and a teacher needs none.
        unanswerable: The share of the questions that also go with a near passage that lacks the answer.
        check: A reader. Only the questions on which it agrees are kept.
        max_reply_tokens: The longest reply. A model that thinks first needs far more.
        concurrency: Requests to the endpoint at a time.
        timeout: Seconds to wait for each.
        batch_size: Requests in one pass of a model that runs here.
        model_revision: The branch, tag or commit of a Hub model.
        trust_remote_code: Let the model's own Python code run.
        dry_run: Only count the requests and the tokens.
        overwrite: Replace a file that mrc-ds did not write, or that was edited. Never an input.
    """
    given: dict[str, Any] = dict(locals(), revision=model_revision)
    from mrc_ds.generation.job import Generation

    job = Generation(**{name: given[name] for name in Generation.__dataclass_fields__})
    show(job.run(list(map(Path, documents)), Path(output), take(flags, FileSettings), overwrite, dry_run))
