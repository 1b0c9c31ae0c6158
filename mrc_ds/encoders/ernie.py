"""ERNIE on packed tokens: BERT with one more embedding, for the pretraining task. A reader's task is number 0."""

from typing import Any, ClassVar

from mrc_ds.encoders.bert import BertEncoder, Shape


class ErnieEncoder(BertEncoder):
    MODEL_TYPES = ("ernie",)
    STORED_NAMES: ClassVar[dict[str, list[str]]] = BertEncoder.STORED_NAMES | {
        "embeddings.tasks": ["embeddings.task_type_embeddings"]
    }

    @staticmethod
    def shape_of(config: Any) -> Shape:
        return BertEncoder.shape_of(config)._replace(task_types=config.task_type_vocab_size * config.use_task_id)
