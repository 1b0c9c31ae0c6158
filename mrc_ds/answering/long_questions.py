"""A window has room for only so much of a question. Whoever asks a longer one should be told."""

from mrc_ds.answering.reader import Reader


def part_read(reader: Reader, question: str) -> str | None:
    """The start of the question that the model reads, or None if it reads all of it."""
    windower = reader.windower
    tokens, template = windower.tokenizer.tokenize([question])[question], windower.tokenizer.template
    frames = windower.frames(tokens.ids.tolist(), tokens, windower.settings.max_seq_length)
    kept = len(frames.head) - len(template.before) - len(template.between)
    return question[: tokens.ends[kept - 1]] if kept < len(tokens.ids) else None
