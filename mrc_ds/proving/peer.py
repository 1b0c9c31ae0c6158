"""One job of a peer, in its own process: the question-answering model of transformers under its `Trainer`.

It trains on our windows in our order, padded to the longest of each batch, and predicts the way `run_qa.py` does.
"""

import json
import os
import time
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from mrc_ds.data.examples import Example
from mrc_ds.data.order import TrainingOrder
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.data.windows.tokens import TextTokenizer
from mrc_ds.data.windows.windower import Window, Windower
from mrc_ds.ops.attention import without_cudnn_attention
from mrc_ds.proving.workloads import GPU, child_job, peak_memory
from mrc_ds.scoring.metrics import Scorer
from mrc_ds.settings.groups import Settings, WindowSettings
from mrc_ds.system.memory import reuse_freed_tensors


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: dict[int, float] = {}

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.times[0] = time.time()

    def on_log(self, _args: Any, state: Any, *_: Any, **__: Any) -> None:
        self.times.setdefault(state.global_step, time.time())  # logging has just waited for the device


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_: Any) -> Any:
        return torch.utils.data.SequentialSampler(self.train_dataset)


def features(window: Window, config: Any) -> dict[str, Any]:
    types = {"token_type_ids": window.types.tolist()} if getattr(config, "type_vocab_size", 0) > 1 else {}
    return {"input_ids": window.ids.tolist(), **types}


def best_answers(
    examples: list[Example], windows: list[Window], starts: np.ndarray, ends: np.ndarray
) -> dict[str, str]:
    """The method of `run_qa.py`: a Python loop over the 20 best starts and ends of each window, then a sort."""
    found: dict[int, list[dict[str, Any]]] = {number: [] for number in range(len(examples))}
    for window, start, end in zip(windows, starts, ends, strict=True):
        passage = range(window.passage_start, window.passage_start + len(window.char_starts))
        offsets = dict(
            zip(passage, zip(window.char_starts.tolist(), window.char_ends.tolist(), strict=True), strict=True)
        )
        for i, j in product(np.argsort(start)[:-21:-1].tolist(), np.argsort(end)[:-21:-1].tolist()):
            if i in offsets and j in offsets and 0 <= j - i < 64:
                found[window.example].append({"span": slice(offsets[i][0], offsets[j][1]), "score": start[i] + end[j]})
    ranked = {number: sorted(spans, key=lambda span: -span["score"])[:20] for number, spans in found.items()}
    return {e.id: e.context[ranked[n][0]["span"]] if ranked[n] else "" for n, e in enumerate(examples)}


def deepspeed_config() -> dict[str, Any]:
    """Our own file, on the same process group."""
    from mrc_ds.training.zero import backend
    from mrc_ds.training.zero.config import config_path

    backend.deepspeed()
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    config: dict[str, Any] = json.loads(config_path("zero1").read_text())
    return config


def main() -> None:
    job = child_job()
    settings = Settings(**job["settings"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model_name_or_path)
    windower = Windower(TextTokenizer.of(tokenizer), settings.part(WindowSettings))
    windows = list(windower.cut(read_files(settings.train_file, Use.TRAIN).examples))
    lengths = np.array([window.tokens for window in windows])
    order = TrainingOrder(lengths, batch_size=settings.batch_size, per_pass=None, ranks=1, seed=settings.seed)
    chosen = [windows[index] for step in range(1, (settings.max_steps or 0) + 1) for index in order.windows(step)]
    arguments = transformers.TrainingArguments(
        settings.output_dir,
        per_device_train_batch_size=settings.batch_size,
        per_device_eval_batch_size=settings.per_device_eval_batch_size,
        max_steps=settings.max_steps,
        learning_rate=settings.peak_rate,
        logging_steps=settings.logging_steps,
        logging_first_step=True,
        logging_nan_inf_filter=False,  # which would wait for the GPU in every step
        optim="adamw_torch_fused",
        fp16=GPU,
        torch_compile=job["compile"],
        deepspeed=deepspeed_config() if job["deepspeed"] else None,
        dataloader_num_workers=2 if GPU else 0,
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    if arguments.train_batch_size != settings.batch_size:
        raise SystemExit(f"The Trainer would spread a batch of {arguments.train_batch_size} over several cards.")
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(
        settings.model_name_or_path, attn_implementation="sdpa"
    )
    clock = Clock()
    rows = [features(w, model.config) | {"start_positions": w.start, "end_positions": w.end} for w in chosen]
    collator = transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8)
    trainer = InOrder(model, arguments, data_collator=collator, train_dataset=rows, callbacks=[clock])
    if not GPU:
        reuse_freed_tensors()  # it helps the peers as it helps us
    with without_cudnn_attention(trainer.args.device):  # its plan for each new shape would flatter us
        trainer.train()
    if job["deepspeed"] and not trainer.is_deepspeed_enabled:
        raise SystemExit("The Trainer did not use DeepSpeed on this device.")
    memory = peak_memory()
    trainer.save_model(str(Path(settings.output_dir) / "model"))

    start = time.time()
    examples = read_files(list(settings.validation_file.values()), Use.VALIDATE).examples[: settings.max_eval_samples]
    windows = list(windower.cut(examples))
    with without_cudnn_attention(trainer.args.device):
        starts, ends = trainer.predict([features(window, model.config) for window in windows]).predictions
    Scorer("cmrc").metrics(examples, best_answers(examples, windows, starts, ends))
    steps = list(clock.times)
    result = {
        "start_up": clock.times[0] - job["launched"],
        "intervals": {step: clock.times[step] - clock.times[before] for before, step in pairwise(steps)},
        "whole": time.time() - job["launched"],
        "predict": time.time() - start,
    }
    print(json.dumps(result | memory))


if __name__ == "__main__":
    main()
