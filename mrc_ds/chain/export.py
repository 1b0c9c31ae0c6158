"""A recipe's `export`: the last stage's model for ONNX Runtime. It lies in that stage's folder, and moves with it."""

import logging

from mrc_ds.chain.recipe import Recipe
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.settings.head import AUTO
from mrc_ds.system.errors import UserError
from mrc_ds.system.extras import require_extra
from mrc_ds.training.plan import model_reads_translations, resolve

log = logging.getLogger(__name__)


def check_export(recipe: Recipe) -> None:
    """Before the first stage trains."""
    if recipe.export:
        require_extra("onnx", "onnx", "onnxscript", "onnxruntime")
        last = resolve(recipe.stages[-1].settings)
        if last.train_translations and last.head != AUTO and model_reads_translations(last):
            raise UserError(f"{recipe.path}: the last stage reads translations, so it cannot be exported.")


def export(recipe: Recipe) -> None:
    """It is checked on the stage's first validation file, if there is one."""
    run, settings = recipe.stages[-1].run, recipe.stages[-1].settings
    if not recipe.export or (run.path / recipe.export).exists():
        return
    from mrc_ds.answering.export.onnx_folder import export_onnx

    examples = read_files([*settings.validation_file.values()][:1], Use.SCORE, **settings.reading()).examples
    found = export_onnx(
        str(run.model),
        None,
        run.path / recipe.export,
        int8=recipe.export == "int8",
        examples=examples,
        metric=settings,
        trust_remote_code=settings.trust_remote_code,
    )
    log.info("Exported: %s", found)
