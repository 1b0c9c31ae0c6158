"""Commands for a trained model."""

from pathlib import Path

from mrc_ds.cli.registry import command, show, take
from mrc_ds.settings.flags import checked_layer
from mrc_ds.settings.groups import AnswerSettings, MetricSettings, OnBadRecord, Precision, WindowSettings
from mrc_ds.system import memory
from mrc_ds.system.values import json_object


@command(WindowSettings, AnswerSettings, MetricSettings)
def predict(
    model: str,
    data: tuple[str, ...],
    *,
    output_dir: str,
    translations: dict[str, str] | None = None,
    translation_model: dict[str, str] | None = None,
    translate_from: str | None = None,
    max_eval_samples: int | None = None,
    per_device_eval_batch_size: int = 32,
    precision: Precision | None = None,
    model_revision: str | None = None,
    trust_remote_code: bool = False,
    on_bad_record: OnBadRecord = "error",
    encoding: str | None = None,
    **flags: str,
) -> None:
    """Answer a file of questions, and score the answers if it has references.

    The window and answer settings below default to those stored with the model.

    Args:
        model: A run's model/, a transformers question-answering model, or the Hub name of either.
        data: The questions.
        output_dir: Where the predictions go.
        translations: For XLRC or --xlrc_carry, as en=a.json,ja=b.json.
        translation_model: Makes the missing translations. One model, or one per language as en=A,ja=B.
        translate_from: The language of the questions, for the translation model.
        max_eval_samples: Answer only the first so many questions.
        per_device_eval_batch_size: Windows in one pass.
        precision: fp16, bf16 or fp32. The default is half precision on a GPU.
        model_revision: The branch, tag or commit of a Hub model.
        trust_remote_code: Let the model's own Python code run.
        on_bad_record: error, or skip to list bad records and still count them.
        encoding: The text encoding of the files. The default is to detect it.
    """
    metric = take(flags, MetricSettings)
    settings = checked_layer(flags)
    from mrc_ds.answering import predicting
    from mrc_ds.answering.reader import Reader

    options = {"on_bad_record": on_bad_record, "encoding": encoding}
    examples, skipped = predicting.read_questions(data, translations or {}, max_eval_samples, **options)
    predicting.check_output(Path(output_dir))
    reader = Reader.from_pretrained(
        model,
        revision=model_revision,
        precision=precision,
        batch_size=per_device_eval_batch_size,
        trust_remote_code=trust_remote_code,
        **settings,
    )
    memory.reuse_freed_tensors()
    examples = reader.translated(examples, translation_model, translate_from)
    show(predicting.predict(reader, examples, skipped, Path(output_dir), metric))


@command(WindowSettings, AnswerSettings)
def ask(
    model: str,
    *,
    question: str,
    context: str,
    top_k: int | None = None,
    translations: str | None = None,
    translation_model: dict[str, str] | None = None,
    translate_from: str | None = None,
    trust_remote_code: bool = False,
    **flags: str,
) -> None:
    """Answer one question.

    The window and answer settings below default to those stored with the model.

    Args:
        model: A run's model/, a transformers question-answering model, or the Hub name of either.
        question: The question.
        context: The passage.
        top_k: Print a list of the best so many answers.
        translations: For XLRC or --xlrc_carry, a JSON object that maps each language to its [question, context].
        translation_model: Makes the missing translations. One model, or one per language as en=A,ja=B.
        translate_from: The language of the question, for the translation model.
        trust_remote_code: Let the model's own Python code run.
    """
    given = json_object(translations or "{}", "--translations")
    from mrc_ds.answering.reader import Reader

    reader = Reader.from_pretrained(model, trust_remote_code=trust_remote_code, **checked_layer(flags))
    translating = {"translations": given, "translation_model": translation_model, "translate_from": translate_from}
    answers = [vars(answer) for answer in reader.answer(question, context, top_k=top_k or 1, **translating)]
    show(answers if top_k else answers[0])


@command()
def export(model: str, *, output_dir: str, trust_remote_code: bool = False) -> None:
    """Write a span model for AutoModelForQuestionAnswering.

    Args:
        model: A run's model/.
        output_dir: A new or empty folder.
        trust_remote_code: Let the model's own Python code run.
    """
    from mrc_ds.modeling import export as exporting
    from mrc_ds.system.hub import model_folder

    exporting.export(model_folder(model), Path(output_dir), trust_remote_code)
