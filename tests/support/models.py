"""Tiny random encoders with real tokenizers, and batches for them."""

from functools import cache

import numpy as np
import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

from mrc_ds.data.windows.tokens import TextTokenizer, tokenizer_of
from mrc_ds.data.windows.windower import Source, Window
from mrc_ds.modeling.builder import ModelFolder, build_model
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.settings.groups import AnswerSettings, HeadSettings, WindowSettings

WORDPIECE, BPE, SENTENCEPIECE = (
    "google-bert/bert-base-chinese",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
)
MODERNBERT = "answerdotai/ModernBERT-base"
_ROBERTA = {"max_position_embeddings": 514, "type_vocab_size": 1, "pad_token_id": 1}
_TYPES = {
    "bert": (WORDPIECE, {}),
    "roberta": (BPE, _ROBERTA),
    "xlm-roberta": (SENTENCEPIECE, _ROBERTA | {"hidden_size": 8}),
    "electra": (WORDPIECE, {"embedding_size": 16}),
    "albert": (WORDPIECE, {"embedding_size": 16}),
    "deberta-v2": (WORDPIECE, {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16}),
    "distilbert": (WORDPIECE, {"hidden_dim": 64}),
    "xlm-roberta-xl": (BPE, _ROBERTA),
    "modernbert": (MODERNBERT, {"num_hidden_layers": 4, "local_attention": 8}),
}


@cache
def hub_tokenizer(name):
    return AutoTokenizer.from_pretrained(name)


class Encoders:
    def __init__(self, root):
        self.root = root

    @cache  # noqa: B019 (one instance lives for the whole session)
    def __call__(self, kind, **changes):
        name, own = _TYPES[kind]
        folder = self.root / f"{kind}-{len(list(self.root.iterdir()))}"
        hub_tokenizer(name).save_pretrained(folder)
        shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
        config = AutoConfig.for_model(kind, vocab_size=len(hub_tokenizer(name)), **shape | own | changes)
        torch.manual_seed(0)
        model = AutoModel.from_config(config)
        for parameter in model.parameters():  # so that no bias is 0 and no norm is 1
            parameter.data += 0.02 * torch.randn_like(parameter)
        model.save_pretrained(folder)
        return folder

    @cache  # noqa: B019
    def tokenizer(self, kind):
        return TextTokenizer.of(tokenizer_of(self(kind)))


def model_from(folder, head="span", *, languages=(), yes_no=False, fused=False, packed=True, **settings):
    spec = ModelSpec(HeadSettings(head=head, **settings), WindowSettings(), AnswerSettings(), languages, yes_no=yes_no)
    return build_model(ModelFolder.open(folder), spec, fused=fused, packed=packed, dropout=0.0)[0]


def random_window(rng, length, languages=()):
    """With random segments and labels, and a source of its own length in each language."""

    def tokens(count):
        return rng.integers(5, 1000, count).astype(np.int32), (np.arange(count) > count // 3).astype(np.int8)

    cuts = rng.choice(np.arange(2, length), size=min(4, length - 2), replace=False)
    start, end = sorted(rng.integers(0, length, 2).tolist())
    sources = tuple(Source(language, *tokens(int(rng.integers(3, 15)))) for language in languages)
    return Window(0, *tokens(length), np.array([0, 1, *sorted(cuts), length]), start=start, end=end, sources=sources)


def randomised(module, scale=0.3):
    torch.manual_seed(1)
    for parameter in module.parameters():
        parameter.data = scale * torch.randn_like(parameter)
    return module


def gradients(loss, tensors):
    found = torch.autograd.grad(loss, tensors, allow_unused=True)
    return [torch.zeros_like(tensor) if grad is None else grad for grad, tensor in zip(found, tensors, strict=True)]
