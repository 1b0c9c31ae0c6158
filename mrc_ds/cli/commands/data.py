"""Commands for data."""

import logging
from pathlib import Path

import yaml

from mrc_ds.cli.registry import command, show, take
from mrc_ds.runs.ownership import Guard
from mrc_ds.settings.groups import AnswerSettings, FileSettings, WindowSettings
from mrc_ds.system.errors import UserError

log = logging.getLogger(__name__)


@command(FileSettings, WindowSettings)
def inspect(
    data: tuple[str, ...] = (),
    *,
    dataset_name: str | None = None,
    dataset_config_name: str | None = None,
    json: bool = False,
    model_name_or_path: str | None = None,
    model: str | None = None,
    model_revision: str | None = None,
    do_lower_case: bool | None = None,
    max_answer_length: int = AnswerSettings.max_answer_length,
    trust_remote_code: bool = False,
    **flags: str,
) -> None:
    """Show what a data set holds and what is wrong with it.

    It lists all bad records, unless you pass --on_bad_record error.

    Args:
        data: The file, or several with commas between.
        dataset_name: In its place, a data set for the datasets library, whose train split is read.
        dataset_config_name: The configuration of that set.
        json: Print one JSON object.
        model_name_or_path: Also check the data against this model's tokenizer and the windows below.
        model: The same.
        model_revision: The branch, tag or commit of a Hub model.
        do_lower_case: Lower-case the text. The default is to do so when the vocabulary has no capital letters.
        max_answer_length: The most tokens in an answer.
        trust_remote_code: Let the tokenizer's own Python code run.
    """
    from mrc_ds.data.inspection import describe_data, describe_fit
    from mrc_ds.data.reading.files import Use, open_dataset, read_files, read_rows
    from mrc_ds.data.windows.tokens import tokenizer_of
    from mrc_ds.system.hub import model_folder

    if bool(data) == bool(dataset_name):
        raise UserError("`mrc-ds inspect` needs DATA or --dataset_name, and not both. See `mrc-ds inspect --help`.")
    windows, options = take(flags, WindowSettings), take({"on_bad_record": "skip"} | flags, FileSettings).reading()
    if dataset_name:
        del options["encoding"]
        rows = open_dataset(dataset_name, dataset_config_name)["train"]
        reading = read_rows(rows, f"{dataset_name} (train)", Use.PREDICT, **options)
    else:
        reading = read_files(data, Use.PREDICT, **options)
    found = describe_data(reading, windows)
    if name := model_name_or_path or model:
        tokenizer = tokenizer_of(model_folder(name, model_revision), trust_remote_code, do_lower_case)
        found["model"] = describe_fit(reading.examples, tokenizer, windows, max_answer_length)
    show(found if json else yaml.safe_dump(found, allow_unicode=True, sort_keys=False, width=200).rstrip())


@command(FileSettings)
def convert(
    data: tuple[str, ...],
    *,
    output: str,
    documents: str | None = None,
    questions: str | None = None,
    overwrite: bool = False,
    **flags: str,
) -> None:
    """Write data as it was read and mended, documents as passages, or a table of values as training data.

    Args:
        data: The file, or several with commas between. Or a folder of documents, or PDF, Word or Markdown files.
        output: The file to write. Its suffix chooses the format, such as .jsonl, .csv or .parquet.
        documents: The folder of the documents that the rows of a table are about.
        questions: The YAML file of that table's columns.
        overwrite: Replace a file that mrc-ds did not write. Never an input.
    """
    from mrc_ds.data.formats.output import writer_for
    from mrc_ds.data.reading.files import Use, read_files
    from mrc_ds.documents.folders import needs_library

    if documents or questions:
        from mrc_ds.tables.labels import write_labels

        if not (documents and questions and len(data) == 1):
            raise UserError("One table becomes training data with both --documents and --questions.")
        paths = map(Path, (data[0], documents, questions, output))
        show(write_labels(*paths, settings=take(flags, FileSettings), overwrite=overwrite))
        return
    if any(path.is_dir() or needs_library(path) or path.suffix == ".md" for path in map(Path, data)):
        from mrc_ds.documents.conversion import write_passages

        show(write_passages(list(map(Path, data)), Path(output), take(flags, FileSettings).encoding, overwrite))
        return
    writer_for(Path(output))  # refuses a format that we cannot write, before the work
    outputs = Path(output), Path(f"{output}.skipped.jsonl")
    guard = Guard(data, overwrite)
    guard.check_files(outputs)
    with guard.replacing(*outputs) as aside:
        reading = read_files(data, Use.CONVERT, **take(flags, FileSettings).reading())
        reading.write(aside)
    if reading.bad:
        log.warning("The %d bad records are listed in %s.", len(reading.bad), outputs[1])


@command(FileSettings)
def index(
    source: tuple[str, ...],
    *,
    output_dir: str,
    embedding_model: str | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
    **flags: str,
) -> None:
    """Make a collection searchable, for --index. The same command brings the index up to date.

    Args:
        source: A folder of documents, a file of passages with an id and a text, or a data set; or several.
        output_dir: The index's folder.
        embedding_model: A sentence-transformers model, to search by meaning too, also across languages.
        trust_remote_code: Let that model's own Python code run.
        overwrite: Make the index anew, also from another source or with another embedding model.
    """
    from mrc_ds.search.building import build_index

    given = list(map(Path, source)), Path(output_dir), take(flags, FileSettings), embedding_model
    show(build_index(*given, overwrite=overwrite, trust_remote_code=trust_remote_code))


@command()
def download(*names: str, output_dir: str = "data") -> None:
    """Download public data sets from their publishers.

    Args:
        names: Any of squad, cmrc2018, drcd, cjrc, xquad and squad_ja_fr.
        output_dir: Each set goes to a folder of its name in this one.
    """
    from mrc_ds.data.download import download_sets

    download_sets(names, Path(output_dir))
