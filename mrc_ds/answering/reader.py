"""`Reader`: loads a trained model and answers questions. It needs no DeepSpeed, and for ONNX no torch."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

from mrc_ds.answering.response import Reading, Response
from mrc_ds.data.examples import Example, Translation
from mrc_ds.data.passages import Passage
from mrc_ds.data.reading.parts import lists_mean_parts
from mrc_ds.data.reading.repairs import check_length, whole_characters
from mrc_ds.modeling.logit_reader import LogitReader
from mrc_ds.outputs.answer import Answer, Decoded
from mrc_ds.runs.folder import is_checkpoint
from mrc_ds.runs.spec import SearchFit
from mrc_ds.runs.trained_on import digests_of, trained_on
from mrc_ds.scoring.confidence import confident_answers
from mrc_ds.scoring.ranking import SPANS_PER_ANSWER
from mrc_ds.scoring.results import has_unanswerable
from mrc_ds.search.index import Index
from mrc_ds.system.errors import UserError
from mrc_ds.system.values import UNNAMED, convert

if TYPE_CHECKING:
    from mrc_ds.translation.translator import Translator

log = logging.getLogger(__name__)

Translations = Mapping[str, Sequence[str] | Mapping[str, str]]  # a language's question and context


@contextmanager
def opened(name: str, trust_remote_code: bool) -> Iterator[str]:
    """The name of a model that `model_folder` finds. A checkpoint is one for as long as the block lasts."""
    if is_checkpoint(Path(name)):
        from mrc_ds.training.checkpoints.as_model import model_of_checkpoint

        with model_of_checkpoint(Path(name), trust_remote_code) as folder:
            yield str(folder)
    else:
        yield name


class Reader(LogitReader):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._translators: dict[tuple[str, str, str], Translator] = {}
        self.trained_on = digests_of([])  # the questions that it is known to have learnt from

    @classmethod
    def from_pretrained(cls, name: str | Path, *, trust_remote_code: bool = False, **options: Any) -> Self:
        """Loads a run's `model/`, checkpoint or adapter, an ONNX export, or a transformers question-answering model,
        from a folder or the Hub.

        `options` may be `revision`, `device`, `precision`, `batch_size` and `packed_encoder`, and any of the model's
        window and answer settings, such as `scoring` or `max_seq_length`.
        """
        with opened(str(name), trust_remote_code) as model:
            reader = super().from_pretrained(model, trust_remote_code=trust_remote_code, **options)
        reader.trained_on = trained_on(str(name))
        return reader

    def for_data(self, examples: Sequence[Example]) -> "Reader":
        """Where nothing says how a checkpoint was trained, labelled data with unanswerable questions lets it abstain.

        A model of ours knows whether it abstains. And a label never costs an unlabelled question its answer.
        """
        all_labelled = all(example.is_scored for example in examples)
        if self.spec.abstains or not (self.spec.foreign and all_labelled and has_unanswerable(examples)):
            return self
        log.info("The model may give no answer, as the labelled data has unanswerable questions.")
        return self.with_spec(replace(self.spec, abstains=True))

    def with_answer_settings(self, **changes: Any) -> Self:
        return self.with_spec(replace(self.spec, answers=replace(self.spec.answers, **changes)))

    def for_documents(self) -> Self:
        """In a document's text a blank line parts two cells or columns, so no answer crosses one."""
        return self.with_answer_settings(within_blocks=True)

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
        passages: Sequence[Any] | Index,
        top_k: int = 3,
        *,
        translations: Sequence[Any] | None = None,
        translation_model: str | Mapping[str, str] | None = None,
        translate_from: str | None = None,
    ) -> Any:
        """At most `top_k` distinct answers from all the passages, the most confident first; [] if it abstains.

        A passage is a text, or a mapping with a `text` and perhaps an `id` and a search's `score`. An `Index` finds its
        own. Given a list of questions and a list of passages for each, a list of those. `translations` is shaped like
        `passages`; see `answer`.
        """
        translating: Any = {"translation_model": translation_model, "translate_from": translate_from}
        if isinstance(passages, Index):
            found = [self.search(passages, one) for one in ([question] if isinstance(question, str) else question)]
            return self.for_documents().answer_from(
                question, found[0] if isinstance(question, str) else found, top_k, **translating
            )
        if isinstance(question, str):
            listed = [passages] if isinstance(passages, str | Mapping) else passages
            return self.respond([question], [listed], top_k, [translations], **translating)[0].answers
        return [response.answers for response in self.respond(question, passages, top_k, translations, **translating)]

    def search(self, index: Index, question: str, count: int | None = None) -> list[Passage]:
        """As many passages as are worth reading, unless `count` says."""
        return index.search(question, (self.spec.search or SearchFit()).passages if count is None else count)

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
        if any(isinstance(own, str | Mapping) or not hasattr(own, "__len__") for _, own, _ in rows):
            raise UserError("Several questions need a list of passages for each.")
        given = [list(map(Passage.of, own)) for _, own, _ in rows]
        rows = [
            (asked, [passage.text for passage in own], more) for (asked, _, more), own in zip(rows, given, strict=True)
        ]
        # In an order of their own, so that the caller's cannot reach the batches, and through them the rounding.
        orders = [sorted(enumerate(examples_of(*row)), key=lambda item: item[1].context) for row in rows]
        examples = self.translated([e for order in orders for _, e in order], translation_model, translate_from)
        read: Iterator[tuple[list[Answer], list[Answer]]] = iter(())
        if examples:
            decoded = self.with_answer_settings(min_confidence=0.0).decoded(examples, top_k * SPANS_PER_ANSWER)
            read = zip(decoded.answers, decoded.parts, strict=True)
        readings = [
            [Reading(n, own[n], *next(read)) for n, _ in order] for own, order in zip(given, orders, strict=True)
        ]
        return [Response.of(own, top_k, self.spec) for own in readings]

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


def check_top_k(top_k: int) -> None:
    if top_k < 1:
        raise UserError(f"top_k must be at least 1, not {top_k}.")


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
