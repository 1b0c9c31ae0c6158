"""A tiny random model of any type in transformers, from its default configuration, with a tiny real tokenizer."""

import inspect
import re
import string

import torch
from transformers import AutoModelForQuestionAnswering, BertTokenizer, RobertaTokenizer, XLNetTokenizer
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

_SIZES = {
    r"vocab_size": 200,
    r"hidden_size|d_model|n_embd|dim|emb_dim|(in|out)put_embedding_size|embedding_size|word_embed_proj_dim": 48,
    r".*intermediate_size|.*ffn_dim|d_ff|d_inner|hidden_dim|ffn_hidden_size": 32,
    r"num_hidden_layers|n_layers?|num_layers|(en|de)coder_layers|num_decoder_layers": 2,
    r"num_attention_heads|n_heads?|num_heads|(en|de)coder_attention_heads|num_key_value_heads": 4,
    r"head_dim|d_kv|d_head|rotary_dim|attention_window|linear_(key|value)_head_dim": 12,
    r"num_experts|num_local_experts|linear_num_(key|value)_heads": 4,
    r"num_experts_per_tok": 2,
    r"initializer_range|init_std": 0.1,
}
_OWN = {
    "funnel": {"block_sizes": [1, 1]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "mobilebert": {"embedding_size": 16, "intra_bottleneck_size": 16},
    "xmod": {"default_language": "en_XX"},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "luke": {"entity_vocab_size": 4},
    "markuplm": {"max_depth": 2},
    "roc_bert": {"shape_vocab_size": 4, "pronunciation_vocab_size": 4},
    "opt": {"word_embed_proj_dim": 24},
}
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_NAMES = dict(zip(["cls_token", "pad_token", "sep_token", "unk_token", "mask_token"], _SPECIAL, strict=True))
_LETTERS = list(string.ascii_letters + string.digits + ".,?")


def tiny_tokenizer(style, **options):
    """By letters. `bert` gives token types, `roberta` has two separators and gives none, and `xlnet` pads left."""
    if style == "xlnet":
        return XLNetTokenizer(vocab=[(piece, -1.0) for piece in [*_SPECIAL, "▁", *_LETTERS]], unk_id=3, **_NAMES)
    pieces = [*_SPECIAL, *_LETTERS, *([f"##{letter}" for letter in _LETTERS] if style == "bert" else ["Ġ", "Ċ"])]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    if style == "bert":
        return BertTokenizer(vocab=vocabulary, **_NAMES | options)
    return RobertaTokenizer(vocab=vocabulary, merges=[], **_NAMES | options)


def tiny_config(kind, **changes):
    config_class = CONFIG_MAPPING[kind]
    known = inspect.signature(config_class.__init__).parameters
    sizes = {name: size for pattern, size in _SIZES.items() for name in known if re.fullmatch(pattern, name)}
    tokens = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "sep_token_id": 2, "pad_index": 1}
    tokens |= {"decoder_start_token_id": 2} if "is_encoder_decoder" in known else {}
    given = sizes | {name: id for name, id in tokens.items() if name in known or name.startswith("decoder")}
    return config_class(**given | _OWN.get(kind, {}) | changes)


def tiny_model(folder, kind, tokenizer, auto_class=AutoModelForQuestionAnswering, **changes):
    """Saves it in `folder` with the tokenizer, and returns the model."""
    torch.manual_seed(0)
    model = auto_class.from_config(tiny_config(kind, **changes)).eval()
    for parameter in model.parameters():  # so that no bias is 0 and no norm is 1
        parameter.data += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model
