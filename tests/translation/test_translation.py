import json
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
import sacrebleu
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer

from mrc_ds import Reader, UserError
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.data.reading.translations import join_translations
from mrc_ds.system.files import value_digest
from mrc_ds.system.journal import Journal
from mrc_ds.translation.languages import set_direction
from mrc_ds.translation.translator import Translator
from tests.support.files import SAMPLE, XLRC, read_json, read_lines, shared, write_lines
from tests.support.launching import assert_finished, job, run_jobs
from tests.support.translators import make_translator

CPU, T5 = torch.device("cpu"), "google-t5/t5-small"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("translators")
    return {family: str(make_translator(root / family, family)) for family in ("marian", "m2m100", "nllb", "madlad")}


def spied(translator):
    """The tokens that go into the model and come out of it."""
    calls, generate = [], translator.model.generate

    def watched(**inputs):
        output = generate(**inputs)
        calls.append(
            [
                [translator.tokenizer.convert_ids_to_tokens(row) for row in ids.tolist()]
                for ids in (inputs["input_ids"], output)
            ]
        )
        return output

    translator.model.generate = watched
    return calls


@pytest.mark.parametrize(
    ("family", "source", "target", "in_input", "first_output"),
    [
        ("marian", "zh", "ja", ">>jpn<<", None),
        ("m2m100", "zh", "ja", "__zh__", "__ja__"),
        ("nllb", "zh", "ja", "zho_Hans", "jpn_Jpan"),
        ("nllb", "zh-TW", "ar", "zho_Hant", "arb_Arab"),
        ("nllb", "yue_Hant", "en", "yue_Hant", "eng_Latn"),
        ("madlad", "zh", "en", "<2en>", None),
        ("madlad", "en", "zh-TW", "<2zh_Hant>", None),
    ],
)
def test_each_family_is_told_its_languages(models, family, source, target, in_input, first_output):
    translator = Translator(models[family], source, target, device=CPU)
    calls = spied(translator)
    (translated,) = translator.translate(["图书馆在河的西岸。"]).values()
    assert translated
    assert first_output is None or first_output not in translated
    (inputs,), (outputs,) = calls[0]
    assert in_input in "".join(inputs[:12])
    assert first_output in (None, outputs[1])


def test_nllb_takes_the_short_codes_that_do_not_follow_from_a_script(models):
    tokenizer, config = AutoTokenizer.from_pretrained(models["nllb"]), AutoConfig.from_pretrained(models["nllb"])
    codes = {"ko": "kor_Hang", "ko-KR": "kor_Hang", "tl": "tgl_Latn", "fil": "tgl_Latn", "uz": "uzn_Latn"}
    codes |= {"az": "azj_Latn", "mn": "khk_Cyrl", "ne": "npi_Deva", "sq": "als_Latn", "ps": "pbt_Arab"}
    for language, code in codes.items():
        first_token = set_direction(tokenizer, config, language, language).first_token
        assert (tokenizer.src_lang, tokenizer.convert_ids_to_tokens(first_token)) == (code, code)
    with pytest.raises(UserError, match="no code for the language uz-Cyrl"):
        set_direction(tokenizer, config, "en", "uz-Cyrl")


def test_languages_that_a_model_lacks_are_refused(models):
    for model, source, target, message in [
        (models["m2m100"], "zh", "tlh", "no code for the language tlh"),
        (models["marian"], "de", "ja", "translates zh to mul"),
        (T5, "zh", "en", "It knows: en to de"),
    ]:
        with pytest.raises(UserError, match=message):
            Translator(model, source, target, device=CPU)


def test_nothing_is_cut_off_and_each_sentence_is_translated_once(models):
    translator = Translator(models["m2m100"], "zh", "en", device=CPU)
    text = "镇图书馆建于1987年。" * 3 + "渡轮每天出发，" * 40 + "桥" * 300
    pieces = translator.pieces(text)
    assert "".join(pieces) == text
    assert max(map(translator.length, pieces)) <= 24
    batches = translator.batches(pieces, 4)
    flat = [piece for batch in batches for piece in batch]
    assert sorted(flat) == sorted(set(pieces))
    assert [*map(translator.length, flat)] == sorted(map(translator.length, flat), reverse=True)


def test_the_journal_of_an_earlier_release_serves_where_the_cuts_are_the_same(models, tmp_path, cli, caplog):
    data = write_lines(tmp_path / "d.jsonl", [{"question": "何时？", "context": "河很宽。桥建于宋代。1987年重修。"}])
    journals = tmp_path / "en.json.parts" / value_digest([models["m2m100"], "zh", "en", None])[:12]
    journals.mkdir(parents=True)
    done = {"何时？": "__en__ When?", "河很宽。": "__en__ It is wide.", "桥建于宋代。1987年重修。": "Half of it."}
    write_lines(journals / "rank-0.jsonl", [done])
    cli("translate", data, "--model", models["m2m100"], "--source=zh", "--target=en", "--output", tmp_path / "en.json")
    assert "14 of 21 characters are left" in caplog.text
    made = Translator(models["m2m100"], "zh", "en", device=CPU).translate(["桥建于宋代。1987年重修。"])
    (example,) = read_files([tmp_path / "en.json"], Use.TRANSLATE).examples
    assert (example.question, example.context) == ("When?", " ".join(["It is wide.", *made.values()]))


@pytest.mark.parametrize("damage", ["model.safetensors", "pytorch_model.bin", "sentencepiece.bpe.model", "a layer"])
def test_a_damaged_translator_gives_one_message(models, tmp_path, cli, damage):
    folder = shutil.copytree(models["m2m100"], tmp_path / "model")
    weights = load_file(f"{models['m2m100']}/model.safetensors")
    if damage == "pytorch_model.bin":
        (folder / "model.safetensors").unlink()
        torch.save(weights, folder / damage)
    if damage == "a layer":
        save_file({key: value for key, value in weights.items() if ".fc1." not in key}, folder / "model.safetensors")
    else:
        (folder / damage).write_bytes((folder / damage).read_bytes()[:5001])
    flags = "--model", folder, "--source=zh", "--target=en", "--output", tmp_path / "en.json"
    message = cli("translate", SAMPLE / "dev.zh.json", *flags, status=2).splitlines()[-1]
    assert ("lacks 4 of its weights" if damage == "a layer" else "damaged or cut short") in message


def test_an_output_that_reaches_the_limit_is_translated_in_halves():
    translator = Translator(T5, "en", "de", device=CPU, num_beams=1)
    translator.limit = 14
    text = "The library opened in 1987, and the bridge was built in 1902."
    assert all(year in translator.translate_batch([text])[text] for year in ("1987", "1902"))


def test_t5_really_translates_and_resumes_after_a_kill(tmp_path, cli, caplog):
    command = [
        "translate",
        SAMPLE / "dev.en.json",
        "--model",
        T5,
        "--source=en",
        "--target=de",
        "--batch_size=2",
        "--num_beams=1",
    ]
    cli(*command, "--output", tmp_path / "whole.json")
    with subprocess.Popen([sys.executable, "-m", "mrc_ds", *command, "--output", tmp_path / "killed.json"]) as process:
        while (
            process.poll() is None
            and sum(path.read_text().count("}\n") for path in tmp_path.glob("*.parts/*/*.jsonl")) < 4
        ):
            time.sleep(0.02)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    (journal,) = tmp_path.glob("*.parts/*/*.jsonl")
    finished = sum(map(len, Journal(journal.parent)))
    journal.write_text(journal.read_text() + '{"torn by the ki')
    cli(*command, "--output", tmp_path / "killed.json")
    left, total = map(int, re.findall(r"(\d+) of (\d+) characters are left", caplog.text)[-1])
    assert 0 < finished == total - left
    assert (tmp_path / "killed.json").read_bytes() == (tmp_path / "whole.json").read_bytes()
    corpus = read_json(tmp_path / "whole.json")
    assert [corpus["translation"][key] for key in ("model", "source", "target")] == [T5, "en", "de"]
    assert "Deutschland" in corpus["data"][1]["paragraphs"][0]["context"]
    assert not list(tmp_path.glob("*.parts"))
    cli(*command, "--output", tmp_path / "killed.json")
    assert "killed.json is finished" in caplog.text


@pytest.mark.full
def test_t5_on_xquad_comes_near_the_human_german(tmp_path, cli):
    flags = "--model", T5, "--source=en", "--target=de", "--max_samples=100", "--output", tmp_path / "de.json"
    cli("translate", shared("data/xquad/en.json.gz"), *flags)
    made, human = (
        read_files([path], Use.TRANSLATE).examples[:100]
        for path in (tmp_path / "de.json", shared("data/xquad/de.json.gz"))
    )
    pairs = {ours.context: theirs.context for ours, theirs in zip(made, human, strict=True)}
    assert sacrebleu.corpus_chrf(list(pairs), [list(pairs.values())]).score > 50


def test_two_ranks_write_the_file_that_one_does(models, tmp_path, cli):
    command = [
        "translate",
        SAMPLE / "dev.zh.json",
        "--model",
        models["m2m100"],
        "--source=zh",
        "--target=en",
        "--batch_size=5",
    ]
    cli(*command, "--output", tmp_path / "one.json")
    assert_finished(
        run_jobs(tmp_path, {"two": job({}) | {"words": [*command, "--output", tmp_path / "two.json"]}})["two"]
    )
    assert (tmp_path / "two.json").read_bytes() == (tmp_path / "one.json").read_bytes()
    (tmp_path / "mine.json").write_text("{}")
    assert "did not write it" in cli(*command, "--output", tmp_path / "mine.json", status=2)


def test_a_service_gets_the_texts_and_gives_a_corpus(tmp_path, cli):
    rows = [
        {"id": id, "question": q, "context": c}
        for id, q, c in (("a", "who?", "one\ntwo"), ("b", "why?", "one\ntwo"), ("c", "who?", "x"))
    ]
    data = write_lines(tmp_path / "d.jsonl", rows)
    cli("translate", data, "--export_texts", tmp_path / "out.txt")
    assert (tmp_path / "out.txt").read_text() == "one two\nwho?\nwhy?\nx\n"
    (tmp_path / "in.txt").write_text("ONE TWO\r\nWHO?\r\n\r\nWHY?\r\nX", encoding="utf-16")
    command = (
        "translate",
        data,
        "--import_texts",
        tmp_path / "in.txt",
        "--source=en",
        "--target=up",
        "--output",
        tmp_path / "up.json",
    )
    cli(*command)
    examples = read_files([data], Use.PREDICT).examples[::-1]
    join_translations([examples], {"up": tmp_path / "up.json"}, on_bad_record="error", encoding=None)
    assert [example.translations["up"] for example in examples] == [
        ("WHO?", "X"),
        ("WHY?", "ONE TWO"),
        ("WHO?", "ONE TWO"),
    ]
    (tmp_path / "in.txt").write_text("ONE\nTWO\nWHO?\nWHY?\nX")
    assert "has 5 lines of text, but the data has 4" in cli(*command, status=2)


def test_answering_takes_translations_a_model_or_neither(trained, models, tmp_path, cli, caplog):
    model, question, context = trained(**XLRC) / "model", "桥有多长？", "这座桥全长120米。"
    reader = Reader.from_pretrained(model)
    bare = [reader.answer(question, context) for _ in range(2)]
    assert caplog.text.count("accuracy may drop") == 1
    made = {x: Translator(models["m2m100"], "zh", x, device=CPU).translate([question, context]) for x in ("en", "ja")}
    texts = {language: [done[question], done[context]] for language, done in made.items()}
    given = reader.answer(question, context, translations=texts)
    assert given.score != bare[0].score
    assert reader.answer(question, context, translation_model=models["m2m100"], translate_from="zh") == given
    asked = "ask", model, "--question", question, "--context", context
    assert json.loads(cli(*asked, "--translations", json.dumps(texts))) == given.to_dict()
    assert json.loads(cli(*asked, "--translation_model", models["m2m100"], "--translate_from=zh")) == given.to_dict()
    assert "en, ja, not in de" in cli(*asked, "--translations", '{"de": ["a", "b"]}', status=2)

    cli(
        "predict",
        model,
        SAMPLE / "dev.zh.json",
        "--translations",
        XLRC["validation_translations"],
        "--output_dir",
        tmp_path,
    )
    assert read_json(tmp_path / "predictions.json") == read_json(trained(**XLRC) / "predictions.json")
    mixed = (
        "--translations",
        f"en={SAMPLE}/dev.en.json",
        "--translation_model",
        f"ja={models['m2m100']}",
        "--translate_from=zh",
    )
    cli("predict", model, SAMPLE / "dev.zh.json", *mixed, "--output_dir", tmp_path)
    assert all(row["translations"].keys() == {"en", "ja"} for row in read_lines(tmp_path / "questions.jsonl"))
