"""`Index`: the folder that `mrc-ds index` wrote, opened to be searched."""

import json
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from mrc_ds.data.passages import Passage
from mrc_ds.search.closeness import Closeness
from mrc_ds.search.vectors import VectorIndex
from mrc_ds.search.words import WordIndex
from mrc_ds.system.errors import UserError, check_format, first_line
from mrc_ds.system.files import read_stored_json

log = logging.getLogger(__name__)

INDEX_FORMAT = 1
FACTS, WORDS, VECTORS = "index.json", "words", "vectors"
_CANDIDATES = 30  # from each search, before they are ranked again


def facts_of(folder: Path) -> dict[str, Any] | None:
    """None if there is no index."""
    facts = read_stored_json(folder / FACTS) if (folder / FACTS).is_file() else None
    if not isinstance(facts, dict) or not {"format_version", "sources"} <= facts.keys():
        return None
    check_format(facts["format_version"], INDEX_FORMAT, folder)
    return facts


def open_words(folder: Path) -> WordIndex:
    try:
        return WordIndex(folder / WORDS)
    except (ValueError, OSError) as error:
        raise UserError(
            f"The index {folder} cannot be opened: {first_line(error)} Make it again with --overwrite."
        ) from None


def passage_of(entry: Any) -> Passage:
    stored = json.loads(entry["row"][0])
    return Passage(**stored | {"lines": tuple(map(tuple, stored["lines"]))})


class Index:
    """It holds the passages' text, so it answers without its source. It follows an update within a second or so."""

    def __init__(self, folder: str | Path, *, trust_remote_code: bool = False) -> None:
        self.folder = folder = Path(folder)
        if (facts := facts_of(folder)) is None:
            raise UserError(f"{folder} is not an index. Make one with `mrc-ds index SOURCE --output_dir {folder}`.")
        if not facts["is_whole"]:
            raise UserError(f"The index {folder} is not finished. Run the same `mrc-ds index` again, and it goes on.")
        self._words, self._vectors = open_words(folder), None
        if not len(self._words):
            raise UserError(f"The index {folder} is empty. Run `mrc-ds index` on a source that has passages.")
        if gone := [source for source in facts["sources"] if not os.path.exists(source)]:
            log.warning("%s, which %s was made from, has gone. The index answers from its own copy.", gone[0], folder)
        if facts["embedding_model"]:
            vectors = VectorIndex(facts["embedding_model"], facts["probe"], folder, trust_remote_code)
            self._vectors = vectors.opened(folder / VECTORS)

    def __len__(self) -> int:
        return len(self._words)

    def can_search(self, question: str) -> bool:
        return bool(self._words.terms_of(question) or (self._vectors and any(map(str.isalnum, question))))

    def search(self, question: str, count: int = 10) -> list[Passage]:
        """The best first. Fewer come if no more share a word with the question."""
        if count < 1:
            raise UserError(f"The number of passages must be at least 1, not {count}.")
        if not self.can_search(question):
            raise UserError(f"The question {question[:80]!r} has no word to search for.")
        closeness, by_words = Closeness(self._words, question), {}
        for score, entry in self._words.search(question, max(count, _CANDIDATES)):
            passage = passage_of(entry)
            by_words[entry["key"][0]] = passage, score + closeness.of(passage.text)
        ranked = sorted(by_words.values(), key=lambda found: -found[1])
        if self._vectors is None:
            return [replace(passage, score=score) for passage, score in ranked[:count]]
        # Half the score comes from each search, scaled from 0 to 1 among its own candidates.
        scores = {key: score / ranked[0][1] / 2 for key, (_, score) in by_words.items()}
        cosines = self._vectors.search(question, max(count, _CANDIDATES))
        least, most = min(cosines.values(), default=0), max(cosines.values(), default=0)
        for key, cosine in cosines.items():
            scores[key] = scores.get(key, 0) + ((cosine - least) / (most - least) if most > least else 1) / 2
        best = sorted(scores, key=lambda key: -scores[key])[:count]
        # A vector may be there a moment before its passage, or after it.
        return [
            replace(passage_of(own), score=scores[key]) for key in best for own in self._words.having("key", key, 1)
        ]
