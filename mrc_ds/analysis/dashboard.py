"""The W&B workspace."""

import os
from collections.abc import Iterator
from typing import Any

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces
from wandb_workspaces._graphql import execute_graphql

from mrc_ds.heads.lookup import head_class
from mrc_ds.outputs.lookup import SHIPPED_OUTPUTS
from mrc_ds.runs import keys
from mrc_ds.runs.tables import table
from mrc_ds.settings.head import SHIPPED_HEADS
from mrc_ds.system.errors import UserError
from mrc_ds.training.techniques.lookup import SHIPPED_TECHNIQUES
from mrc_ds.training.tracking import DEFAULT_PROJECT, has_login

GROUPED_BY = ("head", "scoring")
_TABLE_NOTE = (
    "The table of predictions holds questions, passages and answers, so a run sends it only when it is trained with "
    "`--log_predictions`. Without sending any text, `mrc-ds report RUN` shows the same on your own machine."
)
# W&B would give each saved view a random name. By a fixed one, ours is found again even if its title has been changed.
_VIEW_NAME = "nw-mrcdsreader-v"
_VIEW_QUERY = """
query View($entityName: String, $name: String, $viewName: String) {
  project(name: $name, entityName: $entityName) {
    allViews(viewType: "project-view", viewName: $viewName) { edges { node { id } } }
  }
}
"""


def build_workspace(entity: str, project: str) -> Any:
    scores = [keys.evaluation("exact_match"), keys.evaluation("f1")]
    of_heads = head_class("+".join(SHIPPED_HEADS)).loss_terms
    terms = [
        "span",
        *of_heads,
        *(output.loss_name for output in SHIPPED_OUTPUTS.values()),
        *(term for own in SHIPPED_TECHNIQUES for term in own.loss_terms),
    ]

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
        ],
        "Predictions": [
            panels.MarkdownPanel(markdown=_TABLE_NOTE),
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
            elif isinstance(panel, panels.BarPlot):
                yield section.name, list(panel.metrics)
            elif isinstance(panel, panels.WeavePanelSummaryTable):
                yield section.name, [panel.table_name]


def _save(workspace: Any) -> str:
    """Replaces the view that an earlier call saved, if the project has it. Returns the view's address."""
    variables = {"entityName": workspace.entity, "name": workspace.project, "viewName": _VIEW_NAME}
    views = execute_graphql(wandb.Api(), _VIEW_QUERY, variables)["project"]["allViews"]["edges"]
    workspace._internal_name, workspace._internal_id = _VIEW_NAME, views[0]["node"]["id"] if views else ""
    return str(workspace.save().url)


def publish(entity: str | None, project: str | None, dry_run: bool) -> str:
    entity, project = (
        entity or os.environ.get("WANDB_ENTITY"),
        project or os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT),
    )
    if dry_run:
        shown = panel_keys(build_workspace(entity or "", project))
        rows = [[section, ", ".join(names)] for section, names in shown]
        return f"{table(['section', 'keys'], rows)}\n\n{_TABLE_NOTE}"
    if not has_login():
        raise UserError("A dashboard lives on a W&B server. Run `wandb login` first, or use `mrc-ds report`.")
    try:
        return _save(build_workspace(entity or wandb.Api().default_entity or "", project))
    except Exception as error:  # its text may quote the API key, so only its kind is shown
        raise UserError(
            f"W&B did not save the workspace ({type(error).__name__}). Check the login, and that {project} has a run."
        ) from None
