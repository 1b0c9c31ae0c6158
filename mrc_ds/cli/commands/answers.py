"""Commands that answer questions."""

import signal
from pathlib import Path
from typing import Any, cast

from mrc_ds.cli.registry import command, open_index, open_reader, show, take
from mrc_ds.runs.ownership import Guard
from mrc_ds.settings.flags import checked_layer
from mrc_ds.settings.groups import AnswerSettings, FileSettings, MetricSettings, Precision, WindowSettings
from mrc_ds.system import ranks, signals
from mrc_ds.system.errors import Interrupted, UserError
from mrc_ds.system.values import json_object


@command(FileSettings, WindowSettings, AnswerSettings, MetricSettings)
def predict(
    model: str,
    data: tuple[str, ...],
    *,
    output_dir: str,
    several_passages: bool = False,
    index: str | None = None,
    top_passages: int | None = None,
    translations: dict[str, str] | None = None,
    translation_model: dict[str, str] | None = None,
    translate_from: str | None = None,
    max_eval_samples: int | None = None,
    per_device_eval_batch_size: int = 32,
    precision: Precision | None = None,
    model_revision: str | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
    **flags: str,
) -> None:
    """Answer a file of questions, and score the answers if it has references.

    The window and answer settings below default to those stored with the model.

    Args:
        model: A run's model/ or checkpoint, an ONNX export, or a transformers QA model; a folder or a Hub name.
        data: The questions. Files with commas between are one set; a=x.json,b=y.json are sets that are scored apart.
        output_dir: Where the predictions go. Those of a named set go in eval/NAME.
        several_passages: Each question has a list of passages, or a row for each, and gets one ranking over them.
        index: A folder of `mrc-ds index`, in which each question's passages are searched for.
        top_passages: How many of those are read. The default is 10, or what `tune` has found.
        translations: For XLRC or --xlrc_carry, as en=a.json,ja=b.json.
        translation_model: Makes the missing translations. One model, or one per language as en=A,ja=B.
        translate_from: The language of the questions, for the translation model.
        max_eval_samples: Answer only the first so many questions.
        per_device_eval_batch_size: Windows in one pass.
        precision: fp16, bf16 or fp32. The default is half precision on a GPU.
        model_revision: The branch, tag or commit of a Hub model.
        trust_remote_code: Let the model's own Python code run.
        overwrite: Replace a file that mrc-ds did not write. Never an input.
    """
    metric, reading = take(flags, MetricSettings), take(flags, FileSettings).reading()
    checked_layer(flags)
    from mrc_ds.answering import prediction, retrieved

    files, output = prediction.named_sets(data), Path(output_dir)
    collection = open_index(index, top_passages, trust_remote_code)
    several_passages = several_passages or bool(index)
    if several_passages and (translations or reading.pop("on_bad_record") != "error" or ranks.size() > 1):
        raise UserError(
            "--several_passages and --index run in one process, without --translations or --on_bad_record skip."
        )
    prediction.check_limit(max_eval_samples)

    def read(**options: Any) -> dict[str, Any]:
        if not several_passages:
            return prediction.read_sets(files, translations or {}, max_eval_samples, **options)
        options["needs_passages"] = not index
        return {name: retrieved.read_retrieved(own, **options)[:max_eval_samples] for name, own in files.items()}

    sets = read(**reading)
    inputs = [model, index, *(path for own in files.values() for path in own), *(translations or {}).values()]
    guard = Guard(inputs, overwrite)
    prediction.check_output(output, files, guard)
    loading = {"revision": model_revision, "precision": precision, "batch_size": per_device_eval_batch_size}
    reader = open_reader(model, flags, trust_remote_code, **loading)
    answered = {}
    for name, questions in sets.items():
        examples = [question.example for question in questions] if several_passages else questions[0]
        if reading["several_answers"] is None and reader.reads_lists_as_parts(examples):
            questions = read(**reading | {"several_answers": True})[name]
        if several_passages:
            translating = {"translation_model": translation_model, "translate_from": translate_from}
            if collection is not None:
                questions, reader = (
                    retrieved.searched(reader, collection, questions, top_passages),
                    reader.for_documents(),
                )
            answered[name] = retrieved.answer_retrieved(reader, questions, metric, **translating)
        else:
            examples = reader.translated(questions[0], translation_model, translate_from)
            if results := prediction.answer_set(reader, examples, questions[1], metric):
                answered[name] = results
    folders = {name: prediction.folder_of(name, output) for name in answered}
    prediction.write_sets({folders[name]: results for name, results in answered.items()}, guard)
    found = {name: results.summary(folders[name]) for name, results in answered.items()}
    show(found.get("", found))


@command(WindowSettings, AnswerSettings)
def ask(
    model: str,
    *,
    question: str,
    context: str = cast(str, None),  # as `str | None`, it would take the passage "none" for no passage
    passages: str | None = None,
    index: str | None = None,
    top_passages: int | None = None,
    top_k: int | None = None,
    translations: str | None = None,
    translation_model: dict[str, str] | None = None,
    translate_from: str | None = None,
    model_revision: str | None = None,
    trust_remote_code: bool = False,
    **flags: str,
) -> None:
    """Answer one question, from one passage, several, or a whole collection.

    A model that gives answers of several spans prints a list of the answer's parts, unless --top_k is given.
    The window and answer settings below default to those stored with the model.

    Args:
        model: A run's model/ or checkpoint, an ONNX export, or a transformers QA model; a folder or a Hub name.
        question: The question.
        context: The passage.
        passages: In its place, a folder, files as a.txt,b.pdf, or a list of texts in JSON. Prints the best answers.
        index: A folder of `mrc-ds index`, in which the passages are searched for.
        top_passages: How many of those are read. The default is 10, or what `tune` has found.
        top_k: Print a list of the best so many answers. With --passages or --index, the default is 3.
        translations: For XLRC or --xlrc_carry, a JSON object that maps each language to its [question, context].
        translation_model: Makes the missing translations. One model, or one per language as en=A,ja=B.
        translate_from: The language of the question, for the translation model.
        model_revision: The branch, tag or commit of a Hub model.
        trust_remote_code: Let the model's own Python code run.
    """
    if [context, passages, index].count(None) != 2:
        raise UserError("`mrc-ds ask` needs one of --index, --context or --passages. See `mrc-ds ask --help`.")
    if context is None and translations:
        raise UserError("--translations belongs to one --context. For several passages, use --translation_model.")
    collection = open_index(index, top_passages, trust_remote_code)
    given = json_object(translations or "{}", "--translations")
    from mrc_ds.answering.passages import Passages

    several = None if passages is None else Passages.named(passages)
    reader = open_reader(model, flags, trust_remote_code, revision=model_revision)
    translating: dict[str, Any] = {"translation_model": translation_model, "translate_from": translate_from}
    in_parts = reader.spec.tagger and top_k is None
    if collection is not None:
        several, reader = Passages(reader.search(collection, question, top_passages)), reader.for_documents()
    if several:
        show(several.ask(reader, question, 3 if top_k is None else top_k, in_parts, **translating))
    elif in_parts:
        show([part.to_dict() for part in reader.answer_all(question, context, translations=given, **translating)])
    else:
        answers = reader.answer(question, context, top_k=top_k or 1, translations=given, **translating)
        show([answer.to_dict() for answer in answers] if top_k else answers[0].to_dict())


@command(WindowSettings, AnswerSettings)
def extract(
    model: str,
    docs: str,
    *,
    questions: str,
    output: str,
    per_device_eval_batch_size: int = 32,
    precision: Precision | None = None,
    model_revision: str | None = None,
    trust_remote_code: bool = False,
    encoding: str | None = None,
    overwrite: bool = False,
    **flags: str,
) -> None:
    """Ask the same questions of each document in a folder, and write the answers as a table.

    The same command goes on where it stopped, reads only what is new, and keeps all that you have changed in the table.
    The window and answer settings below default to those stored with the model.

    Args:
        model: A run's model/ or checkpoint, an ONNX export, or a transformers QA model; a folder or a Hub name.
        docs: A folder of text, Markdown, PDF and Word files, with its subfolders; or one such file.
        questions: A YAML file that maps each column's name to its question, or to {question, type, several, order}.
        output: The table. Its name ends in .csv, .tsv, .xlsx or .jsonl.
        per_device_eval_batch_size: Windows in one pass.
        precision: fp16, bf16 or fp32. The default is half precision on a GPU.
        model_revision: The branch, tag or commit of a Hub model.
        trust_remote_code: Let the model's own Python code run.
        encoding: The encoding of the text files that are not Unicode. The default is to detect each one's.
        overwrite: Write the table anew, without your changes, also if mrc-ds did not write it. Never an input.
    """
    checked_layer(flags)
    from mrc_ds.tables.extraction import Extraction

    loading = {"revision": model_revision, "precision": precision, "batch_size": per_device_eval_batch_size}
    try:
        with signals.ending_at_once():
            job = Extraction(model, Path(docs), Path(questions), Path(output), encoding, overwrite)
            show(job.run(open_reader(model, flags, trust_remote_code, **loading)))
    except KeyboardInterrupt:
        raise Interrupted(signal.SIGINT) from None
