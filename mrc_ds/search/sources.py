"""The passages of a source, in units. A unit's key changes when its passages do, so an update reads only those."""

import csv
import gzip
import json
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import xxhash

from mrc_ds.data.formats.columns import Columns
from mrc_ds.data.formats.json_text import json_values
from mrc_ds.data.formats.records import ALIASES, Fields, as_list, plain_name
from mrc_ds.data.formats.tables import LINES_ABOVE_HEADER, find_header
from mrc_ds.data.offsets import is_blank
from mrc_ds.data.passages import Passage
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.data.reading.repairs import check_length
from mrc_ds.documents.folders import is_document, sources_in
from mrc_ds.documents.passages import PASSAGE_SIZE, passage_spans, passages_of, size_of
from mrc_ds.documents.reading import READING, read_documents
from mrc_ds.settings.groups import FileSettings
from mrc_ds.system.errors import UserError, first_line
from mrc_ds.system.files import value_digest
from mrc_ds.system.text import MAX_UNPACKED_BYTES, encoding_of, read_text, require_file

_PASSAGES_IN_A_UNIT = 256  # on average
_LONGEST_WHOLE = 5 * PASSAGE_SIZE  # a longer passage of a file is cut as a document is
_QUESTION = set(ALIASES["question"])


class Unit(NamedTuple):
    key: str
    passages: Sequence[Passage]  # none if the index has them already, or if the document cannot be read
    problem: str = ""


def units_of(given: Sequence[Path], known: Container[str], settings: FileSettings, index: Path) -> Iterator[Unit]:
    for path in given:
        if not path.exists():
            raise UserError(f"{path} does not exist. The index stays as it is.")
    if all(path.is_dir() or is_document(path) for path in given):
        return _of_documents(given, known, settings.encoding, index)
    return _in_units(chain.from_iterable(_of_file(path, settings) for path in given))


def _of_documents(given: Sequence[Path], known: Container[str], encoding: str | None, index: Path) -> Iterator[Unit]:
    sources = [own for own in sources_in(given) if not Path(own.path).resolve().is_relative_to(index.resolve())]
    keys = {source: value_digest([READING, encoding, source.name, source.stamp()[1:]]) for source in sources}
    yield from (Unit(key, []) for key in keys.values() if key in known)
    for source, document in read_documents((own for own in sources if keys[own] not in known), encoding):
        yield Unit(keys[source], list(passages_of(source.name, document)), document.caveat)


def _in_units(passages: Iterable[Passage]) -> Iterator[Unit]:
    """A passage's own digest says whether a unit ends with it, so a new row moves no other unit's borders."""
    unit, digest = list[Passage](), xxhash.xxh3_128()
    for passage in passages:
        own = xxhash.xxh3_64(json.dumps(vars(passage), default=str).encode())
        digest.update(own.digest())
        unit.append(passage)
        if own.intdigest() % _PASSAGES_IN_A_UNIT == 0 or len(unit) >= 16 * _PASSAGES_IN_A_UNIT:
            yield Unit(digest.hexdigest(), unit)
            unit, digest = [], xxhash.xxh3_128()
    if unit:
        yield Unit(digest.hexdigest(), unit)


def _of_file(path: Path, settings: FileSettings) -> Iterator[Passage]:
    """A file of passages is read row by row. A data set gives each of its passages once."""
    require_file(path)
    columns = Columns(settings.columns)
    rows = _rows(path, settings.encoding, columns)
    first = next(rows, None)
    names = set(map(plain_name, first)) if isinstance(first, Mapping) else set()
    has_text = isinstance(first, str) or (names and isinstance(columns.renamed(Fields(first or {}))["context"], str))
    if not has_text or names & {*_QUESTION, "qas"} or "question" in settings.columns:
        examples = read_files([path], Use.TRANSLATE, **settings.reading()).examples
        titles = {example.context: example.article for example in examples}
        rows = ({"text": text} | ({"title": title} if title else {}) for text, title in titles.items())
        first, columns = next(rows, None), Columns()
    for number, row in enumerate(chain([first], rows) if first else (), 1):
        row = {"text": row} if isinstance(row, str) else row
        try:
            passage = _passage_of(row, columns, f"{path.name}#{number}", path.name)
        except UserError as error:
            raise UserError(f"{path}, row {number}: {error}") from None
        check_length(passage.text, f"{path}, row {number}")
        if size_of(passage.text) > _LONGEST_WHOLE:
            spans = passage_spans(passage.text)
            yield from (replace(passage, text=passage.text[start:end], offset=start) for start, end in spans)
        elif not is_blank(passage.text):
            yield passage


def _passage_of(row: Any, columns: Columns, id: str, file: str) -> Passage:
    """Its `file` and `line` count if it has them, as a row of `mrc-ds convert` does."""
    if not isinstance(row, Mapping):
        raise UserError("it must be an object with a `text`.")
    fields = columns.renamed(Fields(row))
    passage = Passage.of({name: value for name, value in fields.values.items() if name != "score"})
    used = {"id", "file", "line", "passageid", "docid"}
    metadata = {str(k): v for k, v in row.items() if plain_name(k) not in used and v is not fields["context"]}
    lines: tuple[tuple[int, Any], ...] = ((0, fields["line"]),) if fields["line"] else ()
    if isinstance(fields["line"], int):
        breaks = enumerate(re.finditer("\n", passage.text), fields["line"] + 1)
        lines += tuple((found.end(), number) for number, found in breaks)
    return replace(passage, id=passage.id or id, file=str(fields["file"] or file), lines=lines, metadata=metadata)


def _rows(path: Path, encoding: str | None, columns: Columns) -> Iterator[Any]:
    """Nothing for a kind of file that only a data set comes in."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix == ".json":
        yield from (row for _, value in json_values(read_text(path, encoding), path) for row in as_list(value))
    try:
        if suffix == ".parquet":
            import pyarrow.parquet as pq

            yield from (row for batch in pq.ParquetFile(path).iter_batches(1024) for row in batch.to_pylist())
        elif suffix in (".jsonl", ".ndjson"):
            with _opened(path, encoding) as file:
                for number, line in enumerate(file, 1):
                    where = Path(f"{path} (line {number})")
                    yield from (value for _, value in json_values(line, where))
        elif suffix in (".csv", ".tsv"):
            csv.field_size_limit(MAX_UNPACKED_BYTES - 1)
            with _opened(path, encoding) as file:
                top = list(islice(file, LINES_ABOVE_HEADER))
                if found := find_header(top, lambda cells: _names_a_text(cells, columns)):
                    rows = csv.DictReader(chain(top[found[0] :], file), delimiter=found[1], restval="")
                    yield from (row for row in rows if any(row.values()))
    except (ValueError, OSError, EOFError, csv.Error) as error:
        raise UserError(f"{path} cannot be read: {first_line(error)}") from None


def _names_a_text(cells: Sequence[str], columns: Columns) -> bool:
    return columns.renamed(Fields(dict.fromkeys(cells, "text")))["context"] is not None


def _opened(path: Path, encoding: str | None) -> IO[str]:
    """The file may be larger than the memory, so its start decides its encoding."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file:
        found = encoding or encoding_of(file.read(1 << 20)) or "utf-8"
    return opener(path, "rt", encoding="utf-8-sig" if found in ("ascii", "utf-8") else found, newline="")
