"""Translates texts with a transformers model, sentence by sentence, so that nothing is cut off at its limit."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from mrc_ds.data.sentences import halves, sentences
from mrc_ds.ops.attention import without_cudnn_attention
from mrc_ds.system.devices import has_bf16
from mrc_ds.system.errors import Failure, UserError, first_line
from mrc_ds.system.hub import model_folder
from mrc_ds.translation.languages import set_direction, word_separator

log = logging.getLogger(__name__)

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
            model, loading = AutoModelForSeq2SeqLM.from_pretrained(
                folder, trust_remote_code=trust_remote_code, dtype=torch.float32, output_loading_info=True
            )
        except Exception as error:  # for a damaged file, safetensors, torch and the tokenizers share no other base
            raise UserError(
                f"{name} cannot be loaded as a translation model: {first_line(error).rstrip('.')}. "
                "If a file of it is damaged or cut short, copy or download it again."
            ) from None
        learned = {key for key, parameter in model.named_parameters() if parameter.requires_grad}
        if missing := sorted(learned.intersection(loading["missing_keys"])):  # transformers fills them at random
            raise UserError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}, so cannot translate.")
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
        waiting, pieces = sentences(text, self.source)[::-1], []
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
        with without_cudnn_attention(self.device), self._requiring_finite_logits():
            outputs = self.model.generate(**inputs.to(self.device), max_length=longest, **self.options)
        texts = self.tokenizer.batch_decode(outputs, skip_special_tokens=True)
        done = {piece: self.direction.without_tags(text) for piece, text in zip(pieces, texts, strict=True)}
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

    @contextmanager
    def _requiring_finite_logits(self) -> Iterator[None]:
        """Decoding would choose some token even from NaN. The checks are read afterwards, so the GPU need not wait."""
        checks: list[torch.Tensor] = []
        layer = self.model.get_output_embeddings()
        with layer.register_forward_hook(lambda _, __, logits: checks.append(logits.isfinite().all())):
            yield
        if not torch.stack(checks).all():
            raise Failure("The translation model's logits are not finite. If its files are damaged, download it again.")

    def joined(self, pieces: Iterable[str], done: Mapping[str, str]) -> str:
        """A piece that the model drops altogether stays as it was. An earlier release's journal may hold tags."""
        return word_separator(self.target).join(self.direction.without_tags(done[piece]) or piece for piece in pieces)

    def translate(self, texts: Iterable[str], batch_size: int = 32) -> dict[str, str]:
        split = {text: self.pieces(text) for text in dict.fromkeys(texts)}
        done: dict[str, str] = {}
        for batch in self.batches((piece for pieces in split.values() for piece in pieces), batch_size):
            done |= self.translate_batch(batch)
        return {text: self.joined(pieces, done) for text, pieces in split.items()}
