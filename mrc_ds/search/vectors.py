"""Search by meaning: a sentence-transformers model, and its vectors in LanceDB."""

from collections.abc import Collection, Sequence
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mrc_ds.system import ranks
from mrc_ds.system.errors import UserError, first_line
from mrc_ds.system.extras import require_extra

_PROBE = "Where is the bridge? 桥在哪里？"
_EXACT_UP_TO = 100_000  # passages. Beyond that, the vectors are clustered, and only the nearest clusters are read


class VectorIndex:
    def __init__(self, model: str, probe: Sequence[float] | None, index: Path, trust_remote_code: bool) -> None:
        """`probe` is what the model gave for one text when the index was made, by which a changed one shows."""
        require_extra("dense", "lancedb", "sentence_transformers")
        from sentence_transformers import SentenceTransformer

        try:
            self._model: Any = SentenceTransformer(
                model, device=str(ranks.device()), trust_remote_code=trust_remote_code
            )
        except Exception as error:  # the Hub's, transformers' and its own share no other base
            raise UserError(f"The embedding model {model} cannot be loaded: {first_line(error)}") from None
        self.probe: list[float] = self._model.encode_query(_PROBE, normalize_embeddings=True).tolist()
        if probe is not None and (len(probe) != len(self.probe) or np.dot(probe, self.probe) < 0.99):
            raise UserError(
                f"{index} was made with another embedding model than {model} is now. "
                "Run `mrc-ds index` again with --overwrite."
            )

    def opened(self, folder: Path, may_be_new: bool = False) -> "VectorIndex":
        import lancedb

        schema = pa.schema({"key": pa.string(), "unit": pa.string(), "vector": pa.list_(pa.float32(), len(self.probe))})
        database = lancedb.connect(folder.resolve(), read_consistency_interval=timedelta(seconds=1))
        try:
            name = "passages"
            self._table = (
                database.create_table(name, schema=schema, exist_ok=True) if may_be_new else database.open_table(name)
            )
        except (ValueError, OSError, RuntimeError) as error:
            raise UserError(f"{folder} cannot be opened: {first_line(error)} Make it again with --overwrite.") from None
        return self

    def add(self, entries: Sequence[tuple[str, str, str]]) -> None:
        """Each has its key, its unit and its text."""
        if entries:
            keys, units, texts = map(list, zip(*entries, strict=True))
            vectors = self._model.encode_document(texts, normalize_embeddings=True, show_progress_bar=False)
            self._table.add(pa.table([keys, units, list(vectors)], schema=self._table.schema))

    def keep_only(self, units: Collection[str]) -> None:
        batches = self._table.search().select(["unit"]).limit(None).to_batches()
        others = iter({unit for batch in batches for unit in batch["unit"].unique().to_pylist()}.difference(units))
        while some := list(islice(others, 1000)):
            self._table.delete(f"unit IN ({', '.join(map(repr, some))})")  # they are digests of our own

    def settle(self) -> None:
        self._table.optimize(cleanup_older_than=timedelta(minutes=10))  # a server may still read the version before
        if self._table.count_rows() > _EXACT_UP_TO and not self._table.list_indices():
            self._table.create_index(metric="cosine", index_type="IVF_FLAT")

    def search(self, question: str, count: int) -> dict[str, float]:
        """The cosine of each of the nearest passages, by its key."""
        vector = self._model.encode_query(question, normalize_embeddings=True, show_progress_bar=False)
        nearest = self._table.search(vector).distance_type("cosine").select(["key", "_distance"]).limit(count)
        return {row["key"]: 1 - row["_distance"] for row in nearest.to_list()}
