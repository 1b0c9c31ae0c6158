"""Writes a model folder: JSON, safetensors and a model card."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors.torch import save_file
from torch import Tensor, nn

from mrc_ds.modeling.builder import ModelFolder, persistent_buffers
from mrc_ds.modeling.model import Model
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.runs.tables import score_cells, table
from mrc_ds.settings.groups import Settings
from mrc_ds.system.files import write_text
from mrc_ds.system.outputs import own_folder


def named_weights(
    model: Model, whole: Callable[[nn.Parameter], Tensor | None] = lambda parameter: parameter
) -> dict[str, Tensor]:
    """Ordinary named fp32 tensors. `whole` gathers a parameter, or gives None on a rank that keeps nothing."""
    weights = {name: buffer.cpu().clone() for name, buffer in persistent_buffers(model).items()}
    for name, parameter in model.named_parameters():
        if (value := whole(parameter)) is not None:
            value = value.detach().to("cpu", torch.float32).contiguous()
            weights |= {slot.name: slot.of(value).clone() for slot in model.layout[name]}
    return weights


def save_model(
    folder: Path, weights: dict[str, Tensor], spec: ModelSpec, source: ModelFolder, tokenizer: Any, source_name: str
) -> None:
    config = json.loads(source.config.to_json_string())
    config.pop("architectures", None)
    config["dtype"] = "float32"
    if "auto_map" in config:  # the code stays where it was: this folder holds none
        config["auto_map"] = {
            key: at if "--" in at else f"{source_name}--{at}" for key, at in config["auto_map"].items()
        }
    with own_folder(folder) as aside:
        tokenizer.save_pretrained(aside)
        for file in aside.iterdir():
            if file.suffix != ".json":
                file.unlink()
        save_file(weights, aside / "model.safetensors", {"format": "pt"})
        spec.write(aside, config)
        (aside / "model.safetensors").chmod((aside / "config.json").stat().st_mode)  # safetensors makes it private


def _quoted(text: str) -> str:
    """As one line of code in Markdown, where nothing has a meaning. Line breaks and the like are shown as escapes."""
    line = "".join(sign if sign.isprintable() else sign.encode("unicode_escape").decode() for sign in text)
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))  # only as many backticks can end it
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


def _questions(metrics: dict[str, Any]) -> str:
    marks = {"seen_in_training": "trained on", "model_labelled": "model-labelled"}
    notes = [f"{metrics[key]} were {words}" for key, words in marks.items() if metrics.get(key)]
    return f"{metrics['total']}" + (f", of which {' and '.join(notes)}" if notes else "")


def write_model_card(
    folder: Path, spec: ModelSpec, settings: Settings, scores: dict[str, dict[str, Any]], taught_by: Sequence[str] = ()
) -> None:
    """It names files without their folders, as a card is made to be published."""
    local = Path(settings.model_name_or_path).exists()
    base, *teachers = ("/".join(Path(name).parts[-2:]) for name in (settings.model_name_or_path, *taught_by))
    files = [Path(path).name for path in settings.train_file]
    files += [f"{Path(path).name} (no labels)" for path in settings.unlabelled_file]
    header = {"library_name": "mrc-ds", "pipeline_tag": "question-answering", "tags": ["mrc-ds", spec.head.head]}
    facts = {
        "Head": spec.head.head,
        "Started from": base,
        **({"Taught by": ", ".join(teachers)} if teachers else {}),
        "Training data": ", ".join(filter(None, [settings.dataset_name, *files])),
        "Source languages": ", ".join(spec.languages) or "none",
        "Window": f"{spec.windows.max_seq_length} tokens",
        "Training": f"batch {settings.batch_size}, learning rate {settings.peak_rate:g}, {spec.precision}",
        "Can abstain": "yes" if spec.abstains else "no",
        "Can say yes or no": "yes" if spec.yes_no else "no",
        "Can give several spans": "yes" if spec.tagger else "no",
        **({"Gates fitted for": ", ".join(spec.answers.gates)} if spec.answers.gates else {}),
        "Confidence": "fitted on the validation data" if spec.calibration else "not fitted",
    }
    rows = [
        [_quoted(name).replace("|", r"\|"), found["metric"], _questions(found), *score_cells(found)]
        for name, found in scores.items()
        if found
    ]
    sections = [
        f"---\n{yaml.safe_dump(header | ({} if local else {'base_model': base}))}---",
        "# An extractive reader trained with mrc-ds",
        "\n".join(f"- {label}: {_quoted(value)}" for label, value in facts.items()),
        "```python\nfrom mrc_ds import Reader\n\n"
        'answer = Reader.from_pretrained("THIS_FOLDER_OR_HUB_NAME").answer(question, context)\n```',
    ]
    if rows:
        sections += ["## Scores at the end of training", table(["set", "metric", "questions", "EM", "F1"], rows)]
    if not (folder / "README.md").exists():  # else a killed job has written the same, and it may have been edited
        write_text(folder / "README.md", "\n\n".join(sections) + "\n")
