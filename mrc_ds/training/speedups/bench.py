"""The child process of a trial. It holds each fast path to the plain twins on the job's own passes, and times it."""

import math
import os
import pickle
import signal
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter as clock
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mrc_ds.data.buckets import Ladder
from mrc_ds.data.windows.windower import Window
from mrc_ds.encoders.layers import keep_layers
from mrc_ds.modeling.builder import DTYPES, ModelFolder, build_model, empty_encoder, moving_to
from mrc_ds.modeling.model import Model
from mrc_ds.ops import attention, checks, pooling, switches
from mrc_ds.runs.folder import append_row
from mrc_ds.system import memory
from mrc_ds.system.errors import first_line
from mrc_ds.training.objective import Objective
from mrc_ds.training.speedups import compiler, fast_paths
from mrc_ds.training.speedups.fast_paths import SELF_CHECKING, FastPath
from mrc_ds.training.speedups.graphs import Replays
from mrc_ds.training.speedups.trial import Finding, Trial

# A path may stray from the twins in fp32 by so many times as much as the twins do in the run's own precision,
# and besides by this share of a value's norm.
TIMES_THE_ROUNDING = 5
TOLERANCES = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
LEAST_GAIN = 1.03  # of a path that takes time to set up
MOST_LOSS = 0.9  # of the others, whose gain may show only once graphs have taken the host's time away
_WINDOWS_AT_ONCE = 4  # for the twins, which need more memory
_FIRST_LAYERS = 3
_MOST_WEIGHTS = 2e9  # of a model that is tried whole. Reading a larger one would use up the trial's time
_ROUNDS = 3

Pass = Callable[[], Tensor]  # gives the summed loss, ready for backward


class Cost(NamedTuple):
    seconds: float | None  # of a pass. None if the memory ran out
    setup: float = 0.0
    memory: float = math.inf


def free_bytes(device: torch.device) -> float:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else math.inf


def peak_bytes(device: torch.device) -> float:
    """Since the last call. A pool of graphs counts whole, as nothing else can use it."""
    if device.type != "cuda":
        return 0
    memory.release()
    peak = max(torch.cuda.max_memory_allocated(device), torch.cuda.memory_reserved(device))
    torch.cuda.reset_peak_memory_stats(device)
    return peak


def _folder(trial: Trial) -> ModelFolder:
    """The twins run in fp32. Where the whole model is too large for that, its first layers stand for it."""
    folder = ModelFolder.open(trial.model_folder, trial.trust_remote_code).to_train(trial.encoder)
    weights = sum(weight.numel() for weight in empty_encoder(folder, trial.spec, packed=trial.packed)[0].parameters())
    room = free_bytes(trial.device) / 2  # the other half is for the activations
    too_large = trial.sharded or weights > min(room / 4, _MOST_WEIGHTS)
    if too_large and folder.config.num_hidden_layers > _FIRST_LAYERS:
        keep_layers(folder.config, range(_FIRST_LAYERS))
    return folder


def _model(folder: ModelFolder, trial: Trial) -> Model:
    """In fp32, with weights that the run's precision holds exactly."""
    torch.manual_seed(0)
    changes = [technique.change_model for technique in trial.techniques]
    model, _ = build_model(
        folder,
        trial.spec,
        fused=True,
        packed=trial.packed,
        dropout=trial.dropout,
        changes=changes,
        place=moving_to(trial.device, torch.float32),  # the rank that waits for us has a copy on the host already
    )
    model.to(trial.device)
    for name, parameter in model.named_parameters():
        for weight in (slot.of(parameter.data) for slot in model.layout[name] if len(slot.shape) > 1):
            if not weight.any():  # a matrix that starts at zero would hide whatever comes before it
                weight.normal_(std=0.02)
        parameter.data = parameter.data.to(DTYPES[trial.spec.precision]).float()
    if trial.checkpointing:
        fast_paths.checkpoint_layers(model)
    return model


def _attention_cases(model: Model, config: Any) -> list[tuple[int, int, int | None]]:
    """The number of heads, their width and the reach of each kind of attention that the model may call."""
    encoder, cases = model.encoder, list[tuple[int, int, int | None]]()
    if encoder.packed:
        cases += [(encoder.heads, encoder.head_width, reach) for reach in (None, 64)]
    if model.head_class.reads_segments:  # ESP divides the model's width among as many heads as the encoder has
        cases.append((config.num_attention_heads, encoder.width // config.num_attention_heads, None))
    if model.head_class.reads_translations:
        cases.append((1, encoder.width, None))
    return list(dict.fromkeys(cases))


def _telling_passes(sample: Sequence[list[Window]], ladder: Ladder) -> tuple[list[list[Window]], Ladder]:
    """Two of the commonest bucket with the largest between them, and the ladder cut down to what they need."""
    by_bucket = defaultdict(list)
    for windows in filter(None, sample):
        by_bucket[ladder.pieces(windows)[0].bucket].append(windows)
    bucket, common = max(by_bucket.items(), key=lambda item: len(item[1]))
    largest = max(sample, key=lambda windows: sum(window.tokens for window in windows))
    return [common[0], largest, common[-1]], replace(ladder, buckets=tuple(dict.fromkeys([bucket, ladder.buckets[-1]])))


class Bench:
    def __init__(self, trial: Trial) -> None:
        self.device, self.dtype = trial.device, DTYPES[trial.spec.precision]
        free, folder = free_bytes(self.device), _folder(trial)
        self.model = model = _model(folder, trial)
        self.objective = Objective(model, trial.techniques)
        self.attention_cases = _attention_cases(model, folder.config)
        whole = fast_paths.ladder_for(self.objective, trial.sample, trial.most_tokens)
        self.passes, self.ladder = _telling_passes(trial.sample, whole)
        self.share_captured = len(self.ladder.buckets) / len(whole.buckets)
        self.names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        self.scale = 1 / max(map(len, self.passes))

        self.exact = self._by_twins()
        model.to(self.dtype)
        rounding = self._rounding()
        norms = torch.stack([value.norm() for value in self.exact])
        norms[1:] += 1e-3 * norms[1:].norm()  # a gradient that is 0 but for rounding has no scale of its own
        self.allowed = TIMES_THE_ROUNDING * rounding + TOLERANCES[self.dtype] * norms

        # A run has no `exact`. It has ZeRO's fp32 weights, gradients and Adam's state, and copies of the gradients.
        weights = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        self.room = 0.9 * free + weights * (4 - 16 / trial.ranks_sharing_state - 2 * self.dtype.itemsize)

    def _rounding(self) -> Tensor:
        """How far the twins stray in the run's precision. In fp16 this first settles the loss scale."""
        if self.dtype != torch.float16:
            errors = self._errors(self.exact if self.dtype == torch.float32 else self._by_twins())
        else:
            largest = max(float(gradient.abs().max()) for gradient in self.exact[1:])
            for factor in (1, 1 / 16, 1 / 256):
                self.scale = factor * min(4096 / max(map(len, self.passes)), 4096 / max(largest, 1e-9))
                if (errors := self._errors(self._by_twins())).isfinite().all():
                    break
            self.scale /= 2  # so that a path does not overflow where the twins nearly did
        if not errors.isfinite().all():
            raise SystemExit("even the twins' gradients are not finite")
        return errors

    def _gradients(self, loss: Tensor) -> Sequence[Tensor]:
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        return torch.autograd.grad(loss * self.scale, parameters, materialize_grads=True)

    def _totals(self, passes: Sequence[Pass]) -> list[Tensor]:
        """The loss of each of the passes, then each parameter's gradient over them all, in fp32."""
        losses, totals = [], list[Tensor]()
        for run in passes:
            gradients = self._gradients(loss := run())
            losses.append(loss.detach())
            totals = totals or [torch.zeros_like(gradient, dtype=torch.float32) for gradient in gradients]
            for total, gradient in zip(totals, gradients, strict=True):
                total.add_(gradient, alpha=1 / self.scale)
        return [torch.stack(losses), *totals]

    def _eager(self, windows: Sequence[Window]) -> Pass:
        batch = self.objective.pack(windows).pinned(self.device)
        return lambda: self.objective.losses(batch.to(self.device))["loss"]

    def _by_twins(self) -> list[Tensor]:
        """Windows do not depend on each other, so a few at a time give the same sums."""
        parts = [[own[n : n + _WINDOWS_AT_ONCE] for n in range(0, len(own), _WINDOWS_AT_ONCE)] for own in self.passes]
        self.model.eval()
        with switches.using(switches.Switches("twin", kernels=False)):
            losses, *gradients = self._totals([self._eager(windows) for own in parts for windows in own])
        return [torch.stack([own.sum() for own in losses.split([len(own) for own in parts])]), *gradients]

    def _errors(self, found: Sequence[Tensor]) -> Tensor:
        return torch.stack([(value - exact).norm() for value, exact in zip(found, self.exact, strict=True)])

    @contextmanager
    def _taking(self, paths: Sequence[FastPath], *, training: bool) -> Iterator[None]:
        self.model.train(training)
        with switches.using(fast_paths.switches_for(paths)):
            yield

    def _ready(self, paths: Sequence[FastPath]) -> list[Pass]:
        if "graphs" not in paths:
            return [self._eager(windows) for windows in self.passes]
        replays = Replays(self.objective, self.ladder)

        def replay(pieces: list) -> Tensor:
            return replays.losses(pieces, self.scale)["loss"]

        passes = map(self.ladder.pieces, self.passes)
        return [partial(replay, [p._replace(batch=p.batch.pinned(self.device)) for p in pieces]) for pieces in passes]

    def hold_to_twins(self, paths: Sequence[FastPath]) -> None:
        """Without dropout, as each form draws other masks."""
        with self._taking(paths, training=False):
            excess = (self._errors(self._totals(self._ready(paths))) / self.allowed).nan_to_num(math.inf, math.inf)
        if excess.max() > 1:
            worst = ["the loss", *(f"the gradient of {name}" for name in self.names)][int(excess.argmax())]
            raise AssertionError(f"{worst} is off by {excess.max():.2g} times what rounding allows")

    def _seeded_loss(self, run: Pass, seed: int) -> float:
        torch.manual_seed(seed)
        return run().item()

    def _seconds(self, run: Pass) -> float:
        start = clock()
        self._gradients(run())[0].flatten()[0].item()  # waits for the device, as each step does
        return clock() - start

    def cost(self, paths: Sequence[FastPath]) -> tuple[Cost, float]:
        """In training. With it, how far the loss moves from one seed to another, which shows that dropout is alive."""
        peak_bytes(self.device)
        with self._taking(paths, training=True):
            first = self._seconds(self._eager(self.passes[1]))  # this compiles
            start = clock()
            passes = self._ready(paths)
            capturing = (clock() - start) / self.share_captured * ("graphs" in paths)
            rounds = [statistics.mean(map(self._seconds, passes)) for _ in range(1 + _ROUNDS)]
            losses = [self._seeded_loss(passes[0], seed) for seed in range(4)]
        if not all(map(math.isfinite, losses)):
            raise AssertionError("the loss is not finite under dropout")
        seconds = statistics.median(rounds[1:])
        cost = Cost(seconds, max(first - seconds, 0) + capturing, peak_bytes(self.device))
        return cost, (max(losses) - min(losses)) / max(abs(losses[0]), 1e-9)

    def prepare(self, path: FastPath) -> None:
        """Operators are first checked alone. One that fails its first use would quietly run as its twin, and pass."""
        if path == "attention":
            for heads, width, reach in self.attention_cases:
                if reason := attention.why_not_fused(self.device, self.dtype, width):
                    raise AssertionError(reason)
                checks.attention_equals_twin(self.device, self.dtype, heads, width, reach)
            checks.attention_dropout(self.device, self.dtype)
        if path == "kernels" and (reason := pooling.why_no_kernels(self.device)):
            raise AssertionError(reason)
        if path == "compile":
            self.model.encoder.compile_layers()


def try_paths(trial: Trial, write: Callable[[dict], None]) -> None:
    bench, passed = Bench(trial), list(trial.passed)
    try:
        before, spread = bench.cost(passed)
    except torch.OutOfMemoryError:  # a fast path may need less
        before, spread = Cost(None), 0.0
    for path in trial.paths:
        write({"path": path})
        try:
            bench.prepare(path)
            cost, own_spread = bench.cost([*passed, path])
            bench.hold_to_twins([*passed, path])
            if spread > 1e-5 and own_spread < spread / 100:
                raise AssertionError("dropout draws the same masks whatever the seed")
        except AssertionError as error:
            write(Finding(path, "wrong", first_line(error))._asdict())
            continue
        except Exception as error:  # CUDA may be unusable after any of them, so another child goes on
            outcome = "too large" if isinstance(error, torch.OutOfMemoryError) else "crashed"
            write(Finding(path, outcome, f"{type(error).__name__}: {first_line(error)}"[:300])._asdict())  # type: ignore[arg-type]
            return
        finding = Finding(path, "passed", "", before.seconds, cost.seconds, max(cost.setup - before.setup, 0))
        if cost.memory > max(bench.room, 1.02 * before.memory):
            finding = finding._replace(outcome="too large", detail=f"{cost.memory / 2**30:.1f} GiB without ZeRO's")
        elif (finding.gain or math.inf) < (MOST_LOSS if path in SELF_CHECKING else LEAST_GAIN):
            finding = finding._replace(outcome="slow")
        else:
            passed, before, spread = [*passed, path], cost, own_spread
        write(finding._asdict())


def main() -> None:
    job, journal, seconds = sys.argv[1:]
    signal.alarm(int(seconds))  # ends this process, should its parent have been killed
    trial: Trial = pickle.loads(Path(job).read_bytes())
    if trial.device.type == "cuda":
        torch.cuda.set_device(trial.device)
    with attention.without_cudnn_attention(trial.device), compiler.both_ways_at_once():  # as the run will
        try_paths(trial, partial(append_row, Path(journal)))
    os._exit(0)  # shutting down CUDA and the compiler's workers takes seconds


if __name__ == "__main__":
    main()
