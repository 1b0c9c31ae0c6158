"""Records from objects: articles (SQuAD, DRCD, CJRC, Haystack), passages (CMRC, MRQA), data frames and flat rows."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from mrc_ds.data.formats import doccano, label_studio, multispanqa, prodigy
from mrc_ds.data.formats.answers import fill_answers
from mrc_ds.data.formats.columns import Columns
from mrc_ds.data.formats.records import Fields, Malformed, Record, as_list


def records_of(item: Any, place: str, columns: Columns) -> Iterator[Record]:
    """Tells the layout by the item's own keys, so that any of them may stand in a list or on a line."""
    if isinstance(item, list):
        for number, part in enumerate(item, 1):
            yield from records_of(part, f"{place}, item {number}".removeprefix(", "), columns)
        return
    if not isinstance(item, Mapping):
        yield Record(place, fault=f"it is {str(item)[:40]!r}, not an object")
        return
    if all(value is None or value == "" for value in item.values()):  # a sheet's empty row, as pandas hands it on
        return
    fields = Fields(item)
    if multispanqa.is_task(fields):  # before the data frames, which also have lists there
        yield row_record(item, place, columns)
    elif rows := _frame_rows(item, columns.renamed(fields), columns):
        yield from records_of(rows, place, columns)
    elif isinstance(fields["data"], list):
        yield from records_of(fields["data"], place, columns)
    elif "paragraphs" in fields:
        for number, passage in enumerate(as_list(fields["paragraphs"]), 1):
            yield from _passage(passage, f"{place}, passage {number}".removeprefix(", "), fields, place)
    elif "qas" in fields:
        yield from _passage(item, place, fields, place)
    elif isinstance(fields["data"], Mapping):
        data = columns.row(Fields(fields["data"]))
        record = Record(place, fields["id"], data["question"], data["context"], keys=tuple(fields["data"]))
        yield _labelled(record, label_studio.fill, fields)
    elif set(fields.values) != {"header"}:  # the first line of an MRQA file
        yield row_record(item, place, columns)


def row_record(row: Mapping[Any, Any], place: str, columns: Columns) -> Record:
    fields = columns.row(Fields(row))
    record = Record(place, fields["id"], fields["question"], fields["context"], keys=tuple(row))
    record.article, record.domain = _name(fields["title"]), _name(fields["domain"])
    record.written_by = _name(fields["writtenby"])
    if multispanqa.is_task(fields):
        return _labelled(record, multispanqa.fill, fields)
    if prodigy.is_task(fields):
        return _labelled(record, prodigy.fill, fields)
    if label_studio.is_flat_task(fields):
        return _labelled(record, label_studio.fill_flat, fields)
    return _labelled(record, doccano.fill if doccano.is_task(fields) else fill_answers, fields)


def _frame_rows(item: Mapping[Any, Any], fields: Fields, columns: Columns) -> list[Any] | None:
    """The rows of a table that pandas or `datasets` stored by column or by index."""
    question, context = fields["question"], fields["context"]
    if isinstance(question, Mapping) and isinstance(context, Mapping) and question.keys() == context.keys():
        table = {name: cells for name, cells in item.items() if isinstance(cells, Mapping)}
        return [{name: cells[key] for name, cells in table.items() if key in cells} for key in _index(question)]
    if isinstance(question, list) and isinstance(context, list):
        lists = {name: cells for name, cells in item.items() if isinstance(cells, list)}
        if all(len(cells) == len(question) for cells in lists.values()):
            return [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
    names, rows = fields["columns"], fields["data"]
    if isinstance(names, list) and isinstance(rows, list):
        whole = all(isinstance(row, list) and len(row) == len(names) for row in rows)
        return [dict(zip(map(str, names), row, strict=True)) for row in rows] if whole else None
    if "data" not in fields and all(
        isinstance(row, Mapping) and columns.renamed(Fields(row)).has_texts() for row in item.values()
    ):
        return [
            item[key] if str(key).isdecimal() or "id" in Fields(item[key]) else {"id": key, **item[key]}
            for key in _index(item)  # an index of numbers is no id
        ]
    return None


def _index(cells: Mapping[Any, Any]) -> list[Any]:
    """A data frame's row numbers in their order, which JSON need not keep."""
    numbers = all(str(key).isdecimal() for key in cells)
    return sorted(cells, key=lambda key: (len(str(key)), str(key))) if numbers else list(cells)


def _name(value: Any) -> str:
    return "" if value is None else str(value).strip()


def _passage(passage: Any, place: str, article: Fields, article_place: str) -> Iterator[Record]:
    if not isinstance(passage, Mapping) or "qas" not in Fields(passage):
        yield Record(place, fault="the passage has no list of questions under `qas`")
        return
    fields = Fields(passage)
    title = _name(article["title"]) or (article_place if len(as_list(article["paragraphs"])) > 1 else "")
    is_cjrc = "caseid" in article or "casename" in fields or article["domain"] in ("civil", "criminal")
    fill = partial(fill_answers, trust_flag=not is_cjrc)
    for number, question in enumerate(as_list(fields["qas"]), 1):
        record = Record(f"{place}, question {number}".removeprefix(", "), context=fields["context"], article=title)
        record.domain = _name(article["domain"])
        if isinstance(question, Mapping):
            asked = Fields(question)
            record.id, record.question, record.original = asked["id"], asked["question"], asked["original"]
            yield _labelled(record, fill, asked)
        else:
            record.fault = "the question is not an object"
            yield record


def _labelled(record: Record, fill: Callable[[Record, Fields], None], fields: Fields) -> Record:
    try:
        fill(record, fields)
    except Malformed as error:
        record.answers, record.label_fault = None, str(error)
    return record
