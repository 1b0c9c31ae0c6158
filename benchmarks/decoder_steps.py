"""python -m benchmarks.decoder_steps RACE: the time and peak memory of a decoder's training step, on SQuAD.

Each contender lives in a process of its own, so that its peak memory is its own. They take turns on each batch, so that
whatever else the machine does slows them alike.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import MODEL_FOR_QUESTION_ANSWERING_MAPPING

from mrc_ds.data.examples import Kind
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.data.windows.tokens import TextTokenizer
from mrc_ds.data.windows.windower import Window, Windower
from mrc_ds.modeling.builder import DTYPES, ModelFolder, build_model
from mrc_ds.ops.attention import without_cudnn_attention
from mrc_ds.proving.workloads import GPU, local_model, peak_memory, spread
from mrc_ds.runs.tables import table
from mrc_ds.settings.groups import Settings, WindowSettings
from mrc_ds.system import ranks
from mrc_ds.system.memory import release, reuse_freed_tensors
from mrc_ds.training.objective import Objective
from mrc_ds.training.plan import spec_for
from mrc_ds.training.techniques.lookup import techniques_for
from mrc_ds.training.techniques.lora import LoRASettings
from mrc_ds.training.zero.config import load_zero
from mrc_ds.training.zero.engine import Engine, sharding

Step = Callable[[list[Window]], float]  # trains on a batch, and gives its loss
WARM_UP = 2  # steps. Adam's state comes with the first


def ours(start: ModelFolder, settings: Settings) -> Step:
    """The engine of a real run, under DeepSpeed."""
    ranks.join()
    spec, zero, techniques = spec_for(settings, None), load_zero(settings), techniques_for(settings)
    changes = [technique.change_model for technique in techniques]
    model, _ = build_model(start, spec, fused=True, changes=changes, place=sharding(zero, spec.precision))
    engine = Engine(Objective(model, techniques), zero, settings, steps=1000, passes=1)
    return lambda windows: engine.step([engine.objective.pack(windows)], len(windows))["loss"].item()


def theirs(start: ModelFolder, settings: Settings) -> Step:
    """The question-answering model of transformers in a bare loop, padded to each batch's longest window."""
    device, half = ranks.device(), DTYPES[settings.precision or "fp32"]
    rank = settings.part(LoRASettings).lora_rank
    stored = half if rank else torch.float32  # only weights that train need fp32
    reader = MODEL_FOR_QUESTION_ANSWERING_MAPPING[type(start.config)]
    renames = {r"^model\.": f"{reader.base_model_prefix}."}  # without this, Llama's class finds none of its weights
    model = reader.from_pretrained(start.path, config=start.config, dtype=stored, key_mapping=renames)
    model.config.use_cache = False
    if rank:
        import peft

        layers = [name for name, module in model.base_model.named_modules() if isinstance(module, torch.nn.Linear)]
        config = peft.LoraConfig(task_type="QUESTION_ANS", r=rank, lora_alpha=2 * rank, target_modules=layers)
        model = peft.get_peft_model(model, config)
    trained = [parameter for parameter in model.to(device).train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-6, weight_decay=0, fused=True)

    def step(windows: list[Window]) -> float:
        rows = [torch.from_numpy(window.ids).long() for window in windows]
        inputs = {
            "input_ids": torch.nn.utils.rnn.pad_sequence(rows, batch_first=True),
            "attention_mask": torch.nn.utils.rnn.pad_sequence(list(map(torch.ones_like, rows)), batch_first=True),
            "start_positions": torch.tensor([window.start for window in windows]),
            "end_positions": torch.tensor([window.end for window in windows]),
        }
        with without_cudnn_attention(device):
            with torch.autocast(device.type, half, enabled=GPU):
                loss = model(**{name: value.to(device) for name, value in inputs.items()}).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return step


_SPAN, _LORA = {"head": "span"}, {"lora_rank": 16}
# The first of each race is the one to which the others are held.
RACES: dict[str, dict[str, tuple[Callable[[ModelFolder, Settings], Step], dict[str, Any]]]] = {
    "packed": {"transformers": (theirs, _SPAN), "ours": (ours, _SPAN)},
    "lora": {"peft": (theirs, _SPAN | _LORA), "ours": (ours, _SPAN | _LORA)},
}
_in_this_process: list[Step] = []


def _begin(race: str, name: str, model: Path) -> None:
    reuse_freed_tensors()  # as our commands do. It helps the peers as it helps us
    contender, own = RACES[race][name]
    settings = Settings(model_name_or_path=str(model), precision="bf16" if GPU else "fp32", **own)
    _in_this_process.append(contender(ModelFolder.open(model).to_train(settings), settings))
    release()


def _step(windows: list[Window]) -> tuple[float, float]:
    """Seconds on the clock, and of the processor."""
    wall, processor = time.perf_counter(), time.process_time()
    if not np.isfinite(_in_this_process[0](windows)):
        raise RuntimeError("The loss is not finite, so the step may have been skipped.")
    return time.perf_counter() - wall, time.process_time() - processor


def draw_batches(given: argparse.Namespace, model: Path) -> list[list[Window]]:
    """Of windows that hold their answer."""
    tokenizer = TextTokenizer.of(ModelFolder.open(model).to_train(Settings()).tokenizer())
    windower = Windower(tokenizer, WindowSettings(max_seq_length=given.length, doc_stride=given.length // 4))
    windows = [w for w in windower.cut(read_files([given.train], Use.TRAIN).examples) if w.kind == Kind.SPAN]
    draws = np.random.default_rng(0).choice(len(windows), (WARM_UP + given.steps, given.batch), replace=False)
    return [[windows[number] for number in row] for row in draws]


def run_race(race: str, model: Path, batches: list[list[Window]]) -> str:
    with ExitStack() as stack:
        spawning = multiprocessing.get_context("spawn")
        homes = {name: stack.enter_context(ProcessPoolExecutor(1, spawning)) for name in RACES[race]}
        for begun in [home.submit(_begin, race, name, model) for name, home in homes.items()]:
            begun.result()
        turns = [[home.submit(_step, windows).result() for home in homes.values()] for windows in batches]
        peaks = [home.submit(peak_memory).result()["memory_gib"] for home in homes.values()]
    seconds = np.array(turns[WARM_UP:])  # [steps, contenders, clock and processor]
    gains = seconds[:, :1] / seconds
    rows = [
        [
            name,
            f"{statistics.median(seconds[:, number, 0]):.3g}",
            *(spread(gains[:, number, kind].round(2).tolist()) for kind in (0, 1)),
            f"{peaks[number]:.2f}",
        ]
        for number, name in enumerate(homes)
    ]
    return table(["", "seconds a step", "speed", "speed by processor time", "peak GiB"], rows)


def main() -> None:
    squad = Path(__file__).resolve().parents[2] / "shared/data/squad/train-v2.0.cut.json.gz"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("race", choices=RACES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama, Mistral or Qwen")
    parser.add_argument("--train", type=Path, default=squad, help="SQuAD's training set")
    parser.add_argument("--length", type=int, default=512, help="of a window. A quarter of it overlaps")
    parser.add_argument("--batch", type=int, default=8, help="windows in a step")
    parser.add_argument("--steps", type=int, default=50 if GPU else 4, help=f"timed, after {WARM_UP} to warm up")
    given = parser.parse_args()
    if not given.train.exists():
        parser.error("pass --train; `mrc-ds download squad` fetches it")
    model = local_model(given.model)
    batches = draw_batches(given, model)
    lengths = np.array([[window.tokens for window in windows] for windows in batches[WARM_UP:]])
    device = torch.cuda.get_device_name() if GPU else f"CPU, {torch.get_num_threads()} threads"
    padding = 1 - lengths.mean() / lengths.max(axis=1).mean()
    print(f"{device}; windows of {lengths.mean():.0f} tokens, so {padding:.0%} of a padded batch is padding.")
    print(run_race(given.race, model, batches))


if __name__ == "__main__":
    main()
