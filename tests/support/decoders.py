"""Tiny random decoders, with a byte-level tokenizer that is trained on the sample and has no template."""

from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

from tests.support.files import SAMPLE

VOCABULARY = 1000


@cache
def _definition():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train([str(SAMPLE / "train.en.json")], trainer)
    return tokenizer.to_str()


def tiny_decoder(folder, kind="llama", *, start_token="<s>", auto_class=AutoModel, **changes):
    """Saves one in `folder`, and returns that."""
    backend = Tokenizer.from_str(_definition())
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=start_token, eos_token="</s>").save_pretrained(folder)
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 64, "initializer_range": 0.1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    torch.manual_seed(0)
    model = auto_class.from_config(AutoConfig.for_model(kind, **shape | heads | tokens | changes))
    for parameter in model.parameters():  # so that no bias is 0 and no norm is 1
        parameter.data += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder
