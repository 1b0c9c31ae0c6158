"""How each family of translation models is told the languages. Users write `zh`, or the model's own code."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import langcodes

from mrc_ds.system.errors import UserError, suggest

# Where models name the standard form of a macrolanguage, and not the macrolanguage.
_STANDARD_FORMS = {
    "ara": "arb", "aym": "ayr", "aze": "azj", "din": "dik", "fas": "pes", "fil": "tgl", "ful": "fuv", "kau": "knc",
    "kur": "kmr", "lav": "lvs", "mlg": "plt", "mon": "khk", "msa": "zsm", "nep": "npi", "nor": "nob", "ori": "ory",
    "orm": "gaz", "pus": "pbt", "que": "quy", "sqi": "als", "swa": "swh", "uzb": "uzn", "yid": "ydd", "zho": "cmn",
}  # fmt: skip


class Direction(NamedTuple):
    prefix: str = ""  # goes before each sentence
    first_token: int | None = None  # is forced as the first of the output
    tags: tuple[str, ...] = ()  # the tokens that name a language, which a tokenizer need not know to be special

    def without_tags(self, text: str) -> str:
        for tag in self.tags:
            if tag in text:
                text = re.sub(rf"\s*{re.escape(tag)}\s*", " ", text)
        return text.strip()


def set_direction(tokenizer: Any, config: Any, source: str, target: str) -> Direction:
    """Also sets the tokenizer's source language, where it has one."""
    vocabulary = tokenizer.get_vocab()

    def codes(pattern: str) -> dict[str, str]:
        return {match[1]: token for token in vocabulary if (match := re.fullmatch(pattern, token))}

    if config.model_type == "marian":
        _check_marian_pair(tokenizer, source, target)
        targets = codes(r">>(.+)<<")
        return Direction(f"{targets[_code(target, targets)]} " if targets else "")
    if config.model_type in ("t5", "mt5", "umt5"):
        if targets := codes(r"<2(.+)>"):  # MADLAD
            return Direction(f"{targets[_code(target, targets)]} ")
        tasks = getattr(config, "task_specific_params", None) or {}
        if (task := f"translation_{source}_to_{target}") not in tasks:
            known = [name.removeprefix("translation_").replace("_", " ") for name in tasks if "translation_" in name]
            raise UserError(
                f"This T5 model cannot translate {source} to {target}. It knows: {', '.join(known) or 'none'}."
            )
        return Direction(tasks[task]["prefix"])
    if hasattr(tokenizer, "get_lang_id"):  # M2M-100
        tokenizer.src_lang = _code(source, tokenizer.lang_code_to_id)
        first_token = tokenizer.get_lang_id(_code(target, tokenizer.lang_code_to_id))
        return Direction(first_token=first_token, tags=tuple(tokenizer.lang_code_to_token.values()))
    if known_codes := codes(r"([a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2})"):  # NLLB and mBART-50
        tokenizer.src_lang = _code(source, known_codes)
        return Direction(first_token=vocabulary[_code(target, known_codes)], tags=tuple(known_codes))
    return Direction()  # a model for one pair of languages


def _code(language: str, known: Iterable[str]) -> str:
    codes = list(known)
    spellings = [language]
    if langcodes.tag_is_valid(language) and (parsed := langcodes.get(language)).language:
        short, long, script = parsed.language, parsed.to_alpha3(), parsed.maximize().script
        names = short, long, _STANDARD_FORMS.get(long, long), *(["tl"] if short == "fil" else [])
        for name in names:
            spellings += [f"{name}_{'Hang' if script == 'Kore' else script}", name]
        in_any_script = [code for code in codes if code.partition("_")[0] in names]
        if not parsed.script and len(in_any_script) == 1:  # the model knows it only in another than its usual script
            spellings += in_any_script
        spellings += [code for code in codes if re.fullmatch(f"{short}_[A-Z]{{2}}", code)]
    if found := next((spelling for spelling in spellings if spelling in codes), None):
        return found
    raise UserError(f"The translation model has no code for the language {language}.{suggest(language, codes)}")


def _check_marian_pair(tokenizer: Any, source: str, target: str) -> None:
    """Longer codes may stand for groups of languages, which cannot be checked."""
    for asked, own in ((source, tokenizer.source_lang), (target, tokenizer.target_lang)):
        if own and len(own) == 2 and own != re.split("[-_]", asked)[0]:
            raise UserError(
                f"This model translates {tokenizer.source_lang} to {tokenizer.target_lang}, not {source} to {target}."
            )


def word_separator(language: str) -> str:
    """What goes between sentences."""
    return "" if re.match(r"(zh|zho|cmn|yue|ja|jpn)([-_]|$)", language) else " "
