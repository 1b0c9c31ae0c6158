"""A Haystack component that answers from the documents of any retriever, in the place of `ExtractiveReader`."""

from typing import Any

from haystack import Document, ExtractedAnswer, component, default_from_dict, default_to_dict

from mrc_ds.answering.reader import Reader
from mrc_ds.data.passages import Passage


@component
class MrcReader:
    def __init__(self, model: str, top_k: int = 3, options: dict[str, Any] | None = None) -> None:
        """`model` and `options` are those of `Reader.from_pretrained`."""
        self.model, self.top_k, self.options = str(model), top_k, options or {}
        self._reader: Reader | None = None

    def warm_up(self) -> None:
        self._reader = self._reader or Reader.from_pretrained(self.model, **self.options)

    @component.output_types(answers=list[ExtractedAnswer])
    def run(self, query: str, documents: list[Document], top_k: int | None = None) -> dict[str, Any]:
        """Each answer's `score` is its confidence. There are none if the model abstains."""
        self.warm_up()
        assert self._reader is not None
        passages = [Passage(document.content or "", document.id, document.score) for document in documents]
        answers = [
            ExtractedAnswer(
                query=query,
                score=answer.confidence,
                data=answer.text,
                document=documents[answer.passage],
                context=answer.sentence or None,
                document_offset=ExtractedAnswer.Span(answer.start, answer.end) if answer.start >= 0 else None,
                meta=dict(answer.outputs),
            )
            for answer in self._reader.answer_from(query, passages, self.top_k if top_k is None else top_k)
        ]
        return {"answers": answers}

    def to_dict(self) -> dict[str, Any]:
        return default_to_dict(self, model=self.model, top_k=self.top_k, options=self.options)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "MrcReader":
        return default_from_dict(cls, data)
