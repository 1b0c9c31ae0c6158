"""`Reader`: loads a trained model and answers questions. It needs no DeepSpeed, and for ONNX no torch."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from mrc_ds.answering.export.onnx_model import OnnxModel, is_exported
from mrc_ds.answering.response import Reading, Response
from mrc_ds.data.examples import Example, Translation
from mrc_ds.data.reading.parts import lists_mean_parts
from mrc_ds.data.reading.repairs import check_length, whole_characters
from mrc_ds.data.windows.tokens import TextTokenizer
from mrc_ds.data.windows.windower import Window, Windower
from mrc_ds.runs.logits import Logits, weights_digest
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.runs.trained_on import digests_of
from mrc_ds.scoring.confidence import confident_answers
from mrc_ds.scoring.decoder import Answer, Decoded
from mrc_ds.scoring.ranking import SPANS_PER_ANSWER
from mrc_ds.scoring.results import has_unanswerable
from mrc_ds.settings.flags import checked_layer
from mrc_ds.settings.groups import AnswerSettings, Precision, WindowSettings
from mrc_ds.system import ranks
from mrc_ds.system.errors import UserError
from mrc_ds.system.hub import model_folder
from mrc_ds.system.values import UNNAMED, convert

if TYPE_CHECKING:
    import torch

    from mrc_ds.data.batches import Batch
    from mrc_ds.modeling.model import Model
    from mrc_ds.translation.translator import Translator

log = logging.getLogger(__name__)

Translations = Mapping[str, Sequence[str] | Mapping[str, str]]  # a language's question and context


class Reader:
    def __init__(
        self, model: "Model | OnnxModel", tokenizer: TextTokenizer, batch_size: int = 32, digest: str | None = None
    ) -> None:
        """`digest` is the `weights_digest` of the model's folder, with which its logits are marked."""
        self.model: Any = model
        self.spec, self.batch_size, self.digest = model.spec, batch_size, digest
        self.uses_torch = not isinstance(model, OnnxModel)
        self.device: Any
        if isinstance(model, OnnxModel):
            self.device, self.max_length = "cpu", model.max_length
        else:
            self.device, self.max_length = next(model.eval().parameters()).device, model.encoder.max_length
        self.windower = Windower(tokenizer, self.spec.windows)
        self._translators: dict[tuple[str, str, str], Translator] = {}
        self._warned: set[object] = set()  # a set, so that the copies from `with_spec` share it
        self.trained_on = digests_of([])  # the questions that it is known to have learnt from. The commands set it
        self.before_pass: Callable[[], None] = lambda: None  # the server uses it to let other requests in, or to stop

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        *,
        revision: str | None = None,
        device: "str | torch.device | None" = None,
        precision: Precision | None = None,
        batch_size: int = 32,
        trust_remote_code: bool = False,
        packed_encoder: bool = True,
        **settings: Any,
    ) -> "Reader":
        """Loads a run's `model/`, an ONNX export or a transformers question-answering model, from a folder or the Hub.

        `settings` overrides the model's window and answer settings, such as `scoring` or `max_seq_length`.
        """
        if batch_size < 1:
            raise UserError(f"The batch size must be at least 1, not {batch_size}.")
        path = model_folder(str(name), revision)
        if is_exported(path) and (spec := ModelSpec.read(path)):
            if str(device or "cpu") != "cpu" or precision not in (None, "fp32"):
                raise UserError(f"{name} runs on the CPU as it was exported. Leave out the device and the precision.")
            graph = OnnxModel(path, _overridden(spec, settings))
            return cls(graph, TextTokenizer.saved_in(path), batch_size, weights_digest(path))
        from mrc_ds.modeling.trained_model import open_trained

        model, tokenizer = open_trained(
            str(name),
            path,
            lambda spec: _overridden(spec, settings),
            device=device,
            precision=precision,
            trust_remote_code=trust_remote_code,
            packed=packed_encoder,
        )
        return cls(model, tokenizer, batch_size, weights_digest(path))

    def with_spec(self, spec: ModelSpec) -> "Reader":
        """The same loaded model, with other windows, or another way of choosing answers from its logits."""
        other = copy.copy(self)
        other.spec, other.windower = spec, Windower(self.windower.tokenizer, spec.windows)
        return other

    def for_data(self, examples: Sequence[Example]) -> "Reader":
        """Where nothing says how a checkpoint was trained, labelled data with unanswerable questions lets it abstain.

        A model of ours knows whether it abstains. And a label never costs an unlabelled question its answer.
        """
        all_labelled = all(example.is_scored for example in examples)
        if self.spec.abstains or not (self.spec.foreign and all_labelled and has_unanswerable(examples)):
            return self
        log.info("The model may give no answer, as the labelled data has unanswerable questions.")
        return self.with_spec(replace(self.spec, abstains=True))

    def reads_lists_as_parts(self, examples: Sequence[Example]) -> bool:
        """Whether labels that list several answers must be read again, as parts, where the user has not said."""
        return self.spec.tagger and lists_mean_parts(examples, self.spec.several_answers, "this model")

    def count_windows(self, examples: Sequence[Example]) -> int:
        """How many windows the model would have to read for these questions."""
        return sum(1 for _ in self.windower.cut(examples, answer_translations=self.spec.answers.xlrc_carry))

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
        check_top_k(1 if top_k is None else top_k)
        examples = examples_of(question, context, translations)
        ranked = self.ranked(self.translated(examples, translation_model, translate_from), top_k)
        found = [answers[:top_k] if top_k else answers[0] for answers in ranked]
        return found[0] if isinstance(question, str) and isinstance(context, str) else found

    @overload
    def answer_all(self, question: str, context: str, **translating: Any) -> list[Answer]: ...
    @overload
    def answer_all(self, question: Any, context: Any, **translating: Any) -> Any: ...

    def answer_all(  # type: ignore[misc]
        self,
        question: str | Sequence[str],
        context: str | Sequence[str],
        *,
        translations: Translations | Sequence[Translations | None] | None = None,
        translation_model: str | Mapping[str, str] | None = None,
        translate_from: str | None = None,
    ) -> Any:
        """All the parts of the answer, in passage order; [] if it abstains. It takes lists as `answer` does.

        Only a model that was trained on answers of several spans gives more than one.
        """
        examples = self.translated(examples_of(question, context, translations), translation_model, translate_from)
        found = list(self.decoded(examples).parts) if examples else []
        return found[0] if isinstance(question, str) and isinstance(context, str) else found

    @overload
    def answer_from(self, question: str, passages: Any, top_k: int = 3, **translating: Any) -> list[Answer]: ...
    @overload
    def answer_from(self, question: Any, passages: Any, top_k: int = 3, **translating: Any) -> Any: ...

    def answer_from(  # type: ignore[misc]
        self,
        question: str | Sequence[str],
        passages: Sequence[str] | Sequence[Sequence[str]],
        top_k: int = 3,
        *,
        translations: Sequence[Any] | None = None,
        translation_model: str | Mapping[str, str] | None = None,
        translate_from: str | None = None,
    ) -> Any:
        """At most `top_k` distinct answers from all the passages, the most confident first; [] if it abstains.

        Given a list of questions and a list of passages for each, a list of those. `translations` is shaped like
        `passages`; see `answer`.
        """
        translating: Any = {"translation_model": translation_model, "translate_from": translate_from}
        if isinstance(question, str):
            listed = [passages] if isinstance(passages, str) else passages
            return self.respond([question], [listed], top_k, [translations], **translating)[0].answers
        return [response.answers for response in self.respond(question, passages, top_k, translations, **translating)]

    def respond(
        self,
        questions: Sequence[str],
        passages: Sequence[Any],
        top_k: int,
        translations: Sequence[Any] | None = None,
        *,
        translation_model: str | Mapping[str, str] | None = None,
        translate_from: str | None = None,
    ) -> list[Response]:
        """For each question with its list of passages, the ranking and the whole answer, from one reading."""
        check_top_k(top_k)
        rows = _rows(questions, passages, translations)
        if any(isinstance(own, str) for _, own, _ in rows):
            raise UserError("Several questions need a list of passages for each.")
        # In an order of their own, so that the caller's cannot reach the batches, and through them the rounding.
        orders = [sorted(enumerate(examples_of(*row)), key=lambda item: item[1].context) for row in rows]
        examples = self.translated([e for order in orders for _, e in order], translation_model, translate_from)
        settings = self.spec.answers
        read: Iterator[tuple[list[Answer], list[Answer]]] = iter(())
        if examples:
            unfiltered = self.with_spec(replace(self.spec, answers=replace(settings, min_confidence=0.0)))
            decoded = unfiltered.decoded(examples, top_k * SPANS_PER_ANSWER)
            read = zip(decoded.answers, decoded.parts, strict=True)
        readings = [[Reading(number, example.context, *next(read)) for number, example in order] for order in orders]
        return [Response.of(own, top_k, settings.min_confidence, self.spec.tagger) for own in readings]

    def ranked(self, examples: Sequence[Example], at_least: int | None) -> list[list[Answer]]:
        """Each question's answer, and then its runners-up."""
        return self.decoded(examples, at_least).answers if examples else []

    def decoded(self, examples: Sequence[Example], at_least: int | None = None) -> Decoded:
        """The ranked spans and the parts of the answer, from one reading of one question or more."""
        logits = self.logits(examples)
        assert logits is not None
        cut = self.cut_questions(examples)
        return confident_answers(logits, examples, self.spec.answers, self.spec.calibration, at_least, cut)

    def cut_questions(self, examples: Sequence[Example]) -> dict[str, str]:
        """Each question that is too long, with the start that is read. The log says so once, and each answer always."""
        cut = self.windower.cut_questions(examples)
        if cut and "cut" not in self._warned:
            self._warned.add("cut")
            log.warning(
                "The model reads only the start of a question of over %d tokens, and marks its answers with "
                "question_cut_to. --max_question_length sets that limit, up to half a window.",
                self.windower.question_room(self.spec.windows.max_seq_length),
            )
        return cut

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
                from mrc_ds.translation.translator import Translator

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
        if bool(given) != self._takes_translations and bool(given) not in self._warned:
            self._warned.add(bool(given))
            if given:
                log.warning("This model was not trained on translations, so they are ignored without --xlrc_carry.")
            elif not self.spec.languages:
                log.warning("There are no translations, so no answers are carried.")
            else:
                languages = ", ".join(self.spec.languages)
                log.warning(
                    "This model was trained with translations (%s) and has none, so accuracy may drop.", languages
                )
        windows = list(self.windower.cut(examples, answer_translations=self.spec.answers.xlrc_carry))
        return self.read(windows, [example.id for example in examples], together=together)

    def read(self, windows: list[Window], ids: list[str], *, together: bool = False) -> Logits | None:
        """The same for windows that are already cut."""
        logits = self._run(windows, ids, together)
        return logits and replace(logits, abstains=self.spec.abstains, model=self.digest)

    def _run(self, windows: list[Window], ids: list[str], together: bool) -> Logits | None:
        if isinstance(self.model, OnnxModel):  # it runs in one process
            return self.model.read(windows, ids, self.before_pass) if ranks.is_main() or not together else None
        from mrc_ds.modeling.inference import WindowList, read_logits

        def run(batch: "Batch", with_middle: bool) -> Any:
            self.before_pass()
            return self.model(batch, with_middle)

        return read_logits(
            self.model,
            WindowList(windows),
            ids,
            device=self.device,
            batch_size=self.batch_size,
            filler=self.windower.filler() if together else None,
            run=run,
        )

    @property
    def _takes_translations(self) -> bool:
        return bool(self.spec.languages) or self.spec.answers.xlrc_carry

    def _check_languages(self, given: set[str]) -> None:
        """Answers can be carried from any language."""
        unknown = sorted(given - set(self.spec.languages))
        if unknown and self.spec.languages and not self.spec.answers.xlrc_carry:
            raise UserError(f"This model reads translations in {', '.join(self.spec.languages)}, not in {unknown[0]}.")


def check_top_k(top_k: int) -> None:
    if top_k < 1:
        raise UserError(f"top_k must be at least 1, not {top_k}.")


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
    abstains = spec.abstains or "null_score_diff_threshold" in answers  # a threshold is never taken and ignored
    return replace(spec, windows=WindowSettings(**asdict(spec.windows) | windows), answers=changed, abstains=abstains)


def _rows(question: Any, context: Any, translations: Any) -> list[tuple[Any, ...]]:
    """Lists go side by side, and a single value serves every row."""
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
    return list(rows)


def examples_of(question: Any, context: Any, translations: Any = None) -> list[Example]:
    return [
        Example(str(number), *_pair((asked, read)), translations={k: _pair(v) for k, v in (others or {}).items()})
        for number, (asked, read, others) in enumerate(_rows(question, context, translations))
    ]


def _pair(texts: Any) -> Translation:
    if isinstance(texts, Mapping):
        texts = texts.get("question"), texts.get("context")
    if not isinstance(texts, list | tuple) or len(texts) != 2 or not all(isinstance(text, str) for text in texts):
        raise UserError("Each question and each context must be text, and a translation needs both.")
    for text in texts:
        check_length(text, "answer")
    return Translation(whole_characters(texts[0]).strip(), whole_characters(texts[1]))
