"""`mrc-ds translate --endpoint`. tests/generation has the client's own tests."""

import json
from pathlib import Path

import pytest

from mrc_ds.chain.preparation import plan_preparation
from mrc_ds.chain.recipe import load_recipe
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.language_models.contract import LanguageModel, Reply
from mrc_ds.translation.by_endpoint import ChatTranslator
from tests.support.endpoint import endpoint
from tests.support.files import SAMPLE

SOURCE = "这座大桥于一九五七年建成通车，全长一千六百七十米。"
ENGLISH = "The bridge opened in 1957, and is 1,670 metres long."


def tagged(text):
    return f"<translation>{text}</translation>"


@pytest.fixture
def texts(tmp_path, monkeypatch):
    """The sample's English for each of its Chinese texts."""
    monkeypatch.chdir(tmp_path)
    zh, en = (read_files([SAMPLE / f"dev.{own}.json"], Use.TRANSLATE).examples for own in ("zh", "en"))
    return {
        f"<text>{a}</text>": b
        for one, other in zip(zh, en, strict=True)
        for a, b in zip(one.texts, other.texts, strict=True)
    }


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        (f"Here it is: {tagged(ENGLISH)} Note that I have converted the numerals.", ""),
        ("I'm sorry, but I cannot translate that.", "refused"),
        (tagged("I cannot help with this request, as it names a bridge."), "refused"),
        ("This sentence is about a bridge, and gives its length.", "no translation"),
        (tagged(f"Here is the English translation: {ENGLISH}"), "commentary"),
        (tagged(SOURCE), "not translated"),
        (tagged("Мост был открыт в 1957 году, его длина 1670 метров."), "in another script"),
        (tagged("A bridge."), "far too long or short"),
        (tagged(ENGLISH * 9), "far too long or short"),
    ],
)
def test_only_a_translation_is_taken_for_one(reply, fault):
    judged = ChatTranslator(LanguageModel("any"), "zh", "en")._judged(SOURCE, Reply(reply))
    assert judged.fault == fault
    assert fault or judged.text == ENGLISH


def test_a_text_that_was_refused_twice_is_left_out_and_a_later_run_asks_for_it_alone(texts, cli, caplog):
    once, twice = list(texts)[-2:]

    def reply(text):
        is_refused = asked.count(text) <= {once: 1, twice: 4}.get(text, 0)
        return "I cannot translate that." if is_refused else tagged(texts[text])

    def translate():
        cli(*words, "--endpoint", url)
        return {text for own in read_files(["en.json"], Use.TRANSLATE).examples for text in own.texts}

    with endpoint(reply) as (url, asked):
        words = "translate", SAMPLE / "dev.zh.json", "--source=zh", "--target=en", "--output=en.json", "--model=chat"
        assert json.loads(cli(*words, "--endpoint", url, "--dry_run"))["requests"] == len(texts)
        assert not asked
        assert translate() == set(texts.values()) - {texts[twice]}
        assert len(asked) == len(texts) + 2
        assert "1 texts were not translated, so their questions are left out: 1 × refused" in caplog.text
        assert translate() == set(texts.values()) - {texts[twice]}
        assert translate() == translate() == set(texts.values())
    assert asked[len(texts) + 2 :] == [twice] * 3


def test_a_model_that_does_not_translate_fails_early(texts, cli):
    with endpoint(lambda text: tagged(text[6:-7])) as (url, asked):
        words = SAMPLE / "train.zh.json", "--source=zh", "--target=en", "--output=en.json", "--model=chat"
        assert "16 × not translated" in cli("translate", *words, "--endpoint", url, status=1)
    assert (len(asked), Path("en.json").exists()) == (32, False)


def test_a_recipe_translates_through_an_endpoint_and_fetches_no_translator(texts, tiny, cli):
    with endpoint(lambda text: tagged(texts[text])) as (url, _):
        data = str(SAMPLE / "dev.zh.json")
        step = {
            "translate": data,
            "model": "chat",
            "endpoint": url,
            "source": "zh",
            "target": "en",
            "output": "en.json",
        }
        stage = {"name": "one", "head": "xlrc", "train_file": data, "train_translations": {"en": "en.json"}}
        settings = {"model_name_or_path": str(tiny), "max_steps": 1}
        Path("r.yaml").write_text(json.dumps({"settings": settings, "stages": [stage], "prepare": [step]}))
        recipe = load_recipe("r.yaml", None, {})
        assert list(plan_preparation(recipe, recipe.stages).models) == [str(tiny)]
        assert "finished" in cli("chain", "r.yaml")
