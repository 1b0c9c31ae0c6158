"""`mrc-ds convert DOCS`: shows what was read, as passages."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mrc_ds.documents.folders import sources_in
from mrc_ds.documents.passages import passages_of
from mrc_ds.documents.reading import read_documents
from mrc_ds.runs.ownership import Guard
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import json_line
from mrc_ds.system.progress import progress
from mrc_ds.system.text import encoding_of


def write_passages(given: Sequence[Path], output: Path, encoding: str | None, overwrite: bool) -> dict[str, Any]:
    """What could not be read is listed in OUTPUT.skipped.jsonl. Returns a summary."""
    if output.suffix.lower() != ".jsonl":
        raise UserError(f"{output}: passages are written as JSON Lines, so the name must end in .jsonl.")
    encoding_of(b"", encoding)  # refuses an unknown one
    outputs = output, Path(f"{output}.skipped.jsonl")
    sources = sources_in(given, own_files=outputs)
    guard = Guard([*given, *(source.path for source in sources if Path(source.path).is_symlink())], overwrite)
    guard.check_files(outputs)
    count, problems = 0, []
    with guard.replacing(*outputs) as new, new.open("w", encoding="utf-8") as file:
        with progress("reading", len(sources), "documents") as advance:
            for source, document in read_documents(sources, encoding):
                lines = [
                    json_line({"file": own.file, "line": own.line_of(0), "context": own.text})
                    for own in passages_of(source.name, document)
                ]
                file.writelines(lines)
                count += len(lines)
                problems += [{"file": source.name, "problem": document.caveat}] * bool(document.caveat)
                advance(1)
        if not count:
            raise UserError("None of the documents can be read. The warnings above say why.")
        if problems:
            new.with_name(outputs[1].name).write_text("".join(map(json_line, problems)), encoding="utf-8")
    return {"output": str(output), "documents": len(sources), "passages": count, "problems": len(problems)}
