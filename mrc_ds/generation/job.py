"""Writes a data file from documents, over all ranks.

The replies stay in a hidden folder beside it, so the same command goes on after a kill, and later asks only about what
is new.
"""

import os
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

from mrc_ds.answering.reader import Reader
from mrc_ds.data.examples import Example
from mrc_ds.data.formats.output import write_examples, writer_for
from mrc_ds.documents.folders import is_document, sources_in
from mrc_ds.generation import grounding, near, prompts
from mrc_ds.generation.grounding import Placed
from mrc_ds.generation.questions import questions_in
from mrc_ds.language_models.contract import LanguageModel
from mrc_ds.language_models.endpoint import Endpoint
from mrc_ds.runs.ownership import Guard
from mrc_ds.search.sources import units_of
from mrc_ds.settings.generation import GenerationSettings
from mrc_ds.settings.groups import FileSettings
from mrc_ds.system import ranks
from mrc_ds.system.errors import Failure, UserError
from mrc_ds.system.files import file_digest, value_digest
from mrc_ds.system.hub import shared_model_folder
from mrc_ds.system.journal import Journal, folder_beside, held
from mrc_ds.tables.columns import read_columns

_TRIED_FIRST = 32  # requests. If none of them gives anything, the rest are not paid for
_MADE_FROM = "made from"  # a key in the journal


@dataclass(frozen=True, kw_only=True)
class Generation(GenerationSettings):
    model: str
    trust_remote_code: bool = False

    def language_model(self) -> LanguageModel:
        if self.endpoint:
            return Endpoint(self.model, self.endpoint, self.concurrency, self.timeout)
        from mrc_ds.language_models.local import LocalModel

        return LocalModel(self.model, self.model_revision, self.batch_size, self.trust_remote_code)

    def run(
        self, given: Sequence[Path], output: Path, files: FileSettings, overwrite: bool = False, dry_run: bool = False
    ) -> dict[str, Any]:
        """Returns a summary."""
        if ranks.size() > 1:
            ranks.join()
        writer_for(output)  # refuses a format that we cannot write, before the work
        guard, journal = Guard([*given, self.examples, self.questions, self.check], overwrite), folder_beside(output)
        ranks.on_main(lambda: guard.check_files([output]))
        made_from = ranks.on_main(lambda: self._digest(given, output))
        passages, model = ranks.on_main(lambda: self._passages(given, output, files)), self.language_model()
        answers = self.answers and model.is_chat
        tasks = ranks.on_main(lambda: self._tasks(passages, model.is_chat, answers, files))
        share = 0 if self.questions else self.unanswerable
        if dry_run:
            return {"passages": len(passages)} | model.cost([task.prompt for task in tasks], journal, share * answers)
        if self.check:
            shared_model_folder(self.check, None)  # so that a wrong name costs no request
        with ranks.held_by_main(lambda: held(journal, output)):
            first = random.Random(0).sample(tasks, _TRIED_FIRST) if len(tasks) > 2 * _TRIED_FIRST else []
            for some in filter(None, (first, tasks)):
                replies, dropped = model.replies([task.prompt for task in some], journal, "Writing"), Counter[str]()
                if not (found := list(grounding.usable(some, replies, answers, dropped))):
                    raise Failure(_nothing_usable(dropped, replies[0].text))
            wrong = ranks.on_main(lambda: near.on_near_passages(found, share)) if share else []
            if answers:  # Otherwise they get no label, and a teacher decides.
                wrong = near.without_an_answer(wrong, model, journal, self.max_reply_tokens, dropped)
            model.release()

            def finish() -> dict[str, Any]:
                summary = self._write(found, wrong, dropped, output, guard)
                Journal(journal).add({_MADE_FROM: made_from})
                return {"output": str(output), "passages": len(passages), "requests": len(tasks)} | summary

            return ranks.on_main(finish)

    def expected(self, given: Sequence[Path], output: Path, files: FileSettings) -> list[Example]:
        """A passage for each question that it would ask for. It needs no model."""
        return [task.example for task in self._tasks(self._passages(given, output, files), True, False, files)]

    def is_outdated(self, given: Sequence[Path], output: Path) -> bool:
        """A file that was not made here never is, and neither is one whose documents are gone."""
        made_from = Journal(folder_beside(output)).get(_MADE_FROM)
        return bool(made_from) and all(map(Path.exists, given)) and made_from != self._digest(given, output)

    def _digest(self, given: Sequence[Path], output: Path) -> str:
        own = [Path(name) for name in (self.examples, self.questions) if name]
        paths = [*own, *(path for path in given if not path.is_dir())]
        for folder in filter(Path.is_dir, given):
            paths += [Path(source.path) for source in sources_in([folder], [output, *own])]
        asked = self.model, self.model_revision, self.per_passage, self.max_passages, self.answers, self.unanswerable
        readable = (path for path in paths if path.is_file() and os.access(path, os.R_OK))
        return value_digest([*asked, self.check, self.max_reply_tokens, *map(file_digest, readable)])

    def _passages(self, given: Sequence[Path], output: Path, files: FileSettings) -> list[Example]:
        """Each once. A limit takes those with the lowest digests, so that a higher one keeps them."""
        passages = {
            passage.text: Example("", "", passage.text, article=str(passage.metadata.get("title") or title))
            for unit in units_of(given, (), files, output)
            for passage in unit.passages
            for title in [passage.file if is_document(Path(passage.file or "")) else ""]
        }
        chosen = set(sorted(passages, key=value_digest)[: self.max_passages])
        return [example for text, example in passages.items() if text in chosen]

    def _tasks(self, passages: list[Example], is_chat: bool, answers: bool, files: FileSettings) -> list[prompts.Task]:
        how: Any = {"is_chat": is_chat, "most_tokens": self.max_reply_tokens}
        if self.questions:
            asked = [column.question for column in read_columns(Path(self.questions))]
            tasks = [prompts.answering(replace(own, question=one), **how) for own in passages for one in asked]
        else:
            like = questions_in(Path(self.examples), files.encoding) if self.examples else []
            tasks = [
                t for own in passages for t in prompts.writing(own, self.per_passage, like, answers=answers, **how)
            ]
        if not tasks:
            raise UserError("The documents hold no sentence to ask about. `mrc-ds convert` shows what was read.")
        return tasks

    def _write(
        self, found: list[Placed], wrong: list[Example], dropped: Counter[str], output: Path, guard: Guard
    ) -> dict[str, Any]:
        reader = Reader.from_pretrained(self.check, trust_remote_code=self.trust_remote_code) if self.check else None

        def checked(some: list[Placed]) -> list[Placed]:
            kept = list(compress(some, grounding.agreements(reader, some))) if reader else some
            dropped["the reader disagrees"] += len(some) - len(kept)
            return kept

        if not (found := checked(found)):
            raise Failure(f"{self.check} agrees with none of the replies. Check its language, or leave out --check.")
        kept = {own.question for own, _ in found}
        wrong = [own for own, _ in checked([(own, (0, 0)) for own in wrong if own.question in kept])]
        is_labelled = found[0][0].references is not None
        examples = [
            replace(
                own,
                id=value_digest([own.question, own.context])[:16],
                references=own.references if is_labelled else None,
                written_by="/".join(Path(self.model).parts[-2:]),
            )
            for own in (*(example for example, _ in found), *wrong)
        ]
        examples = list({own.id: own for own in examples[::-1]}.values())[::-1]
        with guard.replacing(output) as new:
            write_examples(new, examples)
        return {
            "questions": len(examples),
            "with_answers": sum(bool(own.references) for own in examples),
            "on_a_near_passage": len(examples) - len(found),
            "dropped": dict((+dropped).most_common()),
        }


def _nothing_usable(dropped: Counter[str], first: str) -> str:
    causes = ", ".join(f"{count} × {cause}" for cause, count in dropped.most_common())
    cures = {"cut off": "Raise --max_reply_tokens.", "answer not in the passage": "--answers false asks for none."}
    cure = cures.get(dropped.most_common(1)[0][0], "Try another --model.")
    return f"None of {dropped.total()} replies can be used: {causes}. The first was {first[:200]!r}. {cure}"
