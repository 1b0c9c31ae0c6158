"""Turns a record into an example: mends what has one right answer, and names what has not."""

import re
from collections import Counter
from decimal import Decimal

from mrc_ds.data.examples import NOWHERE, YES_AND_NO, Example, Reference
from mrc_ds.data.formats.records import Malformed, RawAnswer, Record, as_text
from mrc_ds.data.offsets import is_blank, locate, locate_span, visible_span
from mrc_ds.data.words import worst_cut
from mrc_ds.system.errors import UserError

MAX_PASSAGE_CHARACTERS = 5_000_000
_NUMBER = re.compile(r"\d+(?:,\d{3}(?!\d))*(?:\.\d+)?")
_SURROGATE = re.compile("[\ud800-\udfff]")


def whole_characters(text: str) -> str:
    """Half of an emoji cannot be written or tokenized. Its replacement keeps every offset."""
    return _SURROGATE.sub("\ufffd", text)


def check_length(text: str, where: str) -> None:
    if len(text) > MAX_PASSAGE_CHARACTERS:
        raise UserError(
            f"{where}: a text of {len(text):,} characters is over the limit of {MAX_PASSAGE_CHARACTERS:,}. Split it."
        )


def identifier(value: object) -> str:
    text = whole_characters("" if value is None else str(value))
    return re.sub(r"^(\d+)\.0$", r"\1", text[slice(*visible_span(text))])  # a spreadsheet's 7.0 is the id 7


class Mender:
    """Counts its mends, and keeps one copy of each passage."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._passages: dict[str, str] = {}

    def example(self, record: Record, id: str, where: str) -> tuple[Example, str | None]:
        """The best example that the record gives, and what is still wrong with it."""
        try:
            question, context = as_text(record.question, "question"), as_text(record.context, "passage")
        except Malformed as error:
            return Example(id, "", ""), str(error)
        check_length(context, where)
        check_length(question, where)
        if context not in self._passages:
            self._passages[context] = self._whole(context)
        context, question = self._passages[context], self._whole(question).strip()
        try:
            references = None if record.answers is None else self._references(context, record.answers)
        except Malformed as error:
            references, record.label_fault = None, str(error)
        article, written_by = whole_characters(record.article), whole_characters(record.written_by)
        example = Example(id, question, context, references, article, record.domain, written_by=written_by)
        if record.fault:
            return example, record.fault
        if record.question is None or record.context is None:
            return example, f"it has no {'question' if record.question is None else 'passage'} field"
        if is_blank(context):
            return example, "the passage is empty"
        if is_blank(question):
            self.counts["empty question: kept"] += 1
        return example, None

    def _whole(self, text: str) -> str:
        whole = whole_characters(text)
        if whole != text:
            self.counts["half of a surrogate pair: replaced"] += 1
        return whole

    def _references(self, context: str, answers: list[RawAnswer]) -> tuple[Reference, ...]:
        if all(is_blank(answer.text) for answer in answers):
            return ()
        found = [self._reference(context, answer) for answer in answers]
        if all(reference.start == NOWHERE for reference, _ in found):
            numbers = (self._same_number(context, answer) for answer in answers)
            found = [number or result for number, result in zip(numbers, found, strict=True)]
        usable = any(ref.start != NOWHERE or ref.text in YES_AND_NO for ref, _ in found)
        for reference, mend in found:
            if mend:
                self.counts[mend] += 1
            elif usable and reference.start == NOWHERE and reference.text and reference.text not in YES_AND_NO:
                self.counts["further answer not in the passage: kept for scoring"] += 1
        return tuple(reference for reference, _ in found)

    def _reference(self, context: str, answer: RawAnswer) -> tuple[Reference, str | None]:
        text = whole_characters(answer.text)
        if is_blank(text):
            return Reference("", NOWHERE), None
        if answer.by_tags and answer.start is not None:
            return Reference(text, answer.start), None
        if answer.by_offsets and answer.start is not None:
            if found := locate_span(context, answer.start, answer.start + len(text)):
                return found
            raise Malformed(f'its offsets mark "{text[:80]}", which cuts words, as if the passage had changed')
        if self._is_yes_or_no(context, word := text.strip(), answer.start):
            return Reference(word.upper(), NOWHERE), None
        return locate(context, text, answer.start)

    def _is_yes_or_no(self, context: str, word: str, start: int | None) -> bool:
        """As opposed to a span of the passage that happens to read so."""
        if word.upper() not in YES_AND_NO:
            return False
        if start == NOWHERE and word in YES_AND_NO:
            return True
        if start is not None and start != NOWHERE and context.startswith(word, start):
            return False
        return all(worst_cut(context, *place.span()) for place in re.finditer(word, context))

    def _same_number(self, context: str, answer: RawAnswer) -> tuple[Reference, str] | None:
        """Spreadsheets and pandas write the answers 1987, 12.50 and 007 as 1987.0, 12.5 and 7."""
        text, spellings = answer.text.strip(), []
        if whole := re.fullmatch(r"(-?\d+)\.0", text):
            spellings.append(whole[1])
        if re.fullmatch(r"\d+(\.\d+)?", text):
            numbers = dict.fromkeys(_NUMBER.findall(context))
            spellings += [number for number in numbers if Decimal(number.replace(",", "")) == Decimal(text)]
        for spelling in spellings:
            reference, _ = locate(context, spelling, answer.start)
            if reference.start != NOWHERE:
                return reference, "number written in another way"
        return None
