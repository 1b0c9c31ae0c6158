"""The command that has a language model write data."""

from pathlib import Path

from mrc_ds.cli.registry import command, show, take
from mrc_ds.settings.generation import GenerationSettings
from mrc_ds.settings.groups import FileSettings


@command(GenerationSettings, FileSettings)
def generate(
    documents: tuple[str, ...],
    *,
    model: str,
    output: str,
    trust_remote_code: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    **flags: str,
) -> None:
    """Have a language model write questions about documents, or answer yours. The same command resumes it.

    Args:
        documents: A folder of documents, a file of passages, or a data set; or several.
        model: Its name at the endpoint. Without one, a chat model or a T5, in a folder or on the Hub.
        output: The data file to write.
        trust_remote_code: Let the model's own Python code run.
        dry_run: Only count the requests and the tokens.
        overwrite: Replace a file that mrc-ds did not write, or that was edited. Never an input.
    """
    settings = take(flags, GenerationSettings)
    from mrc_ds.generation.job import Generation

    job = Generation(model=model, trust_remote_code=trust_remote_code, **settings.values())
    show(job.run(list(map(Path, documents)), Path(output), take(flags, FileSettings), overwrite, dry_run))
