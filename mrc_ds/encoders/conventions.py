"""What the question-answering classes of transformers do around their encoders, which we must do as well.

Each convention is noted in the model's configuration, and is saved with it. A model that was trained without one
therefore goes on answering without it.
"""

from collections.abc import Callable
from typing import Any, Literal

from transformers.models.auto.modeling_auto import MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES

from mrc_ds.encoders.answer_layers import ANSWER_LAYERS

Convention = Literal[
    "reads_token_types",  # if this is not noted, a model reads them if it has embeddings for several
    "reads_passage_first",  # XLNet, whose window is `passage <sep> question <sep> <cls>`
    "attends_to_question",  # Longformer, where every token sees the question, however far away it is
    "has_answer_layers",  # layers between the encoder and the span layer
]
T5_TYPES = ("t5", "mt5", "umt5")
_NEEDS_AN_IMAGE = "it reads a page's image and layout besides its text"
_UNUSABLE = {
    "canine": "its tokenizer gives no character offsets, without which answers cannot be cut from the passage",
    "layoutlmv2": _NEEDS_AN_IMAGE,
    "layoutlmv3": _NEEDS_AN_IMAGE,
    "lxmert": "it answers questions about images, by choosing from a fixed list",
    "reformer": "it trains only on windows of certain lengths, and ours have any length",
}


def noted(config: Any, convention: Convention) -> bool:
    return bool(getattr(config, convention, False))


def reads_token_types(config: Any) -> bool:
    return bool(getattr(config, "reads_token_types", getattr(config, "type_vocab_size", 0) > 1))


def is_transformers_reader(config: Any) -> bool:
    return any("ForQuestionAnswering" in name for name in config.architectures or ())


def why_unusable(config: Any) -> str | None:
    if config.model_type in _UNUSABLE:
        return _UNUSABLE[config.model_type]
    if getattr(config, "is_encoder_decoder", False):
        if config.model_type not in MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES:
            return "it is an encoder-decoder of which transformers has no question-answering form"
    elif not all(isinstance(getattr(config, name, None), int) for name in ("hidden_size", "num_hidden_layers")):
        return "it is not one stack of layers that reads text, as its configuration gives no width or no depth"
    return None


def note_conventions(config: Any, tokenizer: Callable[[], Any]) -> None:
    """For a model that mrc-ds did not write. The tokenizer is loaded only where it decides."""
    kind, answers = config.model_type, is_transformers_reader(config)
    notes: dict[Convention, bool] = {}
    if kind == "xlnet" and _puts_passage_first(tokenizer()):
        notes = {"reads_passage_first": True, "reads_token_types": True}
    elif kind == "funnel" and not answers:  # it has no embeddings for the types, but its attention compares them
        notes["reads_token_types"] = True
    elif answers and _may_read_types(config):
        gives_types = "token_type_ids" in tokenizer().model_input_names
        if gives_types != reads_token_types(config):
            notes["reads_token_types"] = gives_types
    if kind == "longformer":
        notes["attends_to_question"] = True
    if answers and kind in ANSWER_LAYERS and not getattr(config, "auto_map", None):  # its own code may have none
        notes["has_answer_layers"] = True
    config.update(notes)
    if kind == "big_bird":  # transformers changes to this for good at the first window of 704 tokens or fewer
        config.attention_type = "original_full"
    if kind in T5_TYPES and not answers:  # its encoder is a reader by itself, at half the cost
        config.is_encoder_decoder = False


def _puts_passage_first(tokenizer: Any) -> bool:
    """The side of its padding says so, for the run_qa.py of transformers too."""
    return bool(tokenizer.padding_side == "left" and tokenizer.cls_token and tokenizer.sep_token)


def _may_read_types(config: Any) -> bool:
    """Whether it matters if the tokenizer gives token types. BigBird makes its own if it is given none."""
    has_no_table = config.model_type in ("funnel", "gpt2", "gpt_neo", "gptj", "xlnet")
    return has_no_table or (reads_token_types(config) and config.model_type != "big_bird")
