"""A LangChain document compressor: of a retriever's documents, it keeps the sentences that answer the query."""

from collections.abc import Sequence
from typing import Any

from langchain_core.documents import BaseDocumentCompressor, Document
from pydantic import ConfigDict

from mrc_ds.answering.reader import Reader
from mrc_ds.data.passages import Passage


class MrcCompressor(BaseDocumentCompressor):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    reader: Reader
    top_k: int = 3
    score_key: str | None = None  # the key in a document's metadata of the retriever's score, where more is better

    def compress_documents(self, documents: Sequence[Document], query: str, callbacks: Any = None) -> list[Document]:
        """One for each answer, the best first. It keeps its document's id and metadata, to which `answer` is added."""
        scores = [document.metadata.get(self.score_key) if self.score_key else None for document in documents]
        passages = [
            Passage.of({"text": document.page_content, "id": document.id, "score": score})
            for document, score in zip(documents, scores, strict=True)
        ]
        return [
            Document(
                answer.sentence or documents[answer.passage].page_content,
                id=documents[answer.passage].id,
                metadata=documents[answer.passage].metadata | {"answer": answer.to_dict()},
            )
            for answer in self.reader.answer_from(query, passages, self.top_k)
        ]
