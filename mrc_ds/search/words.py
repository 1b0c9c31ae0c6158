"""Search by words, with BM25 in Tantivy. No language has to be named.

A script without spaces is searched by its characters and their pairs, and so is Korean, whose words end in particles.
"""

import math
import re
import unicodedata
from pathlib import Path
from typing import Any

from mrc_ds.data.words import UNSPACED

_BY_CHARACTER = re.compile(f"[{UNSPACED}\uac00-\ud7a3]+")
# Passages seldom have these, so BM25 would take them for the most telling words of a question.
_ASKING = re.compile(
    r"\b(what|which|who|whom|whose|when|where|why|how|did|does|do)\b|什么|什麼|哪些|哪|谁|誰", re.IGNORECASE
)
_MOST_TERMS = 256  # of a question
WRITER_BYTES = 128 << 20


def _with_pairs(match: re.Match[str]) -> str:
    run = match[0]
    return f" {' '.join(run)} {' '.join(map(str.__add__, run, run[1:]))} "


def spaced(text: str) -> str:
    return text if text.isascii() else _BY_CHARACTER.sub(_with_pairs, unicodedata.normalize("NFKC", text))


class WordIndex:
    """Each entry has `words`, the `unit` that it is added and deleted with, a `key` of its own, and a stored `row`."""

    def __init__(self, folder: Path | None) -> None:
        """Without a folder it lies in memory."""
        import tantivy

        builder = tantivy.SchemaBuilder()
        builder.add_text_field("words", tokenizer_name="words", index_option="freq")
        for name in ("unit", "key"):
            builder.add_text_field(name, stored=True, tokenizer_name="raw", index_option="basic")
        builder.add_boolean_field("is_first", indexed=True)  # of its unit
        builder.add_bytes_field("row", stored=True)
        analyzer = tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.regex(r"[\p{L}\p{N}\p{M}]+"))
        steps = tantivy.Filter
        for step in (steps.remove_long(80), steps.lowercase(), steps.ascii_fold(), steps.stemmer("english")):
            analyzer = analyzer.filter(step)
        self._analyzer, self._schema, self._library = analyzer.build(), builder.build(), tantivy
        self.engine = tantivy.Index(self._schema, path=str(folder) if folder else None)
        self.engine.register_tokenizer("words", self._analyzer)

    def entry(self, text: str, unit: str, number: int, row: bytes) -> Any:
        entry = self._library.Document(words=spaced(text), unit=unit, key=f"{unit}:{number}", is_first=number == 0)
        entry.add_bytes("row", row)
        return entry

    def terms_of(self, question: str) -> list[str]:
        return list(dict.fromkeys(self._analyzer.analyze(spaced(_ASKING.sub(" ", question)))))[:_MOST_TERMS]

    def words_in(self, text: str) -> list[str]:
        """In their order, without the scripts that are searched by their characters."""
        return self._analyzer.analyze(_BY_CHARACTER.sub(" ", text))

    def rarity(self, term: str) -> float:
        """BM25's inverse document frequency. The engine counts deleted entries too, until it has merged them away."""
        searcher = self.engine.searcher()
        having = min(searcher.doc_freq("words", term), searcher.num_docs)
        return math.log1p((searcher.num_docs - having + 0.5) / (having + 0.5))

    def search(self, question: str, count: int) -> list[tuple[float, Any]]:
        """The best entries with their scores. The question is only ever terms, and never the engine's syntax."""
        query, should = self._library.Query, self._library.Occur.Should
        terms = [(should, query.term_query(self._schema, "words", term, "freq")) for term in self.terms_of(question)]
        return self._found(query.boolean_query(terms), count)

    def having(self, field: str, value: Any, count: int) -> list[Any]:
        return [entry for _, entry in self._found(self._library.Query.term_query(self._schema, field, value), count)]

    def _found(self, query: Any, count: int) -> list[tuple[float, Any]]:
        searcher = self.engine.searcher()
        hits = searcher.search(query, max(min(count, searcher.num_docs), 1), count=False).hits
        return [(score, searcher.doc(address)) for score, address in hits]

    def units(self) -> set[str]:
        searcher, firsts = self.engine.searcher(), self._library.Query.term_query(self._schema, "is_first", True)
        hits = searcher.search(firsts, max(searcher.search(firsts, 1).count, 1)).hits  # type: ignore[attr-defined]
        return {searcher.doc(address)["unit"][0] for _, address in hits}

    def __len__(self) -> int:
        return self.engine.searcher().num_docs
