"""Tiny random encoders with real tokenizers, and batches for them."""

import re
from functools import cache

import numpy as np
import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

from mrc_ds.data.windows.tokens import TextTokenizer, tokenizer_of
from mrc_ds.data.windows.windower import Source, Window
from mrc_ds.modeling.builder import ModelFolder, build_model
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.settings.groups import AnswerSettings, HeadSettings, WindowSettings
from tests.support.files import SAMPLE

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
    "ernie": (WORDPIECE, {"use_task_id": True}),
    "xlm-roberta-xl": (BPE, _ROBERTA),
    "modernbert": (MODERNBERT, {"num_hidden_layers": 4, "local_attention": 8}),
}


@cache
def hub_tokenizer(name):
    return AutoTokenizer.from_pretrained(name)


@cache
def small_tokenizer():
    """The real WordPiece tokenizer with a quarter of its vocabulary, as the embeddings are most of a tiny encoder.

    It keeps the common Chinese characters, all other single ones, and every piece that the sample is cut into.
    """
    whole = hub_tokenizer(WORDPIECE)
    common = bytes(byte for row in range(0xB0, 0xD7) for cell in range(0xA1, 0xFF) for byte in (row, cell))
    sample = " ".join(path.read_text(encoding="utf-8") for path in SAMPLE.glob("*.??.json")).lower()
    wanted = {*common.decode("gb2312"), *whole.backend_tokenizer.encode(sample).tokens, *whole.all_special_tokens}
    pieces = sorted(whole.get_vocab().items(), key=lambda item: item[1])
    kept = [piece for piece, _ in pieces if piece in wanted or re.fullmatch(r"(##)?[^\u4e00-\u9fff]", piece)]
    return type(whole)(vocab={piece: id for id, piece in enumerate(kept)}, do_lower_case=False)


class Encoders:
    def __init__(self, root):
        self.root = root

    @cache  # noqa: B019 (one instance lives for the whole session)
    def __call__(self, kind, *, small=False, **changes):
        name, own = _TYPES[kind]
        folder = self.root / f"{kind}-{len(list(self.root.iterdir()))}"
        tokenizer = small_tokenizer() if small else hub_tokenizer(name)
        tokenizer.save_pretrained(folder)
        shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
        config = AutoConfig.for_model(kind, vocab_size=len(tokenizer), **shape | own | changes)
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
