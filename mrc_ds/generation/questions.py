"""The real questions that a model is shown."""

from pathlib import Path

from mrc_ds.answering.retrieved import read_retrieved
from mrc_ds.system.errors import UserError
from mrc_ds.system.text import read_text


def questions_in(path: Path, encoding: str | None) -> list[str]:
    """A text file has one on each line. Any other is a data file, which needs no passages."""
    if path.suffix.lower() == ".txt":
        found = read_text(path, encoding).splitlines()
    else:
        found = [own.example.question for own in read_retrieved([str(path)], encoding, needs_passages=False)]
    if not (questions := list(filter(None, (" ".join(question.split()) for question in found)))):
        raise UserError(f"--examples {path} holds no question.")
    return questions
