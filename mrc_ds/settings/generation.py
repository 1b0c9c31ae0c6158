"""The options of `mrc-ds generate`, and of that step of a recipe."""

from dataclasses import dataclass

from mrc_ds.settings.schema import Group, setting
from mrc_ds.system.errors import UserError

CONCURRENCY, TIMEOUT = 8, 120.0


@dataclass(frozen=True, kw_only=True)
class GenerationSettings(Group):
    """Generating"""

    per_passage: int = setting(3, "The most questions for a passage, each about another sentence.", at_least=1)
    max_passages: int | None = setting(None, "Take only so many passages, from all over the documents.", at_least=1)
    examples: str | None = setting(None, "Real questions to imitate: a data file, or a .txt with one on each line.")
    questions: str | None = setting(
        None, "A YAML file as for `extract`, whose questions are answered on each passage. None are written."
    )
    answers: bool = setting(True, "Ask for answers too. A T5 gives none, and a teacher needs none.")
    unanswerable: float = setting(
        0.25,
        "The share of the questions that also go with a near passage that lacks the answer.",
        at_least=0,
        at_most=1,
    )
    check: str | None = setting(None, "A reader. Only the questions on which it agrees are kept.")
    max_reply_tokens: int = setting(128, "The longest reply. A model that thinks first needs far more.", at_least=1)
    endpoint: str | None = setting(
        None, "An OpenAI-compatible URL, as http://127.0.0.1:8000/v1. Its key is read from OPENAI_API_KEY."
    )
    concurrency: int = setting(CONCURRENCY, "Requests to the endpoint at a time.", at_least=1)
    timeout: float = setting(TIMEOUT, "Seconds to wait for each.", above=0)
    batch_size: int = setting(16, "Requests in one pass of a model that runs here.", at_least=1)
    model_revision: str | None = setting(None, "The branch, tag or commit of a Hub model.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.questions and (self.examples or not self.answers):
            raise UserError("With --questions the model only answers, so --examples and --answers false do not apply.")
