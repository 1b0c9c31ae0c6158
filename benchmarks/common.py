"""What the suites share: the options, random encoders of real shapes, and child processes."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
GPU = torch.cuda.is_available()
# Layers, width and heads.
SHAPES = {"tiny": (2, 32, 2), "small": (12, 384, 12), "base": (12, 768, 12), "large": (24, 1024, 16)}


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
    from transformers import BertConfig, BertModel

    from mrc_ds.data.tokens import tokenizer_of
    from mrc_ds.system.hub import model_folder

    folder = scratch / shape
    if not folder.exists():
        layers, width, heads = SHAPES[shape]
        tokenizer = tokenizer_of(model_folder("google-bert/bert-base-chinese"))
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": heads}
        BertModel(BertConfig(vocab_size=len(tokenizer), num_hidden_layers=layers, **sizes)).save_pretrained(folder)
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
