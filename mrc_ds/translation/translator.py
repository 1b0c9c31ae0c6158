"""Translates texts with a transformers model, sentence by sentence, so that nothing is cut off at its limit."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sentencex
import torch

from mrc_ds.ops.attention import without_cudnn_attention
from mrc_ds.system.devices import has_bf16
from mrc_ds.system.errors import UserError, first_line
from mrc_ds.system.hub import model_folder
from mrc_ds.translation.languages import set_direction, word_separator

log = logging.getLogger(__name__)

_SPLIT_AT_ONCE = 5000  # characters: the sentence splitter takes quadratic time
_LONGEST_PIECE = 200  # tokens: these models are trained on sentences, and drop parts of longer inputs


class Translator:
    def __init__(
        self,
        name: str,
        source: str,
        target: str,
        *,
        device: torch.device,
        num_beams: int | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

        folder = model_folder(name)
        self.source, self.target, self.device = source, target, device
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
            model = AutoModelForSeq2SeqLM.from_pretrained(
                folder, trust_remote_code=trust_remote_code, dtype=torch.float32
            )
        except (OSError, ValueError, ImportError) as error:
            raise UserError(f"{name} cannot be loaded as a translation model: {first_line(error)}") from None
        self.direction = set_direction(self.tokenizer, model.config, source, target)
        half = device.type == "cuda" and has_bf16(device)  # T5 overflows in fp16
        self.model = model.to(device, torch.bfloat16 if half else torch.float32).eval()
        self.limit = min(getattr(model.config, "max_position_embeddings", None) or 512, 512)
        self.options: dict[str, Any] = {"do_sample": False, "forced_eos_token_id": None}
        if num_beams:
            self.options["num_beams"] = num_beams
        if self.direction.first_token is not None:
            self.options["forced_bos_token_id"] = self.direction.first_token

    def length(self, piece: str) -> int:
        return len(self.tokenizer(self.direction.prefix + piece, verbose=False).input_ids)

    def pieces(self, text: str) -> list[str]:
        """The text's sentences, split further where one is too long."""
        if len(text) > _SPLIT_AT_ONCE:
            return [piece for half in halves(text) for piece in self.pieces(half)]
        waiting, pieces = sentencex.segment(re.split("[-_]", self.source)[0], text)[::-1], []
        while waiting:
            piece = " ".join(waiting.pop().split())
            if len(piece) > 1 and self.length(piece) > min(self.limit // 2, _LONGEST_PIECE):
                waiting += reversed(halves(piece))
            elif piece:
                pieces.append(piece)
        return pieces

    def batches(self, pieces: Iterable[str], size: int) -> list[list[str]]:
        """Each distinct piece once, longest first, so that a resumed job has the same batches."""
        ordered = sorted(set(pieces), key=lambda piece: (-self.length(piece), piece))
        return [ordered[start : start + size] for start in range(0, len(ordered), size)]

    @torch.no_grad()
    def translate_batch(self, pieces: Sequence[str], retries: int = 2) -> dict[str, str]:
        inputs = self.tokenizer([self.direction.prefix + piece for piece in pieces], padding=True, return_tensors="pt")
        longest = min(3 * inputs.input_ids.shape[1] + 16, self.limit)
        with without_cudnn_attention(self.device):
            outputs = self.model.generate(**inputs.to(self.device), max_length=longest, **self.options)
        texts = self.tokenizer.batch_decode(outputs, skip_special_tokens=True)
        done = {piece: text.strip() for piece, text in zip(pieces, texts, strict=True)}
        ended = (outputs[:, 1:] == self.tokenizer.eos_token_id).any(dim=1).tolist()
        unfinished = {
            piece: halves(piece) for piece, end in zip(pieces, ended, strict=True) if not end and len(piece) > 1
        }
        if unfinished and retries:  # the output reached its limit, so translate the halves
            parts = self.translate_batch([half for both in unfinished.values() for half in both], retries - 1)
            done |= {piece: self.joined(both, parts) for piece, both in unfinished.items()}
        elif unfinished:
            log.warning("The translation of %r does not come to an end, and is cut.", next(iter(unfinished))[:60])
        return done

    def joined(self, pieces: Iterable[str], done: Mapping[str, str]) -> str:
        """A piece that the model drops altogether stays as it was."""
        return word_separator(self.target).join(done[piece] or piece for piece in pieces)

    def translate(self, texts: Iterable[str], batch_size: int = 32) -> dict[str, str]:
        split = {text: self.pieces(text) for text in dict.fromkeys(texts)}
        done: dict[str, str] = {}
        for batch in self.batches((piece for pieces in split.values() for piece in pieces), batch_size):
            done |= self.translate_batch(batch)
        return {text: self.joined(pieces, done) for text, pieces in split.items()}


def halves(text: str) -> tuple[str, str]:
    """Cuts near the middle: after a sentence, else after a comma or the like, else at a space, else anywhere."""
    middle = len(text) // 2
    for pattern in (r"[.?!]\s|[。？！]", r"[,;:]\s|[，；：、،]", r"\s"):
        cuts = [match.end() for match in re.finditer(pattern, text) if abs(match.end() - middle) < len(text) / 3]
        if cuts:
            middle = min(cuts, key=lambda cut: abs(cut - len(text) // 2))
            break
    return text[:middle].strip(), text[middle:].strip()
