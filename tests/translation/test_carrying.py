"""Carried answers: the alignment, what a translation says of the target, and the translation's own loss."""

import json

import pytest
import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

from mrc_ds import Reader, Settings, fit
from mrc_ds.data.examples import Example, Reference, Translation
from mrc_ds.data.windows.windower import Windower
from mrc_ds.modeling.carried_answers import answer_chances
from mrc_ds.ops import alignment as aligning
from mrc_ds.ops.alignment import Alignment
from mrc_ds.settings.groups import WindowSettings
from mrc_ds.training.objective import Objective
from mrc_ds.training.techniques.translations import TranslationLoss
from tests.support.files import (
    DEV_TRANSLATIONS,
    SAMPLE,
    XLRC,
    logged,
    quick_settings,
    read_json,
    read_lines,
    write_lines,
)
from tests.support.logits import CONTEXT
from tests.support.models import gradients, model_from


def test_the_shares_equal_their_definition():
    torch.manual_seed(0)
    target, source, q = torch.randn(30, 64) + 3, torch.randn(40, 64) - 1, torch.zeros(40)
    q[7:12] = 1
    x_t, x_m = (torch.nn.functional.normalize(x - x.mean(0)) for x in (target, source))
    apart = ((torch.arange(30)[:, None] + 0.5) / 30 - (torch.arange(40) + 0.5) / 40).abs() * 40 / 60
    cosines = x_t @ x_m.T
    s = 40 * cosines - 20 * apart
    alignment = Alignment(target, source)
    torch.testing.assert_close(alignment.shares(slice(7, 12)), (s.softmax(1) @ q + (s.softmax(0) @ q).clamp(max=1)) / 2)
    chances = torch.rand(40, 3)
    torch.testing.assert_close(alignment.carried(chances), (s.softmax(1) + s.softmax(0)) / 2 @ chances)
    assert alignment.likeness() == pytest.approx(
        float((cosines.amax(1) * (apart[range(30), cosines.argmax(1)] < 0.15)).mean())
    )


def test_in_a_long_passage_only_the_likely_tokens_are_carried(monkeypatch):
    torch.manual_seed(0)
    source, logits = torch.randn(200, 64), torch.zeros(200, 2)
    logits[150, 0] = logits[153, 1] = 14
    alignment, chances = Alignment(source + 0.3 * torch.randn(200, 64), source), answer_chances(logits, -torch.inf)
    whole = alignment.carried(chances)
    monkeypatch.setattr(aligning, "_MOST_ROWS", 16)
    torch.testing.assert_close(alignment.carried(chances), whole, atol=1e-3, rtol=0)
    assert whole.argmax(0)[:2].tolist() == [150, 153]
    assert (whole[:, 2] > 0.5).nonzero().flatten().tolist() == [150, 151, 152, 153]
    assert answer_chances(logits, null=50.0).max() < 1e-4  # the translation has no answer, and so says nothing


@torch.no_grad()
def fruit_picker(encoder, folder):
    """A reader whose states are its words' embeddings. It answers 红苹果, but likes 绿西瓜 a little better."""
    model, tokenizer = AutoModelForQuestionAnswering.from_pretrained(encoder), AutoTokenizer.from_pretrained(encoder)
    for name, weight in model.named_parameters():
        weight.fill_(name.endswith("LayerNorm.weight"))
    words = model.get_input_embeddings().weight.normal_(generator=torch.Generator().manual_seed(0))
    words[:, :4] = 0
    words[tokenizer.convert_tokens_to_ids(list("红果绿瓜"))] = torch.eye(4, words.shape[1])
    model.qa_outputs.weight[:, :4] = torch.tensor([[1, 0, 1.2, 0], [0, 1, 0, 1.2]])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_a_span_model_takes_the_answer_that_it_can_find_only_in_the_translation(encoders, tmp_path, cli):
    """What distracts the reader stands only in the target, somewhere among several windows."""

    def file(name, text, places):
        contexts = [CONTEXT[:at] + text + CONTEXT[at:] for at in places]
        rows = [
            {"id": n, "question": "？", "context": context, "answer": "红苹果"} for n, context in enumerate(contexts)
        ]
        return write_lines(tmp_path / name, rows), contexts

    start = fruit_picker(encoders("bert"), tmp_path / "start")
    fit(Settings(**quick_settings(start, tmp_path / "run", max_steps=0, max_seq_length=32, validation_file=None)))
    model = tmp_path / "run/model"
    target, contexts = file("t.jsonl", "红苹果，绿西瓜", (7, 55, 31))
    source, translated = file("s.jsonl", "红苹果，有一个", (7, 55))
    command = "predict", model, target, "--output_dir", tmp_path / "out", "--per_device_eval_batch_size=3"
    assert json.loads(cli(*command))["exact_match"] == 0
    alone = read_json(tmp_path / "out/predictions.json")
    metrics = json.loads(cli(*command, "--xlrc_carry", "--translations", f"xx={source}", "--xlrc_carry_weight=0"))
    assert metrics["carried"] == {
        "questions_with_votes": 2,
        "questions_without_translation": 1,
        "unlike_translations": 0,
    }
    assert read_json(tmp_path / "out/predictions.json") == alone

    reader = Reader.from_pretrained(model, xlrc_carry=True)
    assert reader.answer("？", contexts[1], translations={"xx": ("？", translated[1])}).text == "红苹果"
    for useless in (None, {"xx": ("", "")}):
        assert reader.answer("？", contexts[1], translations=useless).text == alone["1"]
    assert json.loads(cli("tune", tmp_path / "out", "--model", model))["answers"]["gates"].keys() == {"xx"}
    cli(*command, "--translations", f"xx={source}")  # the model now carries by itself
    assert list(read_json(tmp_path / "out/predictions.json").values())[:2] == ["红苹果"] * 2


@pytest.mark.parametrize("head", ["span", "xlrc", "esp+xlrc"])
def test_a_labelled_translation_adds_the_loss_that_it_would_have_alone(encoders, head):
    english = Example("e", "where?", "it is by the river, in town.", (Reference("river", 13),))
    example = Example("q", "哪里？", "它在河边，镇上。", (Reference("河边", 2),))
    example.translations.update(en=Translation(english.question, english.context), ja=Translation("どこ？", "川だ。"))
    example.translation_references["en"] = english.references
    languages = ("en", "ja") * ("xlrc" in head)
    model = model_from(encoders("bert"), head, languages=languages, yes_no=True).double()
    target, alone = Windower(encoders.tokenizer("bert"), WindowSettings()).cut([example, english])
    wanted = [Objective(model).losses(model.pack([window]))["loss"] for window in (target, alone)]

    technique = TranslationLoss(Settings(answer_windows_only=True))
    batch = model.pack(technique.windows([target]))
    assert batch.windows.runs == {"span": 2, "xlrc": 3, "esp+xlrc": 4}[head]  # encoded once, unless its input differs
    losses, parameters = Objective(model, [technique]).losses(batch), list(model.parameters())
    torch.testing.assert_close(losses["loss_translation"], wanted[1])
    torch.testing.assert_close(gradients(losses["loss"], parameters), gradients(sum(wanted), parameters))


def test_a_run_carries_in_its_evaluation_as_predict_does(trained, tmp_path, cli):
    run = trained(**XLRC, xlrc_carry=True)
    assert min(logged(run, "loss_translation")) > 0
    assert read_json(run / "metrics.json")["carried"]["questions_without_translation"] == 0
    cli("predict", run / "model", SAMPLE / "dev.zh.json", "--translations", DEV_TRANSLATIONS, "--output_dir", tmp_path)
    assert read_json(tmp_path / "predictions.json") == read_json(run / "predictions.json")


def test_a_run_fits_its_gates_and_says_what_its_translations_were_worth(trained, tmp_path, cli):
    run = trained(**XLRC, xlrc_carry=True, xlrc_carry_floor=0)
    stored, metrics = read_json(run / "model/config.json"), read_json(run / "metrics.json")
    gates = stored["mrc_ds"]["answers"]["gates"]
    assert {language: len(numbers) for language, numbers in gates.items()} == {"en": 19, "ja": 19}
    assert gates["en"] != gates["ja"]
    assert (stored["format_version"], metrics["format_version"], metrics["tuned_on_this_set"]) == (3, 3, True)

    data = SAMPLE / "dev.zh.json"
    cli("predict", run / "model", data, "--translations", DEV_TRANSLATIONS, "--output_dir", tmp_path / "with")
    assert read_lines(tmp_path / "with/nbest.jsonl")[0]["candidates"][0] == pytest.approx(
        read_lines(run / "nbest.jsonl")[0]["candidates"][0], abs=1e-3
    )
    alone = json.loads(cli("predict", run / "model", data, "--output_dir", tmp_path / "without"))
    interval = json.loads(cli("compare", data, tmp_path / "without", run, "--json"))["interval_95"]
    wanted = {"exact_match": alone["exact_match"], "f1": alone["f1"], "gain_interval_95": interval}
    assert metrics["without_translations"] == wanted
    assert metrics["f1"] != alone["f1"]
    gain = "{:+.2f} ({:+.2f} to {:+.2f})".format(metrics["f1"] - alone["f1"], *interval["f1"])
    assert [cell.strip() for cell in cli("status", run).splitlines()[2].split("|")[-3:-1]] == [
        f"{alone['f1']:.2f}",
        gain,
    ]
    assert "translations" not in cli("status", trained())
