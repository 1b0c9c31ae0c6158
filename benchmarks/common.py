"""What the suites share: the options, random encoders of real shapes, and child processes."""

import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

ROOT = Path(__file__).resolve().parent.parent
GPU = torch.cuda.is_available()


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    batch: int
    family: str = "bert"

    def config(self, tokenizer: Any) -> Any:
        from transformers import AutoConfig

        sizes = {"num_hidden_layers": self.layers, "hidden_size": self.width, "num_attention_heads": self.heads}
        if self.family == "bert":
            return AutoConfig.for_model("bert", vocab_size=len(tokenizer), intermediate_size=4 * self.width, **sizes)
        # Its vocabulary keeps its own size, so that the optimizer has the real model's work.
        inner, padding = 3 * self.width // 2, tokenizer.pad_token_id
        return AutoConfig.for_model(self.family, intermediate_size=inner, pad_token_id=padding, **sizes)

    def flops(self, lengths: np.ndarray) -> np.ndarray:
        """The encoder's work on windows of these lengths, forward and backward."""
        tokens, width = lengths.astype(float), self.width
        if self.family == "bert":
            return self.layers * tokens * (72 * width**2 + 12 * width * tokens)
        whole = math.ceil(self.layers / 3)  # the other layers read 64 tokens to each side
        keys = whole * tokens + (self.layers - whole) * np.minimum(tokens, 129)
        return tokens * (self.layers * 51 * width**2 + 12 * width * keys)


SHAPES = {
    "tiny": Shape(2, 32, 2, batch=8),
    "small": Shape(12, 384, 12, batch=8),
    "base": Shape(12, 768, 12, batch=24),
    "large": Shape(24, 1024, 16, batch=64),
    "modernbert": Shape(22, 768, 12, batch=24 if GPU else 8, family="modernbert"),
}


@dataclass(frozen=True)
class Options:
    train: Path
    dev: Path
    scratch: Path
    shapes: Sequence[str]
    contenders: Sequence[str]
    intervals: int
    questions: int | None
    peak_tflops: float | None


def random_encoder(shape: str, scratch: Path) -> Path:
    """With the tokenizer of bert-base-chinese, so the windows are the real ones. Speed does not depend on weights."""
    from transformers import AutoModel

    from mrc_ds.data.tokens import tokenizer_of
    from mrc_ds.system.hub import model_folder

    folder = scratch / shape
    if not folder.exists():
        tokenizer = tokenizer_of(model_folder("google-bert/bert-base-chinese"))
        AutoModel.from_config(SHAPES[shape].config(tokenizer)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return folder


def in_child(module: str, job: dict[str, Any]) -> dict[str, Any]:
    """Runs `benchmarks.MODULE` in a fresh process, so that start-up and peak memory are its own."""
    payload = json.dumps(job | {"launched": time.time()}, default=str)
    env = os.environ | {"WANDB_MODE": "offline", "WANDB_SILENT": "true"}
    command = [sys.executable, "-m", f"benchmarks.{module}", payload]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        return {"error": "\n".join(done.stderr.strip().splitlines()[-12:])}
    result: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return result


def child_job() -> dict[str, Any]:
    job: dict[str, Any] = json.loads(sys.argv[1])
    return job


def peak_memory() -> dict[str, float]:
    """In GiB: allocated and reserved on a GPU, resident on a CPU."""
    from mrc_ds.training.meter import peak_memory_gib

    reserved = {"reserved_gib": torch.cuda.max_memory_reserved() / 2**30} if GPU else {}
    return {"memory_gib": peak_memory_gib(torch.device("cuda" if GPU else "cpu")), **reserved}


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"
