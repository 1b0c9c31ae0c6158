"""--columns: the user's own names for the fields of a row."""

import logging
from collections.abc import Iterable, Mapping

from mrc_ds.data.formats.records import ALIASES, Fields, plain_name
from mrc_ds.system.errors import UserError, suggest

log = logging.getLogger(__name__)

_FIELDS = {role: role for role in ("id", "question", "context", "answer", "title")} | {"answer_start": "start"}


class Columns:
    """Renames the rows of one file. A row that lacks a named column keeps the standard name for that field."""

    def __init__(self, names: Mapping[str, str] | None = None, needs_passages: bool = True) -> None:
        self.needs_passages = needs_passages  # a file of questions for an index has none
        self.names = {_role(field): name for field, name in (names or {}).items()}
        self._found: set[str] = set()
        self._seen: set[str] = set()  # the file's own columns

    def renamed(self, row: Fields) -> Fields:
        named = {role: plain_name(name) for role, name in self.names.items() if plain_name(name) in row.values}
        if not named:
            return row
        replaced = {*named.values(), *(ALIASES["answer"] if "answer" in named else ())}
        renamed = Fields({name: value for name, value in row.values.items() if name not in replaced})
        for role, name in named.items():
            renamed.values["answer" if role == "answer" else ALIASES[role][0]] = row.values[name]
        # With answer=text, a standard file that calls its passage `text` would lose it.
        return row if row.has_texts() and not renamed.has_texts() else renamed

    def row(self, row: Fields) -> Fields:
        """`renamed`, noting which fields the file has."""
        renamed = self.renamed(row)
        self._seen.update(row.values)
        self._found.update(role for role in self.names if role in renamed)
        return renamed

    def check_absent(self, file: object) -> None:
        """A file may do without a named column, as the names hold for all of a command's files. A typo is refused."""
        unread = self._seen.difference(map(plain_name, self.names.values()), *ALIASES.values())
        for role, name in self.names.items():
            if plain_name(name) not in self._seen and (near := suggest(plain_name(name), unread)):
                raise UserError(f"{file} has no column {name!r}, which --columns names.{near}")
            if self._seen and role not in self._found:
                log.warning("%s has no column %r, which --columns names.", file, name)

    def advice(self, found: Iterable[object] = ()) -> str:
        """The end of a refusal."""
        names = [repr(str(name)[:40]) for name in found if str(name).strip()][:20]
        listed = f"Its columns are {', '.join(names)}. " if names else ""
        if self.names:
            return f"{listed}Check the names in --columns: {', '.join(map(repr, self.names.values()))}."
        return f"{listed}Name yours with --columns question=NAME,context=NAME,answer=NAME."


def _role(field: str) -> str:
    for role in _FIELDS.values():
        if plain_name(field) in ALIASES[role]:
            return role
    raise UserError(f"--columns: {field} is none of the fields {', '.join(_FIELDS)}.{suggest(field, _FIELDS)}")
