"""What a chain will take: each stage's steps, the disk and the host's memory. All are estimates from sizes."""

import math
from pathlib import Path
from typing import NamedTuple

from mrc_ds.chain.preparation import Preparation
from mrc_ds.chain.recipe import Recipe, Stage
from mrc_ds.chain.sizes import ModelSize, SetSize, model_size
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.settings.groups import DataSettings, Settings
from mrc_ds.system.logs import quietly
from mrc_ds.training.plan import model_reads_translations, resolve
from mrc_ds.training.zero.config import load_zero

# In bytes. Those "of a weight" are for each of the model's.
_LIBRARIES = 4e9  # Python, torch and CUDA's libraries, with a rank's data
_WEIGHT_IN_FP32 = 4
_STATE_OF_A_WEIGHT = 12  # the optimizer's copy in fp32, and Adam's two moments
_OFFLOADED_OF_A_WEIGHT = 20  # those, and the gradient and the weight on their way
_TOKEN_IN_A_WINDOW = 6  # its id and type, and its share of the window's labels and segments
_EVALUATED_TOKEN = 30  # also its offsets in the cache, and its logits and offsets in the results


class StageCost(NamedTuple):
    steps: int | None  # None where the size of its data is unknown
    are_steps_exact: bool
    windows_cache: float  # bytes
    kept: float  # bytes that stay in its folder
    passing: float  # bytes there only while it trains
    host_memory: float  # bytes for each rank with a GPU
    on_a_cpu: float  # the same without one
    offloaded: float  # further bytes of host memory, over all ranks


class Costs:
    def __init__(self, recipe: Recipe, plan: Preparation) -> None:
        self.recipe, self.plan = recipe, plan
        self.models: dict[str, ModelSize | None] = {name: model_size(name, own) for name, own in plan.models.items()}
        self._sets: dict[Path, SetSize] = {}

    def set_size(self, path: Path, settings: DataSettings) -> SetSize:
        """A translation that is still to be made is taken to be as large as its original."""
        if path not in self._sets:
            step, _ = self.plan.translations.get(path, (None, None))
            if path in self.plan.downloads:
                self._sets[path] = SetSize.of_public_file(path)
            elif step and (examples := step.expected(path, settings)):
                self._sets[path] = SetSize.of(examples, sum(len(own.context.encode()) for own in examples))
            elif step:
                self._sets[path] = self.set_size(step.inputs[-1], settings)
            else:
                with quietly():
                    examples = read_files([path], Use.TRANSLATE, **settings.reading()).examples
                self._sets[path] = SetSize.of(examples, path.stat().st_size)
        return self._sets[path]

    def weights(self, name: str) -> float:
        """Of a model, which may be that of a stage. 0 if its size is unknown."""
        for stage in self.recipe.stages:
            if name == str(stage.run.model):
                return self.weights(stage.settings.model_name_or_path)
        size = self.models.get(name)
        return size.weights if size else 0

    def of_preparation(self) -> float:
        """The host memory of a rank that translates or aligns. It reads the model in fp32, beside the model's file."""
        weights = (self.weights(step.model) for step, _ in self.plan.translations.values())
        return _LIBRARIES + 2 * _WEIGHT_IN_FP32 * max(weights, default=0)

    def of_stage(self, stage: Stage, is_changed: bool) -> StageCost:
        """A stage that has begun knows its steps, unless it `is_changed` since."""
        settings, status = resolve(stage.settings), stage.run.read_status()
        windows, tokens = self._training_windows(settings)
        evaluated = (*settings.validation_file.values(), *settings.test_files.values())
        scored = sum(self.set_size(Path(path), settings).windows(settings)[1] for path in evaluated)
        texts = 1 + len(settings.train_translations) * model_reads_translations(settings)

        steps = settings.max_steps
        if steps is None and status and status.step and not is_changed:
            steps = status.total_steps
        are_steps_exact = steps is not None
        if steps is None and not settings.dataset_name:
            steps = math.ceil(settings.num_train_epochs * math.ceil(windows / settings.batch_size))

        weights = self.weights(settings.model_name_or_path)
        trained = 0.0 if settings.technique_options.get("lora_rank") else weights  # adapters are too few to count
        model = _WEIGHT_IN_FP32 * weights
        checkpoint = (_STATE_OF_A_WEIGHT + (4 if stage.settings.precision == "fp32" else 2)) * trained
        checkpoints = checkpoint * (settings.save_total_limit + settings.load_best_model_at_end)
        saving = 2 * _WEIGHT_IN_FP32 * trained  # rank 0 gathers what has trained, and copies it to write it
        trial = _LIBRARIES * (settings.speedups == "auto")  # it is a process of its own
        return StageCost(
            steps,
            are_steps_exact,
            windows_cache=_TOKEN_IN_A_WINDOW * texts * (tokens + scored),
            kept=model + _EVALUATED_TOKEN * scored + checkpoints * settings.keep_checkpoints,
            # A new checkpoint is whole before the oldest goes, and LoRA merges through a file.
            passing=checkpoint + checkpoints * (not settings.keep_checkpoints) + model * (not trained),
            host_memory=_LIBRARIES + 2 * weights + max(saving, trial),  # a rank reads the model in half precision
            on_a_cpu=_LIBRARIES + _WEIGHT_IN_FP32 * weights + _OFFLOADED_OF_A_WEIGHT * trained,
            offloaded=_OFFLOADED_OF_A_WEIGHT * trained * load_zero(settings, begun=True).offloads,
        )

    def _training_windows(self, settings: Settings) -> tuple[float, float]:
        """Their number, and their tokens."""
        sets = [self.set_size(Path(path), settings) for path in (*settings.train_file, *settings.unlabelled_file)]
        counted = [own.windows(settings, answers_only=settings.answer_windows_only) for own in sets]
        share = (1 - settings.validation_fraction) * settings.train_fraction
        if settings.max_train_samples:
            share = min(share, settings.max_train_samples / max(sum(own.questions for own in sets), 1))
        return share * sum(windows for windows, _ in counted), share * sum(tokens for _, tokens in counted)
