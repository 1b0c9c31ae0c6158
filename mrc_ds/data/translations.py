"""Parallel corpora: translations joined to their questions by id."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from mrc_ds.data.examples import Example, Translation
from mrc_ds.data.reading import BadRecord, Use, read_files
from mrc_ds.system.errors import UserError

log = logging.getLogger(__name__)


def join_translations(
    sets: Sequence[list[Example]],
    files: Mapping[str, str],
    *,
    on_bad_record: str = "error",
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
    with_labels: bool = False,
) -> list[BadRecord]:
    """Adds each file's language to the examples of all the sets, in place. Returns the records that it skipped."""
    total, skipped = sum(map(len, sets)), []
    for language, path in sorted(files.items()):
        reading = read_files([path], Use.TRANSLATE, on_bad_record=on_bad_record, encoding=encoding, columns=columns)
        texts = {source.id: Translation(source.question, source.context) for source in reading.examples}
        skipped += reading.bad
        covered = 0
        for examples in sets:
            for index, example in enumerate(examples):
                if example.id in texts:
                    covered += 1
                    examples[index] = replace(
                        example, translations=example.translations | {language: texts[example.id]}
                    )
        if not covered:
            theirs, ours = next(iter(texts), None), next((example.id for part in sets for example in part), None)
            raise UserError(
                f"{path} shares no question id with the data that it should translate: "
                f"its first id is {theirs!r}, and theirs is {ours!r}. Translations are joined by id."
            )
        log.info("%s: %s covers %d of %d questions (%.1f %%).", path, language, covered, total, 100 * covered / total)
    return skipped
