"""Commands for data."""

import logging
from pathlib import Path

import yaml

from mrc_ds.cli.registry import command, show, take
from mrc_ds.settings.groups import AnswerSettings, OnBadRecord, WindowSettings
from mrc_ds.system.outputs import Guard

log = logging.getLogger(__name__)


@command(WindowSettings)
def inspect(
    data: tuple[str, ...],
    *,
    json: bool = False,
    model_name_or_path: str | None = None,
    model: str | None = None,
    max_answer_length: int = AnswerSettings.max_answer_length,
    trust_remote_code: bool = False,
    encoding: str | None = None,
    columns: dict[str, str] | None = None,
    several_answers: bool | None = None,
    **flags: str,
) -> None:
    """Show what a data set holds and what is wrong with it.

    Args:
        data: The file, or several with commas between.
        json: Print one JSON object.
        model_name_or_path: Also check the data against this model's tokenizer and the windows below.
        model: The same.
        max_answer_length: The most tokens in an answer.
        trust_remote_code: Let the tokenizer's own Python code run.
        encoding: The text encoding of the data. The default is to detect it.
        columns: A table's own names, as context=review,answer=human_ans_spans.
        several_answers: Read the listed answers of a question as the parts of one answer.
    """
    from mrc_ds.data import inspection

    windows, name = take(flags, WindowSettings), model_name_or_path or model
    options = {"encoding": encoding, "columns": columns, "several_answers": several_answers}
    found = inspection.inspect_files(data, windows, name, trust_remote_code, max_answer_length, **options)
    show(found if json else yaml.safe_dump(found, allow_unicode=True, sort_keys=False, width=200).rstrip())


@command()
def convert(
    data: tuple[str, ...],
    *,
    output: str,
    on_bad_record: OnBadRecord = "error",
    can_abstain: bool = False,
    encoding: str | None = None,
    columns: dict[str, str] | None = None,
    several_answers: bool | None = None,
    overwrite: bool = False,
) -> None:
    """Write data as it was read and mended.

    Args:
        data: The file, or several with commas between.
        output: The file to write. Its suffix chooses the format, such as .jsonl, .csv or .parquet.
        on_bad_record: error, or skip to move bad records to OUTPUT.skipped.jsonl.
        can_abstain: Write a blank answer as no answer. By default it is written as not labelled.
        encoding: The text encoding of the data. The default is to detect it.
        columns: A table's own names, as context=review,answer=human_ans_spans.
        several_answers: Read the listed answers of a question as the parts of one answer.
        overwrite: Replace a file that mrc-ds did not write. Never an input.
    """
    from mrc_ds.data.formats.output import writer_for
    from mrc_ds.data.reading.files import Use, read_files

    writer_for(Path(output))  # refuses a format that we cannot write, before the work
    outputs = Path(output), Path(f"{output}.skipped.jsonl")
    with Guard(data, overwrite).replacing(*outputs) as aside:
        reading = read_files(
            data,
            Use.CONVERT,
            on_bad_record=on_bad_record,
            encoding=encoding,
            columns=columns,
            can_abstain=can_abstain,
            several_answers=several_answers,
        )
        reading.write(aside)
    if reading.bad:
        log.warning("The %d bad records are listed in %s.", len(reading.bad), outputs[1])


@command()
def download(*names: str, output_dir: str = "data") -> None:
    """Download public data sets from their publishers.

    Args:
        names: Any of squad, cmrc2018, drcd, cjrc, xquad and squad_ja_fr.
        output_dir: Each set goes to a folder of its name in this one.
    """
    from mrc_ds.data.download import download_sets

    download_sets(names, Path(output_dir))
