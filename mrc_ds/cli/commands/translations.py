"""Commands that make parallel corpora."""

from pathlib import Path
from typing import Any

from mrc_ds.cli.registry import command, show, take
from mrc_ds.runs.ownership import Guard
from mrc_ds.settings.generation import CONCURRENCY, TIMEOUT
from mrc_ds.settings.groups import FileSettings, Precision
from mrc_ds.system.errors import UserError
from mrc_ds.translation import aligner
from mrc_ds.translation.corpus import input_digests, is_corpus


@command(FileSettings)
def translate(
    data: tuple[str, ...],
    *,
    model: str | None = None,
    model_revision: str | None = None,
    source: str | None = None,
    target: str | None = None,
    output: str | None = None,
    batch_size: int = 32,
    num_beams: int | None = None,
    max_samples: int | None = None,
    endpoint: str | None = None,
    concurrency: int = CONCURRENCY,
    timeout: float = TIMEOUT,
    dry_run: bool = False,
    export_texts: str | None = None,
    import_texts: str | None = None,
    exported_texts: str | None = None,
    carry_answers: bool = False,
    align_model: str = aligner.DEFAULT_MODEL,
    align_model_revision: str | None = None,
    min_confidence: float = aligner.MIN_CONFIDENCE,
    trust_remote_code: bool = False,
    overwrite: bool = False,
    **flags: str,
) -> None:
    """Build one side of a parallel corpus. The same command resumes it.

    Args:
        data: The questions and passages to translate.
        model: A transformers translation model, or a chat model at --endpoint. With --import_texts, the service's name.
        model_revision: The branch, tag or commit of a Hub model.
        source: The language of the data, such as zh.
        target: The language to translate into.
        output: The file to write.
        batch_size: Sentences in one pass.
        num_beams: The width of the search. The default is the model's.
        max_samples: Translate only the first so many questions.
        endpoint: An OpenAI-compatible URL, as http://127.0.0.1:8000/v1. Its key is read from OPENAI_API_KEY.
        concurrency: Requests to it at a time.
        timeout: Seconds to wait for each.
        dry_run: Only count the requests and the tokens.
        export_texts: Only write the distinct texts to this file, one to a line, for a translation service.
        import_texts: Build the corpus from that file, translated line for line.
        exported_texts: The file that was translated. The default is to find it in the cache or beside the import.
        carry_answers: Also label the translation, as `mrc-ds align` does. OUTPUT.unlabelled.json keeps all of it.
        align_model: The multilingual encoder that aligns the words.
        align_model_revision: Its branch, tag or commit on the Hub.
        min_confidence: Questions whose label is less sure than this, from 0 to 1, are dropped.
        trust_remote_code: Let the model's own Python code run.
        overwrite: Replace a file that mrc-ds did not write, or that was edited. Never an input.
    """
    from mrc_ds.data.reading.files import Use, read_files
    from mrc_ds.translation import service

    guard = Guard([*data, import_texts, exported_texts, model, align_model], overwrite)
    reading = take(flags, FileSettings).reading()
    examples = read_files(data, Use.TRANSLATE, **reading).examples[:max_samples]
    if (endpoint or dry_run) and (export_texts or import_texts):
        raise UserError("--endpoint and --dry_run do not go with --export_texts or --import_texts.")
    if export_texts:
        service.export_texts(examples, Path(export_texts), guard)
        return
    if not (source and target and output and (model or import_texts)):
        raise UserError("`mrc-ds translate` needs --source, --target, --output, and --model or --import_texts.")
    if exported_texts and not import_texts:
        raise UserError("--exported_texts goes with --import_texts. To write the texts, pass --export_texts.")
    corpus = Path(f"{output}.unlabelled.json" if carry_answers else output)
    guard.check_files([corpus, Path(output)], is_corpus)  # `Output` tells a finished one from one that would be lost
    options: Any = {"batch_size": batch_size, "trust_remote_code": trust_remote_code, "overwrite": overwrite}
    if carry_answers:
        read_files(data, Use.TRAIN, **reading)  # data without answers is refused before it is translated
    if import_texts:
        exported = Path(exported_texts) if exported_texts else None
        importing: Any = {"exported": exported, "inputs": input_digests(data, reading), "overwrite": overwrite}
        service.import_texts(examples, Path(import_texts), corpus, source, target, model or "a service", **importing)
    else:
        from mrc_ds.translation.job import translate_examples

        translator: Any = {"model": model, "revision": model_revision, "num_beams": num_beams}
        translator |= {"endpoint": endpoint, "concurrency": concurrency, "timeout": timeout, "dry_run": dry_run}
        if cost := translate_examples(
            examples, corpus, source=source, target=target, inputs=data, reading=reading, **translator, **options
        ):
            show(cost)
    if carry_answers and not dry_run:
        options |= {"model": align_model, "revision": align_model_revision}
        options |= {"min_confidence": min_confidence, "max_samples": max_samples}
        show(aligner.align_files(data, corpus, Path(output), **options, **reading))


@command(FileSettings)
def align(
    labelled: tuple[str, ...],
    translation: str,
    *,
    output: str,
    model: str = aligner.DEFAULT_MODEL,
    model_revision: str | None = None,
    min_confidence: float = aligner.MIN_CONFIDENCE,
    batch_size: int = 32,
    precision: Precision | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
    **flags: str,
) -> None:
    """Label a translation with the answers of its original, by word alignment. The same command resumes it.

    Args:
        labelled: The original, with its answers.
        translation: Its translation, with the same question ids. Any answers in it are ignored.
        output: The file to write. It is ordinary training data.
        model: A multilingual encoder.
        model_revision: The branch, tag or commit of a Hub model.
        min_confidence: Questions whose label is less sure than this, from 0 to 1, are dropped.
        batch_size: Windows in one pass.
        precision: fp16, bf16 or fp32. The default is the one in which the model would answer.
        trust_remote_code: Let the model's own Python code run.
        overwrite: Replace a file that mrc-ds did not write, or that was edited. Never an input.
    """
    Guard([*labelled, translation, model], overwrite).check_files([Path(output)], is_corpus)
    counts = aligner.align_files(
        labelled,
        Path(translation),
        Path(output),
        model=model,
        revision=model_revision,
        min_confidence=min_confidence,
        batch_size=batch_size,
        precision=precision,
        trust_remote_code=trust_remote_code,
        overwrite=overwrite,
        **take(flags, FileSettings).reading(),
    )
    show(counts)
