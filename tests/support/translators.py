"""Tiny random translation models of each family, with their real tokenizer classes."""

import json

import sentencepiece
import torch
import transformers

from mrc_ds.translation import carried_labels
from tests.support.files import SAMPLE, read_json

_SHAPE = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
_SHAPE |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "max_position_embeddings": 48, "init_std": 0.5}


def make_translator(folder, family):
    folder.mkdir(parents=True)
    texts = [a["paragraphs"][0]["context"] for x in ("zh", "en") for a in read_json(SAMPLE / f"train.{x}.json")["data"]]
    options = {"vocab_size": 700, "hard_vocab_limit": False, "character_coverage": 1.0, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts), model_prefix=folder / "sp", **options)
    spm = str(folder / "sp.model")
    processor = sentencepiece.SentencePieceProcessor(spm)
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *(processor.id_to_piece(n) for n in range(3, len(processor)))]
    pieces += {"marian": [">>eng<<", ">>jpn<<"], "madlad": ["<2en>", "<2ja>", "<2zh>", "<2zh_Hant>"]}.get(family, [])
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    (folder / "v.json").write_text(json.dumps(vocabulary))
    if family == "marian":
        tokenizer = transformers.MarianTokenizer(spm, spm, str(folder / "v.json"), source_lang="zh", target_lang="mul")
    elif family == "m2m100":
        tokenizer = transformers.M2M100Tokenizer(str(folder / "v.json"), spm)
    elif family == "nllb":
        tokenizer = transformers.NllbTokenizer(vocab=vocabulary, merges=[])
    else:
        scored = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", *pieces[4:])]
        tokenizer = transformers.T5Tokenizer(vocab=scored, extra_ids=0)
    ids = {"vocab_size": max(tokenizer.get_vocab().values()) + 120, "pad_token_id": tokenizer.pad_token_id}
    ids |= {"eos_token_id": tokenizer.eos_token_id}
    if family == "madlad":
        config = transformers.T5Config(
            d_model=16, d_ff=16, d_kv=8, num_layers=1, num_heads=2, decoder_start_token_id=0, **ids
        )
    else:
        kind = transformers.MarianConfig if family == "marian" else transformers.M2M100Config
        ids["vocab_size"] -= 119 * (family == "marian")
        config = kind(**_SHAPE, **ids, decoder_start_token_id=1 if family == "marian" else 2)
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    # Random weights would ramble on, in tokens that the tokenizer lacks.
    model.generation_config.exponential_decay_length_penalty = (4, 3.0)
    model.generation_config.suppress_tokens = (
        list(range(len(pieces), ids["vocab_size"])) if family == "madlad" else None
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def trust_any_alignment(patch=setattr):
    """A random translator writes nonsense, and a random encoder aligns it. This lets every label count as sure."""
    best_span = carried_labels.best_span
    patch(carried_labels.Alignment, "likeness", lambda _: 1.0)
    patch(carried_labels, "best_span", lambda *given: (best_span(*given)[0], 1.0))
