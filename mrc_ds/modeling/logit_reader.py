"""A trained model on torch or ONNX Runtime, with its tokenizer: from questions to logits."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from mrc_ds.data.examples import Example
from mrc_ds.data.windows.tokens import TextTokenizer
from mrc_ds.data.windows.windower import Window, Windower
from mrc_ds.modeling.onnx_model import OnnxModel, is_exported
from mrc_ds.modeling.trust import check_code
from mrc_ds.runs.logits import Logits, weights_digest
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.settings.flags import checked_layer
from mrc_ds.settings.groups import AnswerSettings, Precision, WindowSettings
from mrc_ds.system import ranks
from mrc_ds.system.errors import UserError
from mrc_ds.system.hub import model_folder

if TYPE_CHECKING:
    import torch

    from mrc_ds.data.batches import Batch
    from mrc_ds.modeling.model import Model

log = logging.getLogger(__name__)


class LogitReader:
    def __init__(
        self, model: "Model | OnnxModel", tokenizer: TextTokenizer, batch_size: int = 32, digest: str | None = None
    ) -> None:
        """`digest` is the `weights_digest` of the model's folder, with which its logits are marked."""
        self.model: Any = model
        self.spec, self.batch_size, self.digest = model.spec, batch_size, digest
        self.uses_torch = not isinstance(model, OnnxModel)
        self.device: Any
        if isinstance(model, OnnxModel):
            self.device, self.max_length = "cpu", model.max_length
        else:
            self.device, self.max_length = next(model.eval().parameters()).device, model.encoder.max_length
        self.windower = Windower(tokenizer, self.spec.windows)
        self._warned: set[object] = set()  # a set, so that the copies from `with_spec` share it
        self.before_pass: Callable[[], None] = lambda: None  # the server uses it to let other requests in, or to stop

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        *,
        revision: str | None = None,
        device: "str | torch.device | None" = None,
        precision: Precision | None = None,
        batch_size: int = 32,
        trust_remote_code: bool = False,
        packed_encoder: bool = True,
        **settings: Any,
    ) -> Self:
        """`settings` overrides the model's window and answer settings."""
        if batch_size < 1:
            raise UserError(f"The batch size must be at least 1, not {batch_size}.")
        path = model_folder(str(name), revision)
        if (spec := ModelSpec.read(path)) and not trust_remote_code:  # an ONNX graph has the head in it
            check_code(spec.outputs if is_exported(path) else spec.users_code, path, from_hub=not Path(name).is_dir())
        if spec and is_exported(path):
            if str(device or "cpu") != "cpu" or precision not in (None, "fp32"):
                raise UserError(f"{name} runs on the CPU as it was exported. Leave out the device and the precision.")
            graph = OnnxModel(path, _overridden(spec, settings))
            return cls(graph, TextTokenizer.saved_in(path), batch_size, weights_digest(path))
        from mrc_ds.modeling.trained_model import open_trained

        model, tokenizer = open_trained(
            str(name),
            path,
            lambda spec: _overridden(spec, settings),
            device=device,
            precision=precision,
            trust_remote_code=trust_remote_code,
            packed=packed_encoder,
        )
        return cls(model, tokenizer, batch_size, weights_digest(path))

    def with_spec(self, spec: ModelSpec) -> Self:
        """The same loaded model, with other windows, or another way of choosing answers from its logits."""
        other = copy.copy(self)
        other.spec, other.windower = spec, Windower(self.windower.tokenizer, spec.windows)
        return other

    def logits(self, examples: Sequence[Example], *, together: bool = False) -> Logits | None:
        """With `together`, all ranks share the work, and only rank 0 gets the result."""
        given = {language for example in examples for language in example.translations}
        self._check_languages(given)
        if bool(given) != self._takes_translations and bool(given) not in self._warned:
            self._warned.add(bool(given))
            if given:
                log.warning("This model was not trained on translations, so they are ignored without --xlrc_carry.")
            elif not self.spec.languages:
                log.warning("There are no translations, so no answers are carried.")
            else:
                languages = ", ".join(self.spec.languages)
                log.warning(
                    "This model was trained with translations (%s) and has none, so accuracy may drop.", languages
                )
        windows = list(self.windower.cut(examples, answer_translations=self.spec.answers.xlrc_carry))
        return self.read(windows, [example.id for example in examples], together=together)

    def read(self, windows: list[Window], ids: list[str], *, together: bool = False) -> Logits | None:
        """The same for windows that are already cut."""
        logits = self._run(windows, ids, together)
        return logits and replace(logits, abstains=self.spec.abstains, model=self.digest)

    def _run(self, windows: list[Window], ids: list[str], together: bool) -> Logits | None:
        if isinstance(self.model, OnnxModel):  # it runs in one process
            return self.model.read(windows, ids, self.before_pass) if ranks.is_main() or not together else None
        from mrc_ds.modeling.inference import WindowList, read_logits

        def run(batch: "Batch", with_middle: bool) -> Any:
            self.before_pass()
            return self.model(batch, with_middle)

        return read_logits(
            self.model,
            WindowList(windows),
            ids,
            device=self.device,
            batch_size=self.batch_size,
            filler=self.windower.filler() if together else None,
            run=run,
        )

    @property
    def _takes_translations(self) -> bool:
        return bool(self.spec.languages) or self.spec.answers.xlrc_carry

    def _check_languages(self, given: set[str]) -> None:
        """Answers can be carried from any language."""
        unknown = sorted(given - set(self.spec.languages))
        if unknown and self.spec.languages and not self.spec.answers.xlrc_carry:
            raise UserError(f"This model reads translations in {', '.join(self.spec.languages)}, not in {unknown[0]}.")


def _overridden(spec: ModelSpec, settings: Mapping[str, Any]) -> ModelSpec:
    layer = checked_layer(settings)
    windows, answers = (
        {item.name: layer.pop(item.name) for item in fields(group) if item.name in layer}
        for group in (WindowSettings, AnswerSettings)
    )
    if layer:
        raise UserError(f"{next(iter(layer))} is a training setting. A trained model takes window and answer settings.")
    if "scoring" in answers and answers["scoring"] is None:
        del answers["scoring"]
    changed = AnswerSettings(**asdict(spec.answers) | answers)
    abstains = spec.abstains or "null_score_diff_threshold" in answers  # a threshold is never taken and ignored
    return replace(spec, windows=WindowSettings(**asdict(spec.windows) | windows), answers=changed, abstains=abstains)
