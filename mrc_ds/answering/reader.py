"""`Reader`: loads a trained model and answers questions. It needs no DeepSpeed."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, overload

import torch

from mrc_ds.data.examples import Example, Translation
from mrc_ds.data.mending import check_length, whole_characters
from mrc_ds.data.tokens import TextTokenizer
from mrc_ds.data.windows import Windower
from mrc_ds.modeling.inference import WindowList, read_logits
from mrc_ds.modeling.loading import DTYPES, ModelFolder, build_model, empty_encoder
from mrc_ds.modeling.model import Model
from mrc_ds.modeling.trust import check_head_code
from mrc_ds.runs.logits import Logits
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.scoring.decoding import Answer, decode
from mrc_ds.settings.flags import checked_layer
from mrc_ds.settings.groups import AnswerSettings, Precision, WindowSettings
from mrc_ds.settings.head import HeadSettings
from mrc_ds.system import ranks
from mrc_ds.system.devices import has_bf16
from mrc_ds.system.errors import UserError
from mrc_ds.system.hub import model_folder
from mrc_ds.system.values import UNNAMED, convert
from mrc_ds.translation.translator import Translator

log = logging.getLogger(__name__)

Translations = Mapping[str, Sequence[str] | Mapping[str, str]]  # a language's question and context


class Reader:
    def __init__(self, model: Model, tokenizer: TextTokenizer, batch_size: int = 32) -> None:
        self.model, self.spec, self.batch_size = model.eval(), model.spec, batch_size
        self.device = next(model.parameters()).device
        self.windower = Windower(tokenizer, self.spec.windows)
        self._translators: dict[tuple[str, str, str], Translator] = {}
        self._warned = False

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        *,
        revision: str | None = None,
        device: str | torch.device | None = None,
        precision: Precision | None = None,
        batch_size: int = 32,
        trust_remote_code: bool = False,
        packed_encoder: bool = True,
        **settings: Any,
    ) -> "Reader":
        """Loads a run's `model/`, or a transformers question-answering model, from a folder or the Hub.

        `settings` overrides the model's window and answer settings, such as `scoring` or `max_seq_length`.
        """
        folder = ModelFolder.open(model_folder(str(name), revision), trust_remote_code)
        spec = _overridden(folder.spec or _spec_of_transformers_model(folder), settings)
        if folder.spec is None and "null_score_diff_threshold" in settings:
            spec = replace(spec, abstains=True)  # nothing else says that it was trained to
        if not trust_remote_code:
            check_head_code(spec.head.head, folder.path, from_hub=not Path(name).is_dir())
        if batch_size < 1:
            raise UserError(f"The batch size must be at least 1, not {batch_size}.")
        model, transfer = build_model(folder, spec, packed=packed_encoder)
        if transfer.added:
            raise UserError(f"{name} is not a trained reader: it lacks {min(transfer.added)}. Train it first.")
        where = torch.device(device or ranks.device())
        half = "bf16" if spec.precision == "bf16" and has_bf16(where) else "fp16"
        precision = convert(precision or (half if where.type == "cuda" else "fp32"), Precision, "precision")
        tokenizer = TextTokenizer.saved_in(folder.path) if folder.spec else TextTokenizer.of(folder.tokenizer())
        return cls(model.to(where, DTYPES[str(precision)]), tokenizer, batch_size)

    @overload
    def answer(self, question: str, context: str, *, top_k: None = None, **translating: Any) -> Answer: ...
    @overload
    def answer(self, question: str, context: str, *, top_k: int, **translating: Any) -> list[Answer]: ...
    @overload
    def answer(self, question: Any, context: Any, *, top_k: int | None = None, **translating: Any) -> Any: ...

    def answer(  # type: ignore[misc]
        self,
        question: str | Sequence[str],
        context: str | Sequence[str],
        *,
        top_k: int | None = None,
        translations: Translations | Sequence[Translations | None] | None = None,
        translation_model: str | Mapping[str, str] | None = None,
        translate_from: str | None = None,
    ) -> Any:
        """The answer, or with `top_k` the best so many. Given lists, a list of those; one passage may serve them all.

        XLRC and `xlrc_carry` use `translations`, as `{"en": (question, context)}` for each question. Those that are
        missing are made with `translation_model` (one, or one per language) from the language `translate_from`.
        """
        if top_k is not None and top_k < 1:
            raise UserError(f"top_k must be at least 1, not {top_k}.")
        examples = _examples(question, context, translations)
        if not examples:
            return []
        logits = self.logits(self.translated(examples, translation_model, translate_from))
        assert logits is not None
        ranked = decode(logits, [example.context for example in examples], self.spec.answers, top_k).answers
        found = [answers[:top_k] if top_k else answers[0] for answers in ranked]
        return found[0] if isinstance(question, str) and isinstance(context, str) else found

    def translated(
        self, examples: list[Example], models: str | Mapping[str, str] | None, translate_from: str | None
    ) -> list[Example]:
        """The examples with the translations that they lack, in the languages that `models` serve."""
        named: dict[str, str] = convert(models, dict[str, str], "--translation_model")
        if named and not translate_from:
            raise UserError("A translation model needs the language of the questions. Pass --translate_from.")
        if UNNAMED in named and self.spec.answers.xlrc_carry and not self.spec.languages:
            raise UserError(f"Name the language to translate into, as in --translation_model en={named[UNNAMED]}.")
        if UNNAMED in named:
            named = dict.fromkeys(self.spec.languages, named[UNNAMED])
        self._check_languages(set(named))
        for language, model in named.items() if self._takes_translations else ():
            lacking = [example for example in examples if language not in example.translations]
            key = model, str(translate_from), language
            if lacking and key not in self._translators:
                self._translators[key] = Translator(*key, device=self.device)
            texts = [text for example in lacking for text in (example.question, example.context)]
            done = self._translators[key].translate(texts) if lacking else {}
            examples = [
                replace(e, translations=e.translations | {language: Translation(done[e.question], done[e.context])})
                if language not in e.translations
                else e
                for e in examples
            ]
        return examples

    def logits(self, examples: Sequence[Example], *, together: bool = False) -> Logits | None:
        """With `together`, all ranks share the work, and only rank 0 gets the result."""
        given = {language for example in examples for language in example.translations}
        self._check_languages(given)
        if bool(given) != self._takes_translations and not self._warned:
            self._warned = True
            if given:
                log.warning("This model was not trained on translations, so they are ignored without --xlrc_carry.")
            elif not self.spec.languages:
                log.warning("There are no translations, so no answers are carried.")
            else:
                languages = ", ".join(self.spec.languages)
                log.warning(
                    "This model was trained with translations (%s) and has none, so accuracy may drop.", languages
                )
        return read_logits(
            self.model,
            WindowList(list(self.windower.cut(examples, answer_translations=self.spec.answers.xlrc_carry))),
            [example.id for example in examples],
            device=self.device,
            batch_size=self.batch_size,
            filler=self.windower.filler() if together else None,
        )

    @property
    def _takes_translations(self) -> bool:
        return bool(self.spec.languages) or self.spec.answers.xlrc_carry

    def _check_languages(self, given: set[str]) -> None:
        """Answers can be carried from any language."""
        unknown = sorted(given - set(self.spec.languages))
        if unknown and self.spec.languages and not self.spec.answers.xlrc_carry:
            raise UserError(f"This model reads translations in {', '.join(self.spec.languages)}, not in {unknown[0]}.")


def _spec_of_transformers_model(folder: ModelFolder) -> ModelSpec:
    spec = ModelSpec(HeadSettings(head="span"), WindowSettings(max_seq_length=16), AnswerSettings(scoring="raw"))
    longest = empty_encoder(folder, spec)[0].max_length
    return replace(spec, windows=WindowSettings(max_seq_length=min(longest or 512, 512)))


def _overridden(spec: ModelSpec, settings: Mapping[str, Any]) -> ModelSpec:
    layer = checked_layer(settings)
    windows, answers = (
        {item.name: layer.pop(item.name) for item in fields(group) if item.name in layer}
        for group in (WindowSettings, AnswerSettings)
    )
    if layer:
        raise UserError(f"{next(iter(layer))} is a training setting. A trained model takes window and answer settings.")
    if "scoring" in answers and answers["scoring"] is None:
        del answers["scoring"]
    changed = AnswerSettings(**asdict(spec.answers) | answers)
    return replace(spec, windows=WindowSettings(**asdict(spec.windows) | windows), answers=changed)


def _examples(question: Any, context: Any, translations: Any) -> list[Example]:
    columns = [question, context, translations]
    single = [isinstance(column, str | Mapping) or column is None for column in columns]
    if not all(one or hasattr(column, "__len__") for column, one in zip(columns, single, strict=True)):
        raise UserError("The question and the context must be text, or lists of texts.")
    counts = {len(column) for column, one in zip(columns, single, strict=True) if not one}
    if len(counts) > 1:
        raise UserError(f"The lists of questions, contexts and translations differ in length: {sorted(counts)}.")
    count = counts.pop() if counts else 1
    if translations and single[2] and count > 1:
        raise UserError("Several questions need a list of translations, one for each.")
    rows = zip(*([column] * count if one else column for column, one in zip(columns, single, strict=True)), strict=True)
    return [
        Example(str(number), *_pair((asked, read)), translations={k: _pair(v) for k, v in (others or {}).items()})
        for number, (asked, read, others) in enumerate(rows)
    ]


def _pair(texts: Any) -> Translation:
    if isinstance(texts, Mapping):
        texts = texts.get("question"), texts.get("context")
    if not isinstance(texts, list | tuple) or len(texts) != 2 or not all(isinstance(text, str) for text in texts):
        raise UserError("Each question and each context must be text, and a translation needs both.")
    for text in texts:
        check_length(text, "answer")
    return Translation(whole_characters(texts[0]).strip(), whole_characters(texts[1]))
