"""The W&B workspace."""

import os
from collections.abc import Iterator
from typing import Any

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from mrc_ds.heads.combining import head_class
from mrc_ds.modeling.model import KIND_CLASSIFIER, TRANSLATION_LOSS
from mrc_ds.runs import keys
from mrc_ds.runs.tables import table
from mrc_ds.settings.head import SHIPPED_HEADS
from mrc_ds.system.errors import UserError
from mrc_ds.training.tracking import DEFAULT_PROJECT, has_login

GROUPED_BY = ("head", "scoring")


def build_workspace(entity: str, project: str) -> Any:
    scores = [keys.evaluation("exact_match"), keys.evaluation("f1")]
    of_heads = head_class("+".join(SHIPPED_HEADS)).loss_terms
    terms = ["span", *of_heads, KIND_CLASSIFIER, TRANSLATION_LOSS]

    def line(title: str, *names: str, x: str = keys.STEP, **options: Any) -> Any:
        return panels.LinePlot(
            title=title, x=x, y=[name if "/" in name else keys.train(name) for name in names], **options
        )

    sections = {
        "Losses": [
            line("Loss", "loss"),
            line("Terms", *(f"loss_{term}" for term in terms)),
            line("Learning rate", "learning_rate"),
        ],
        "Scores": [
            line("EM and F1", *scores),
            panels.BarPlot(title="Final EM and F1, by head and scoring", metrics=[*scores]),
            panels.WeavePanelSummaryTable(table_name=keys.PREDICTIONS),
        ],
        "Speed and memory": [
            line("Tokens per second", "tokens_per_second"),
            line("Windows per second", "windows_per_second"),
            line("Peak memory (GiB)", "memory_gib"),
        ],
        "fp16 health": [
            line("Loss scale", "loss_scale", log_y=True),
            line("Skipped steps", "skipped_steps"),
            line("Gradient norm", "grad_norm", log_y=True),
        ],
        "Chains": [
            line("Loss through the stages", "loss", x=keys.CHAIN_STEP, aggregate=False),
            line("EM and F1 through the stages", *scores, x=keys.CHAIN_STEP, aggregate=False),
        ],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="mrc-ds",
        sections=[workspaces.Section(name=name, panels=shown, is_open=True) for name, shown in sections.items()],
        settings=workspaces.WorkspaceSettings(x_axis=keys.STEP),
        runset_settings=workspaces.RunsetSettings(
            groupby=[workspaces.Config(name) for name in GROUPED_BY],
            pinned_columns=[*(f"config:{name}" for name in GROUPED_BY), *(f"summary:{key}" for key in scores)],
        ),
    )


def panel_keys(workspace: Any) -> Iterator[tuple[str, list[str]]]:
    """Each panel's section, and the logged keys that it reads."""
    for section in workspace.sections:
        for panel in section.panels:
            if isinstance(panel, panels.LinePlot):
                yield section.name, [str(key) for key in (panel.x, *panel.y)]
            else:
                yield section.name, list(panel.metrics) if isinstance(panel, panels.BarPlot) else [panel.table_name]


def publish(entity: str | None, project: str | None, dry_run: bool) -> str:
    entity, project = (
        entity or os.environ.get("WANDB_ENTITY"),
        project or os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT),
    )
    if dry_run:
        shown = panel_keys(build_workspace(entity or "", project))
        return table(["section", "keys"], [[section, ", ".join(names)] for section, names in shown])
    if not has_login():
        raise UserError("A dashboard lives on a W&B server. Run `wandb login` first, or use `mrc-ds report`.")
    try:
        return str(build_workspace(entity or wandb.Api().default_entity or "", project).save().url)
    except Exception as error:  # its text may quote the API key, so only its kind is shown
        raise UserError(
            f"W&B did not save the workspace ({type(error).__name__}). Check the login, and that {project} has a run."
        ) from None
