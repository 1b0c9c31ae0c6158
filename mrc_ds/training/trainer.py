"""Puts a run together from its parts, trains it, and saves the model with its scores."""

import copy
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from mrc_ds.data.examples import Kind
from mrc_ds.data.order import TrainingOrder
from mrc_ds.data.windows.tokens import TextTokenizer, lower_cases
from mrc_ds.data.windows.windower import Window, Windower
from mrc_ds.encoders.choosing import encoder_class
from mrc_ds.modeling.builder import ModelFolder, build_model, empty_encoder
from mrc_ds.modeling.frozen import freeze_encoder, require_same_base
from mrc_ds.modeling.writer import save_model, write_model_card
from mrc_ds.runs.folder import RunFolder
from mrc_ds.runs.ownership import Guard
from mrc_ds.runs.trained_on import write_trained_on
from mrc_ds.scoring.results import save_skipped
from mrc_ds.settings.groups import ABILITIES, EncoderSettings, Settings, WindowSettings
from mrc_ds.system import memory, ranks, signals
from mrc_ds.system.errors import Interrupted, UserError
from mrc_ds.system.files import remove_leftovers
from mrc_ds.system.hub import shared_model_folder
from mrc_ds.training.checkpoints.final_model import FinalModel
from mrc_ds.training.checkpoints.store import Checkpoint, Checkpoints, TrainingState
from mrc_ds.training.data import Feed, Steps, advise_on_few_labels, load_sets, read_training_again
from mrc_ds.training.evaluation import Evaluator
from mrc_ds.training.loop import Loop, seed_torch
from mrc_ds.training.meter import Meter
from mrc_ds.training.objective import Objective
from mrc_ds.training.plan import runs_packed, spec_for, starting_model
from mrc_ds.training.speedups import fast_paths, verdicts
from mrc_ds.training.speedups.fast_paths import FastPath
from mrc_ds.training.speedups.graphs import Pass
from mrc_ds.training.speedups.trial import Trial
from mrc_ds.training.techniques.contract import Technique
from mrc_ds.training.techniques.lookup import named_models, techniques_for
from mrc_ds.training.tracking import ChainPlace, Tracker
from mrc_ds.training.zero import backend
from mrc_ds.training.zero.config import Zero
from mrc_ds.training.zero.engine import Engine, sharding

log = logging.getLogger(__name__)

SAMPLED_PASSES = 64
_NO_SHAPE = ("_name_or_path", "architectures", "dtype", "transformers_version", "format_version", "mrc_ds")


class Trainer:
    def __init__(
        self,
        settings: Settings,
        zero: Zero,
        run: RunFolder,
        state: TrainingState,
        checkpoint: Checkpoint | None,
        resumes: bool,
    ) -> None:
        """Loads the tokenizer and the data. `settings` must have been resolved."""
        self.zero, self.run, self.state = zero, run, state
        backend.check_precision(settings.precision or "fp32")
        self.start = starting_model(self._model_folder(settings), settings, state.fingerprint)
        spec = spec_for(settings, self.start.spec)
        self.packed = runs_packed(settings, self.start, state.fingerprint, resumes=resumes)
        empty_encoder(self.start, spec, packed=self.packed)  # refuses windows that are too long, early
        self.tokenizer = self.start.tokenizer(settings.do_lower_case)
        self.settings = settings = replace(settings, do_lower_case=lower_cases(self.tokenizer))
        if state.fingerprint.setdefault("do_lower_case", settings.do_lower_case) != settings.do_lower_case:
            raise UserError(f"The run in {run.path} was started with --do_lower_case {not settings.do_lower_case}.")
        self.windower = Windower(TextTokenizer.of(self.tokenizer), settings.part(WindowSettings))
        self.sets = load_sets(settings, state.fingerprint, self.windower)
        if settings.validates_in_training and not self.sets.validation:
            raise UserError(f"{settings.dataset_name} has no validation split. Pass --validation_fraction.")
        advise_on_few_labels(self.sets, settings, self.start)
        self.spec = replace(spec, **self._abilities(checkpoint))
        state.spec = self.spec.stored()
        self.order = TrainingOrder(
            self.sets.train.tokens,
            batch_size=settings.batch_size,
            per_pass=settings.per_device_train_batch_size,
            ranks=ranks.size(),
            seed=settings.seed,
        )
        self.feed = Feed(self.sets.train, self.order, settings.source_dropout, settings.seed)
        by_epochs = math.ceil(settings.num_train_epochs * self.order.steps_per_epoch)
        self.total_steps = by_epochs if settings.max_steps is None else settings.max_steps

    def _abilities(self, checkpoint: Checkpoint | None) -> dict[str, Any]:
        """What the settings leave open, the data decides. A checkpoint loads only into the layers that it has."""
        kinds, asked = self.sets.kinds, {own: getattr(self.settings, name) for name, own in ABILITIES.items()}
        found = {
            "abstains": Kind.NONE in kinds,
            "yes_no": bool(kinds & {Kind.YES, Kind.NO}),
            "tagger": self.sets.has_parts,
        }
        found |= {name: value for name, value in asked.items() if value is not None}
        if checkpoint:
            found |= ranks.on_main(checkpoint.abilities)
        return {**found, "several_answers": self.sets.several_answers if found["tagger"] else None}

    def _model_folder(self, settings: EncoderSettings) -> Path:
        """A Hub model's commit joins the fingerprint, and a resumed run keeps to it, wherever the branch has moved."""
        name, stored = settings.model_name_or_path, self.state.fingerprint
        folder = shared_model_folder(name, stored.get("model_commit", settings.model_revision))
        if not Path(name).is_dir():
            stored["model_commit"] = folder.name
        return folder

    def train(self, checkpoint: Checkpoint | None, trained: bool, chain: ChainPlace | None, job: ExitStack) -> None:
        """If it is `trained` already, only its scores are missing. Signals are deferred until `job` ends."""
        settings, run, state = self.settings, self.run, self.state
        checkpoints = Checkpoints(run.checkpoints, settings.trust_remote_code)
        final = FinalModel(run, state)
        if trained:
            ranks.on_main(lambda: final.restore(self._write_model))
        with ExitStack() as in_memory, ExitStack() as tracking:
            engine, steps = in_memory.enter_context(self._saved_model() if trained else self._model_to_train())
            if checkpoint:
                checkpoints.load(engine, checkpoint)
            if checkpoint or trained:
                log.info("Resuming after step %d of %d.", state.step, self.total_steps)
            ranks.on_main(self._write_start, may_take_long=False)
            tracker = Tracker(settings, state.wandb_id, chain)
            tracking.push(lambda kind, *_: tracker.finish(failed=kind not in (None, Interrupted)))
            evaluator = Evaluator(engine, self.sets, self.windower, settings, run, tracker)
            job.enter_context(signals.deferred())
            if trained:
                scores = evaluator.finish(state.step)
            else:
                meter = Meter(engine, run, tracker, self.total_steps, self.order.steps_per_epoch)
                loop = Loop(settings, state, engine, checkpoints, evaluator, meter)
                scores = self._train_and_score(loop, steps, final, in_memory)
            card = run.model, evaluator.spec, settings, scores, [model.name for model in named_models(settings)]
            ranks.on_main(lambda: write_model_card(*card), may_take_long=False)
            tracker.log_model(run.model)

    def _train_and_score(self, loop: Loop, steps: Steps, final: FinalModel, in_memory: ExitStack) -> dict[str, Any]:
        """The scores are those of model/. If a technique makes that differ, it takes the trained one's place."""
        differs = any(technique.changes_saved_model() for technique in loop.engine.objective.techniques)
        with loop.saving_if_interrupted():
            loop.run(steps)
            if differs:
                loop.save()  # so that a fault in a technique's `finish` costs no step
            self._save_model(loop, final)
            if not differs:
                return loop.evaluator.finish(self.state.step)
        in_memory.close()
        loop.evaluator.engine, _ = in_memory.enter_context(self._saved_model())
        return loop.evaluator.finish(self.state.step)

    def _model_to_train(self) -> AbstractContextManager[tuple[Engine, Steps]]:
        memory.release()  # ZeRO-3 leaves an earlier stage's weights in reference cycles, and a teacher needs their room
        techniques = techniques_for(self.settings)
        read_examples = cache(lambda: read_training_again(self.settings, self.state.fingerprint))
        for technique in techniques:
            technique.prepare(read_examples)
        if folders := [technique.folder for technique in techniques if technique.folder]:
            self.state.fingerprint["technique_folders"] = folders
        return self._engine(self.start, techniques, self.state.step)

    def _saved_model(self) -> AbstractContextManager[tuple[Engine, Steps]]:
        memory.release()  # likewise, those of the model that has just been trained
        saved = ModelFolder.open(self.run.model, self.settings.trust_remote_code)
        return self._engine(saved, [], self.total_steps, only_scores=True)

    @contextmanager
    def _engine(
        self, start: ModelFolder, techniques: Sequence[Technique], steps_done: int, only_scores: bool = False
    ) -> Iterator[tuple[Engine, Steps]]:
        """Builds the model, gives it its fast paths, and puts it under DeepSpeed. With it come the steps to do."""
        settings, device, filler = self.settings, ranks.device(), self.windower.filler()
        job = self._job(start, techniques, steps_done)
        seed_torch(settings.seed)  # every rank draws the same new weights
        model, transfer = build_model(
            start,
            self.spec,
            fused=True,
            packed=self.packed,
            dropout=settings.dropout,
            # The optimizer's copies of a whole encoder may not fit on the card that has trained its adapters.
            changes=[freeze_encoder] if only_scores else [technique.change_model for technique in techniques],
            place=sharding(self.zero, self.spec.precision),
        )
        if not only_scores:
            self.state.fingerprint |= ranks.on_main(lambda: require_same_base(start, model, self.state.fingerprint))
        log.info("From %s, %s.", settings.model_name_or_path, transfer)
        objective, checkpointing = Objective(model, techniques), settings.gradient_checkpointing
        if checkpointing:
            fast_paths.checkpoint_layers(model)
        # Before the engine takes the card's memory, which a trial needs.
        obstacles = fast_paths.obstacles(objective, device, sharded=self._is_sharded, checkpointing=checkpointing)
        paths = verdicts.choose(settings, obstacles, job)
        del job  # with its copies of the techniques
        self._log_plan()
        fast_paths.log_operators(model, device, paths)
        engine = Engine(objective, self.zero, settings, steps=self.total_steps, passes=self.order.passes, paths=paths)
        ladder = None

        def pack(windows: list[Window]) -> Pass:
            if ladder:
                return [piece._replace(batch=piece.batch.pinned(device)) for piece in ladder.pieces(windows)]
            return objective.pack(windows or [filler]).pinned(device)

        steps = self.feed.steps(range(steps_done + 1, self.total_steps + 1), techniques, pack)
        with closing(engine), closing(steps):  # the steps hold the model, and a thread
            if "graphs" in paths and steps_done < self.total_steps:
                planned = fast_paths.ladder_for(objective, self._sample(techniques), int(self.sets.train.tokens.max()))
                ladder = planned if engine.capture(planned) else None
            memory.release()
            yield engine, steps

    @property
    def _is_sharded(self) -> bool:
        """Whether no rank keeps the whole model on its card."""
        return self.zero.stage == 3 or self.zero.offloads

    def _sample(self, techniques: Sequence[Technique]) -> list[list[Window]]:
        """The run's first passes on rank 0, so the same on every rank and after a restart."""
        steps = range(1, math.ceil(SAMPLED_PASSES / self.order.passes) + 1)
        return [own for step in steps for own in self.feed.passes(step, 0, techniques)]

    def _job(self, start: ModelFolder, techniques: Sequence[Technique], steps_done: int) -> verdicts.Job:
        """What the choice of the fast paths needs to know. Call it before the techniques have changed a model."""
        settings, spec, tokens = self.settings, self.spec, self.sets.train.tokens
        may_try = settings.speedups == "auto" and fast_paths.is_gpu(ranks.device())
        copies = tuple(copy.deepcopy(techniques)) if may_try else ()

        def trial(paths: tuple[FastPath, ...], passed: tuple[FastPath, ...]) -> Trial:
            return Trial(
                model_folder=start.path,
                trust_remote_code=start.trust_remote_code,
                spec=spec,
                packed=self.packed,
                dropout=settings.dropout,
                checkpointing=settings.gradient_checkpointing,
                sharded=self._is_sharded,
                ranks_sharing_state=ranks.size() if self.zero.stage else 1,
                device=ranks.device(),
                sample=self._sample(copies),
                most_tokens=int(tokens.max()),
                paths=paths,
                passed=passed,
                techniques=copies,
                encoder=settings.part(EncoderSettings),
            )

        shape = {
            "encoder": {key: str(value) for key, value in start.config.to_dict().items() if key not in _NO_SHAPE},
            "head": [str(spec.head.values()), len(spec.languages), spec.yes_no, spec.tagger, *spec.outputs],
            "techniques": [[type(own).__name__ for own in techniques], str(settings.technique_options)],
            "windows": [spec.windows.values(), self.order.per_pass, round(4 * math.log2(tokens.mean()))],
            "step": [spec.precision, self.packed, settings.dropout, settings.gradient_checkpointing],
            "zero": [self.zero.stage, self.zero.offloads, ranks.size()],
        }
        users_classes = [*spec.users_code, *settings.techniques]
        passes_left = (self.total_steps - steps_done) * self.order.passes
        return verdicts.Job(shape, users_classes, passes_left, steps_done > 0, self.run.speedups, trial)

    def _log_plan(self) -> None:
        settings, zero = self.settings, self.zero
        log.info(
            "%d × %s, %s, ZeRO-%d%s; %d steps of %d windows, in passes of at most %d a rank (%d to a step).",
            *(ranks.size(), ranks.device().type, settings.precision, zero.stage, " with offload" * zero.offloads),
            *(self.total_steps, settings.batch_size, self.order.per_pass, self.order.passes),
        )
        if not self.packed:
            why = "the run began so" if settings.packed_encoder else "--packed_encoder is false"
            log.info(
                "Encoder: padded, as %s.", why if encoder_class(self.start.config).packed else "it has no packed form"
            )

    def _write_start(self) -> None:
        self.run.write_settings(self.settings)
        write_trained_on(self.run, self.sets.trained_on)
        self.run.cut_logs(self.state.step, self.state.evaluated_step)
        for folder in (self.run.path, self.run.model, self.run.checkpoints):
            remove_leftovers(folder)
        with Guard(overwrite=True).replacing(self.run.skipped) as new:  # it was checked as the job began
            save_skipped(self.sets.skipped, new.parent, self.run.path)

    def _save_model(self, loop: Loop, final: FinalModel) -> None:
        settings, state, engine = self.settings, self.state, loop.engine
        best_step = state.best_step if settings.load_best_model_at_end and state.best_step != state.step else None
        if settings.keep_checkpoints or best_step is not None:
            loop.save()  # before the engine's weights stop being those of this step
        if best_step is not None and (best := loop.checkpoints.verified(best_step)):
            log.info("Keeping the model of step %d, which has the best %s.", best_step, settings.metric_for_best_model)
            loop.checkpoints.load(engine, best)
        loop.evaluator.require_finite_logits()
        weights = engine.weights()
        ranks.on_main(lambda: final.finish_and_save(engine.objective, weights, self.start, self._write_model))
        log.info("Saved the model in %s.", self.run.model)

    def _write_model(self, weights: dict[str, Tensor]) -> None:
        save_model(self.run.model, weights, self.spec, self.start, self.tokenizer, self.settings.model_name_or_path)
