"""A real trained reader, and questions for it."""

from functools import cache

from mrc_ds.data.reading.files import Use, read_files
from tests.support.files import shared

SQUAD_MODEL = "distilbert/distilbert-base-cased-distilled-squad"
QUESTION = "How long is the bridge?"
PASSAGES = ["banana", "", "The mill was built in 1901. It is 14 metres tall.", "The granite bridge is 120 metres long."]


@cache
def squad_reader():
    from mrc_ds import Reader

    return Reader.from_pretrained(SQUAD_MODEL)


@cache
def xquad(language):
    return read_files([shared(f"data/xquad/{language}.json.gz")], Use.SCORE).examples
