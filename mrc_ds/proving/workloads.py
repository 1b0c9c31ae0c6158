"""What the checks and benchmarks share: the options, random encoders of real shapes, and child processes."""

import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, AutoModel

from mrc_ds.data.windows.tokens import tokenizer_of
from mrc_ds.system import ranks
from mrc_ds.system.files import written_aside
from mrc_ds.system.hub import model_folder
from mrc_ds.training.meter import peak_memory_gib

GPU = ranks.device().type == "cuda"
MODEL = "google-bert/bert-base-chinese"


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    batch: int
    family: str = "bert"
    words: int = 0  # if the real model has more than the tokenizer, the optimizer gets their work too
    inner_width: int = 0  # these two are a decoder's
    key_heads: int = 0

    def config(self, tokenizer: Any) -> Any:
        sizes = {"num_hidden_layers": self.layers, "hidden_size": self.width, "num_attention_heads": self.heads}
        sizes["intermediate_size"] = 4 * self.width if self.family == "bert" else 3 * self.width // 2
        if self.key_heads:
            sizes |= {"intermediate_size": self.inner_width, "num_key_value_heads": self.key_heads}
        sizes["vocab_size"] = max(self.words, len(tokenizer))
        return AutoConfig.for_model(self.family, pad_token_id=tokenizer.pad_token_id, **sizes)

    def flops(self, lengths: np.ndarray) -> np.ndarray:
        """The encoder's work on windows of these lengths, forward and backward."""
        tokens, width = lengths.astype(float), self.width
        if self.family == "bert":
            return self.layers * tokens * (72 * width**2 + 12 * width * tokens)
        if self.key_heads:
            weights = 2 * width**2 * (1 + self.key_heads / self.heads) + 3 * width * self.inner_width
            return self.layers * tokens * (6 * weights + 12 * width * tokens)
        whole = math.ceil(self.layers / 3)  # the other layers read 64 tokens to each side
        keys = whole * tokens + (self.layers - whole) * np.minimum(tokens, 129)
        return tokens * (self.layers * 51 * width**2 + 12 * width * keys)


SHAPES = {
    "tiny": Shape(2, 32, 2, batch=8),
    "small": Shape(12, 384, 12, batch=8),
    "base": Shape(12, 768, 12, batch=24),
    "large": Shape(24, 1024, 16, batch=64),
    "modernbert": Shape(22, 768, 12, batch=24 if GPU else 8, family="modernbert", words=50368),
    "tiny-modernbert": Shape(4, 32, 2, batch=8, family="modernbert", words=50368),
    "multilingual": Shape(12, 768, 12, batch=12, words=119547),
    # Llamas, as transformers gives a Qwen its own kind of tokenizer, whatever the folder holds.
    "decoder": Shape(24, 896, 14, batch=8, family="llama", inner_width=4864, key_heads=2),  # Qwen2.5-0.5B's layers
    "tiny-decoder": Shape(2, 32, 4, batch=8, family="llama", inner_width=64, key_heads=2),
}


@dataclass(frozen=True)
class Options:
    model: Path  # bert-base-chinese
    train: Path
    dev: Path
    scratch: Path
    encoders: Path  # where the random ones are kept
    intervals: int = 5 if GPU else 3  # that are timed
    questions: int | None = None if GPU else 16  # to predict


def local_model(name: str) -> Path:
    """Asks the Hub only if the weights are not here."""
    with suppress(ValueError):  # it is no name of the Hub's
        if not Path(name).exists() and isinstance(cached := try_to_load_from_cache(name, "model.safetensors"), str):
            return Path(cached).parent
    return model_folder(name)


def random_encoder(shape: str, options: Options) -> Path:
    """With the real model's tokenizer, so the windows are the real ones. Speed does not depend on the weights."""
    folder = options.encoders / shape
    if not folder.exists():
        tokenizer = tokenizer_of(options.model)
        torch.manual_seed(0)
        with written_aside(folder) as aside:
            AutoModel.from_config(SHAPES[shape].config(tokenizer)).save_pretrained(aside)
            tokenizer.save_pretrained(aside)
    return folder


def child_environment() -> dict[str, str]:
    """A child imports what this process does, is no rank of its job, and logs nothing to W&B's servers."""
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    mode = "disabled" if os.environ.get("WANDB_MODE") == "disabled" else "offline"
    launched = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    inherited = {name: value for name, value in os.environ.items() if name not in launched}
    return inherited | {"PYTHONPATH": path, "WANDB_MODE": mode, "WANDB_SILENT": "true"}


def in_child(module: str, job: dict[str, Any]) -> dict[str, Any]:
    """Runs a module in a fresh process, so that start-up and peak memory are its own.

    It sees only the card that we use. Given several, the `Trainer` of transformers would spread over them all and
    multiply its batch by their number, so that a step would be far more work than we count.
    """
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] if GPU else ""
    env = child_environment() | {"CUDA_VISIBLE_DEVICES": card}
    command = [sys.executable, "-P", "-m", module, json.dumps(job | {"launched": time.time()}, default=str)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        return {"error": "\n".join(done.stderr.strip().splitlines()[-12:]) or f"status {done.returncode}"}
    result: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return result


def child_job() -> dict[str, Any]:
    job: dict[str, Any] = json.loads(sys.argv[1])
    return job


def peak_memory() -> dict[str, float]:
    """In GiB: allocated and reserved on a GPU, resident on a CPU."""
    reserved = {"reserved_gib": torch.cuda.max_memory_reserved() / 2**30} if GPU else {}
    return {"memory_gib": peak_memory_gib(torch.device("cuda" if GPU else "cpu")), **reserved}


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"
