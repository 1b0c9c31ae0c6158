"""Text as tokens with their character offsets, and the tokenizer's template for a pair of texts."""

import logging
import re
import unicodedata
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer, normalizers, processors

from mrc_ds.data.offsets import INVISIBLE
from mrc_ds.runs.spec import read_config
from mrc_ds.system.errors import UserError, first_line

log = logging.getLogger(__name__)
_TEXTS_AT_ONCE = 512
_CAPITAL, _BRACKETED = re.compile("[A-Z]"), re.compile(r"\[.+\]|<.+>")


class Tokens(NamedTuple):
    """A token's span has no blanks around it, so a token that is only a blank has an empty span."""

    ids: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def overlapping(self, start: int, end: int) -> tuple[int, int] | None:
        """The first and last token that hold any of those characters."""
        hits = np.flatnonzero((self.ends > start) & (self.starts < end) & (self.ends > self.starts))
        return (int(hits[0]), int(hits[-1])) if len(hits) else None


class Template(NamedTuple):
    """The special tokens before, between and after two texts, and the type ids of those five parts."""

    before: list[int]
    between: list[int]
    after: list[int]
    types: list[list[int]]

    @property
    def length(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


def tokenizer_of(folder: Path, trust_remote_code: bool = False, do_lower_case: bool | None = None) -> Any:
    """The transformers tokenizer in a model folder.

    Unless told, a trained reader keeps its casing, and any other model lower-cases if its vocabulary needs it.
    """
    tokenizer, config = load_tokenizer(folder, trust_remote_code), read_config(folder)
    if do_lower_case is None and "mrc_ds" in config:
        do_lower_case = "A" not in TextTokenizer.saved_in(folder).backend.normalizer.normalize_str("A")
    elif do_lower_case is None:
        answers = any("ForQuestionAnswering" in name for name in config.get("architectures") or ())
        if lower_cases(tokenizer) or answers or _has_capitals(tokenizer.get_vocab()):
            return tokenizer
        log.info("The vocabulary has no capital letters, so the text is lower-cased.")
        do_lower_case = True
    if do_lower_case == lower_cases(tokenizer):
        return tokenizer
    backend = tokenizer.backend_tokenizer
    if isinstance(backend.normalizer, normalizers.BertNormalizer):
        # Left unset, strip_accents follows lower-casing, and パン would become ハン.
        return load_tokenizer(folder, trust_remote_code, do_lower_case=do_lower_case, strip_accents=False)
    if not do_lower_case:
        raise UserError(f"--do_lower_case false: the tokenizer of {folder} always lower-cases.")
    backend.normalizer = normalizers.Sequence([*filter(None, [backend.normalizer]), normalizers.Lowercase()])
    return tokenizer


def _has_capitals(vocabulary: Iterable[str]) -> bool:
    return not all(map(_BRACKETED.fullmatch, filter(_CAPITAL.search, vocabulary)))


def load_tokenizer(folder: Path, trust_remote_code: bool, **options: Any) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, **options)
    except (ImportError, OSError, ValueError, TypeError) as error:
        raise UserError(f"The tokenizer of {folder} cannot be loaded: {first_line(error)}") from None
    if not isinstance(getattr(tokenizer, "backend_tokenizer", None), Tokenizer):
        raise UserError(
            f"{type(tokenizer).__name__}, the tokenizer of {folder}, gives no character offsets, "
            "without which answers cannot be cut from the passage. Choose another model."
        )
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise UserError(f"{folder} has no tokenizer files. Save the tokenizer beside the model.")
    return tokenizer


def give_decoder_template(tokenizer: Any) -> None:
    """A decoder's own template runs two texts together. Ours is `start question blank-line passage end`.

    It becomes part of the tokenizer, so it is saved with the model and holds wherever that goes.
    """
    start, end = tokenizer.bos_token or tokenizer.cls_token, tokenizer.eos_token or tokenizer.sep_token
    if end is None:
        raise UserError(f"The tokenizer of {tokenizer.name_or_path} has no end token, at which a decoder is read.")
    backend = tokenizer.backend_tokenizer
    blank_line = backend.encode("\n\n", add_special_tokens=False).tokens
    if not blank_line or tokenizer.unk_token in blank_line:  # some vocabularies have no line break
        blank_line = [end]
    parts = {"blank_line": blank_line, "end": [end]} | ({"start": [start]} if start else {})
    before = ["start"] if start else []
    backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", "end"],
        pair=[*before, "$A", "blank_line", "$B:0", "end"],
        special_tokens=[
            {"id": name, "tokens": own, "ids": list(map(backend.token_to_id, own))} for name, own in parts.items()
        ],
    )


def give_passage_first_template(tokenizer: Any) -> None:
    """For XLNet, which reads `passage <sep> question <sep> <cls>` with the types 0, 1 and 2.

    Its windows get the same order as all others here, and its encoder sorts their tokens back by those types.
    """
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="cls:2 $A:0 sep:0",
        pair="cls:2 $A:1 sep:1 $B:0 sep:0",
        special_tokens=[
            {"id": "cls", "tokens": [tokenizer.cls_token], "ids": [tokenizer.cls_token_id]},
            {"id": "sep", "tokens": [tokenizer.sep_token], "ids": [tokenizer.sep_token_id]},
        ],
    )


def lower_cases(tokenizer: Any) -> bool:
    normalizer = tokenizer.backend_tokenizer.normalizer
    return normalizer is not None and "A" not in normalizer.normalize_str("A")


class TextTokenizer:
    """Tokenizes whole texts, with no truncation: the library's own overflow windows lose tokens."""

    def __init__(self, definition: str) -> None:
        """`definition` is the content of a tokenizer.json."""
        self.definition = definition
        self.backend = Tokenizer.from_str(definition)
        self.backend.no_truncation()
        self.backend.no_padding()
        self.template = self._find_template()
        # What adds the template may also cut a blank off each word's offsets, even where the blank is not in the text.
        self.backend.post_processor = None
        self.backend.encode_special_tokens = True  # "[SEP]" in a passage is text
        # SentencePiece also has "</s>" as an ordinary piece, which can only be made unknown.
        unknown = self.backend.token_to_id("<unk>")
        added = self.backend.get_added_tokens_decoder()
        self._unknown = {id: unknown for id, token in added.items() if token.special and unknown not in (None, id)}
        self.backend.normalizer = normalizers.Sequence([normalizers.NFC(), *filter(None, [self.backend.normalizer])])

    @classmethod
    def saved_in(cls, folder: Path) -> "TextTokenizer":
        """That of a folder which mrc-ds wrote, exactly as it was in training."""
        try:
            return cls((folder / "tokenizer.json").read_text(encoding="utf-8"))
        except Exception as error:  # the library raises a bare Exception for a damaged file
            raise UserError(f"{folder / 'tokenizer.json'} cannot be read: {first_line(error)}") from None

    @classmethod
    def of(cls, tokenizer: Any) -> "TextTokenizer":
        return cls(tokenizer.backend_tokenizer.to_str())

    def _find_template(self) -> Template:
        pair = self.backend.encode("a", "a")
        first, second = ([i for i, text in enumerate(pair.sequence_ids) if text == which] for which in (0, 1))
        parts = [slice(first[0]), slice(first[-1] + 1, second[0]), slice(second[-1] + 1, None)]
        before, between, after = (pair.type_ids[part] for part in parts)
        types = [before, [pair.type_ids[first[0]]], between, [pair.type_ids[second[0]]], after]
        return Template(pair.ids[parts[0]], pair.ids[parts[1]], pair.ids[parts[2]], types)

    def tokenize(self, texts: Iterable[str]) -> dict[str, Tokens]:
        """Each distinct text, once."""
        tokens, distinct = {}, iter(dict.fromkeys(texts))
        while chunk := list(islice(distinct, _TEXTS_AT_ONCE)):
            for text, encoding in zip(chunk, self.backend.encode_batch(chunk, add_special_tokens=False), strict=True):
                offsets = np.array(encoding.offsets, dtype=np.int32).reshape(-1, 2)
                tokens[text] = Tokens(np.array(self._plain(encoding.ids), dtype=np.int32), *_tidy(text, offsets))
        return tokens

    def token_ids(self, texts: Iterable[str]) -> dict[str, list[int]]:
        """The same without offsets, for questions."""
        distinct = list(dict.fromkeys(texts))
        chunks = (distinct[start : start + _TEXTS_AT_ONCE] for start in range(0, len(distinct), _TEXTS_AT_ONCE))
        ids = (
            self._plain(found.ids)
            for chunk in chunks
            for found in self.backend.encode_batch_fast(chunk, add_special_tokens=False)
        )
        return dict(zip(distinct, ids, strict=True))

    def _plain(self, ids: list[int]) -> list[int]:
        return ids if self._unknown.keys().isdisjoint(ids) else [self._unknown.get(id, id) for id in ids]


def _tidy(text: str, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """SentencePiece and BPE count the space before a word as its own, and composing drops an accent's offset."""
    starts, ends = offsets[:, 0].copy(), offsets[:, 1].copy()
    characters = set(text)
    codes = np.frombuffer(text.encode("utf-32-le"), dtype=np.uint32)
    if accents := [ord(character) for character in characters if unicodedata.combining(character)]:
        letters = np.append(np.flatnonzero(~np.isin(codes, accents)), len(text))
        following = np.append(starts, len(text))[np.searchsorted(starts, ends)]  # an accent may be a token itself
        ends = np.minimum(letters[np.searchsorted(letters, ends)], following)
    if blanks := [ord(character) for character in characters if character.isspace() or character in INVISIBLE]:
        visible = np.concatenate([[-1], np.flatnonzero(~np.isin(codes, blanks)), [len(text)]])
        starts = visible[np.searchsorted(visible, starts)]
        ends = np.maximum(visible[np.searchsorted(visible, ends) - 1] + 1, starts)
    return starts.astype(np.int32), ends.astype(np.int32)
