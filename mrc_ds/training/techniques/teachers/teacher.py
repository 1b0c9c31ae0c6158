"""A teacher on the disk. All but `open` works without loading its weights, which may be billions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mrc_ds.data.examples import Example, Kind
from mrc_ds.modeling.abstention import trained_to_abstain
from mrc_ds.modeling.logit_reader import LogitReader
from mrc_ds.modeling.onnx_model import is_exported
from mrc_ds.runs.folder import is_checkpoint
from mrc_ds.runs.logits import weights_digest
from mrc_ds.runs.spec import ModelSpec, read_config
from mrc_ds.settings.groups import Precision
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import file_digest, value_digest
from mrc_ds.system.hub import model_folder
from mrc_ds.system.logs import quietly


@dataclass(frozen=True)
class Teacher:
    name: str
    path: Path
    spec: ModelSpec | None  # if mrc-ds wrote it

    @classmethod
    def find(cls, name: str, commit: str | None = None) -> "Teacher":
        """A Hub model is downloaded. Refuses what cannot teach."""
        try:
            path = model_folder(name, commit)
            if is_checkpoint(path):
                raise UserError(f"{name} is a checkpoint, which its run will delete. Name a finished run's model/.")
            spec = ModelSpec.read(path)
            classes = read_config(path).get("architectures")
            if not spec and classes and not any("QuestionAnswering" in own for own in classes):
                raise UserError(f"{name} is an encoder that has not been trained to answer questions. Train it first.")
            if spec and spec.tagger:
                raise UserError(f"{name} gives answers of several spans, of which a student would learn only one.")
        except UserError as error:
            raise UserError(f"--teacher: {error}") from None
        return cls(name, path, spec)

    @property
    def commit(self) -> str | None:
        """Of a model on the Hub."""
        return self.path.name if self.path.parent.name == "snapshots" and not Path(self.name).is_dir() else None

    def digest(self) -> str:
        """Of its weights, its tokenizer, and all that decides when it abstains: its settings, or its card or name."""
        files = [
            file for name in ("config.json", "tokenizer*.json", "vocab.*") for file in sorted(self.path.glob(name))
        ]
        return value_digest([weights_digest(self.path), *map(file_digest, files), sorted(self.kinds())])

    def kinds(self) -> set[Kind]:
        """The kinds of answer that it can give."""
        with quietly():  # the reader says why when it is opened
            abstains = self.spec.abstains if self.spec else trained_to_abstain(self.name, self.path)
        says_yes_and_no = bool(self.spec and self.spec.yes_no)
        return {Kind.SPAN, *[Kind.NONE] * abstains, *[Kind.YES, Kind.NO] * says_yes_and_no}

    @property
    def reads_translations(self) -> bool:
        return bool(self.spec and (self.spec.languages or self.spec.answers.xlrc_carry))

    def questions(self, examples: Sequence[Example]) -> list[Example]:
        """As this teacher is given them: with the translations that it can use, and with no labels."""
        carries = bool(self.spec and self.spec.answers.xlrc_carry)
        languages = self.spec.languages if self.spec else ()

        def asked(e: Example) -> Example:
            translations = {name: text for name, text in e.translations.items() if carries or name in languages}
            return replace(e, references=None, translations=translations, translation_references={})

        return list(map(asked, examples))

    def open(self, precision: Precision | None, batch_size: int, trust_remote_code: bool) -> LogitReader:
        precision = None if is_exported(self.path) else precision  # it runs as it was exported
        return LogitReader.from_pretrained(
            self.name,
            revision=self.commit,
            precision=precision,
            batch_size=batch_size,
            trust_remote_code=trust_remote_code,
        )
