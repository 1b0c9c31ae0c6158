"""A chat model or a T5 that runs here, on all ranks. It always takes the likeliest token."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from mrc_ds.language_models.contract import LanguageModel, Prompt, Reply
from mrc_ds.ops.attention import without_cudnn_attention
from mrc_ds.system import memory, ranks
from mrc_ds.system.devices import advising_on_memory, has_bf16
from mrc_ds.system.errors import UserError, first_line
from mrc_ds.system.hub import shared_model_folder
from mrc_ds.system.journal import work_through


class LocalModel(LanguageModel):
    def __init__(self, name: str, revision: str | None, batch_size: int, trust_remote_code: bool) -> None:
        from transformers import AutoConfig, AutoTokenizer

        super().__init__(name, revision)
        self._folder, self._batch_size, self._trust = shared_model_folder(name, revision), batch_size, trust_remote_code
        self.is_chat = not self._loaded(AutoConfig).is_encoder_decoder
        self._tokenizer = self._loaded(AutoTokenizer, padding_side="left" if self.is_chat else "right")
        if self.is_chat and not self._tokenizer.chat_template:
            raise UserError(f"{name} is neither a chat model nor a T5, so it cannot be told what to write.")
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token

    def _loaded(self, kind: Any, **options: Any) -> Any:
        try:
            return kind.from_pretrained(self._folder, trust_remote_code=self._trust, **options)
        except Exception as error:  # for a damaged file, safetensors, torch and the tokenizers share no other base
            raise UserError(f"{self.name} cannot be loaded as a language model: {first_line(error)}") from None

    @cached_property
    def _model(self) -> Any:
        from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

        device = ranks.device()
        dtype = torch.bfloat16 if device.type == "cuda" and has_bf16(device) else torch.float32  # T5 overflows in fp16
        kind = AutoModelForCausalLM if self.is_chat else AutoModelForSeq2SeqLM
        return self._loaded(kind, dtype=dtype).to(device).eval()

    def release(self) -> None:
        vars(self).pop("_model", None)
        memory.release()

    def replies(self, prompts: Sequence[Prompt], journal: Path, doing: str) -> list[Reply]:
        keyed = self.keyed(prompts)
        keys = sorted(keyed, key=lambda key: (-sum(map(len, keyed[key].turns)), key))
        batches = [keys[first : first + self._batch_size] for first in range(0, len(keys), self._batch_size)]

        def work(some: list[str]) -> dict[str, Reply]:
            return dict(zip(some, self._write([keyed[key] for key in some]), strict=True))

        with advising_on_memory(doing):
            done = work_through(batches, work, journal, doing, "requests")
        return ranks.on_main(lambda: self.stored(prompts, done))

    def _text(self, prompt: Prompt) -> str:
        """Text that spells one of the model's special tokens is broken up, so that it cannot end its turn."""
        turns = list(prompt.turns)
        for token in self._tokenizer.added_tokens_decoder.values():
            if len(spelt := token.content.strip()) > 1:
                turns = [turn.replace(spelt, f"{spelt[0]} {spelt[1:]}") for turn in turns]
        if not self.is_chat:
            return turns[-1]
        # Some templates have no place for a system's message.
        messages = prompt._replace(turns=(f"{prompt.instruction}\n\n{turns[0]}", *turns[1:])).messages()[1:]
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
        return str(self._tokenizer.apply_chat_template(messages, **options))

    @torch.no_grad()
    def _write(self, prompts: Sequence[Prompt]) -> list[Reply]:
        tokenizer, model = self._tokenizer, self._model
        texts = list(map(self._text, prompts))
        inputs = tokenizer(texts, padding=True, add_special_tokens=not self.is_chat, return_tensors="pt")
        options = {"max_new_tokens": max(own.most_tokens for own in prompts), "pad_token_id": tokenizer.pad_token_id}
        with without_cudnn_attention(model.device):
            ids, mask = inputs.input_ids.to(model.device), inputs.attention_mask.to(model.device)
            written = model.generate(ids, attention_mask=mask, do_sample=False, num_beams=1, **options).cpu()
        written = written[:, ids.shape[1] if self.is_chat else 1 :]
        ended = torch.isin(written, torch.tensor(model.generation_config.eos_token_id or tokenizer.eos_token_id))
        return list(map(Reply.of, tokenizer.batch_decode(written, skip_special_tokens=True), ended.any(1).tolist()))
