"""Carried answers: the alignment, the vote, and the translation's own loss."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from mrc_ds import Reader, Settings, fit
from mrc_ds.data.examples import Example, Reference, Translation
from mrc_ds.data.windows.windower import Windower
from mrc_ds.ops.alignment import Alignment
from mrc_ds.runs.logits import Logits, Votes
from mrc_ds.scoring.decoder import decode
from mrc_ds.settings.groups import AnswerSettings, WindowSettings
from mrc_ds.training.objective import Objective
from mrc_ds.training.techniques.translations import TranslationLoss
from tests.scoring.test_decoder import CONTEXT, logits_of
from tests.support.files import DEV_TRANSLATIONS, SAMPLE, XLRC, logged, quick_settings, read_json, write_lines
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
    assert alignment.likeness() == pytest.approx(
        float((cosines.amax(1) * (apart[range(30), cosines.argmax(1)] < 0.15)).mean())
    )


def test_votes_count_before_the_candidates_are_cut(tmp_path):
    rng = np.random.default_rng(0)
    spans, shares = rng.normal(0, 1, (60, 2)), np.zeros((60, 2, 5), np.float16)
    spans[40:44] = -4  # far from the best starts and ends
    shares[40:44, 0, 0], shares[41:44, 0, 1], shares[3:5, 1, 0] = 1, 0.5, 1
    weights = np.array([[[0.7, 0.3, 0, 0, 0], [1, 0, 0, 0, 0]]], np.float32)
    rows = np.r_[0:45, 30:60]
    votes = Votes(shares[rows], weights, shares.sum(0, dtype=np.float32)[None], np.array([[0.6, 0.1]], np.float32))
    plain = logits_of([(0, 0, spans[:45], 0), (0, 30, spans[30:], 0)])
    replace(plain, votes=votes).save(tmp_path / "logits")
    logits, settings = Logits.load(tmp_path / "logits"), AnswerSettings(xlrc_carry=True, n_best_size=5, scoring="raw")

    def literal(i, j):  # the second translation is too unlike to vote
        agreements = [2 * r[i : j + 1].sum() / (j + 1 - i + r.sum()) for r in shares[:, 0].astype(float).T]
        return spans[i, 0] + spans[j, 1] + 32 * weights[0, 0] @ agreements

    wanted = sorted(((literal(i, j), i, j + 1) for j in range(60) for i in range(j + 1)), reverse=True)[:5]
    (found,) = decode(logits, [CONTEXT], settings).answers
    assert [(a.start, a.end) for a in found] == [(i, j) for _, i, j in wanted]
    assert [a.score for a in found] == pytest.approx([score for score, *_ in wanted], abs=1e-4)
    assert found[0].start <= 41 < 43 <= found[0].end
    for without in ({"xlrc_carry_weight": 0}, {"xlrc_carry_floor": 0.7}, {"xlrc_carry": False}):
        assert (
            decode(logits, [CONTEXT], replace(settings, **without)).answers
            == decode(plain, [CONTEXT], settings).answers
        )


def test_a_span_model_takes_the_answer_that_it_can_find_only_in_the_translation(encoders, tmp_path, cli):
    """The model knows one answer, 红苹果. The target says 绿西瓜 in its place, somewhere among several windows."""

    def file(name, answer, places):
        contexts = [CONTEXT[:at] + answer + CONTEXT[at:] for at in places]
        rows = [{"id": n, "question": "？", "context": context, "answer": answer} for n, context in enumerate(contexts)]
        return write_lines(tmp_path / name, rows), contexts

    training = {"max_steps": 30, "max_seq_length": 32, "validation_file": None, "logging_steps": 50}
    known, model = file("train.jsonl", "红苹果", range(0, 60, 3))[0], tmp_path / "run/model"
    fit(Settings(**quick_settings(encoders("bert"), tmp_path / "run", head="span", train_file=known, **training)))
    (target, contexts), (source, translated) = (
        file("t.jsonl", "绿西瓜", (7, 55, 31)),
        file("s.jsonl", "红苹果", (7, 55)),
    )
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
    assert reader.answer("？", contexts[1], translations={"xx": ("？", translated[1])}).text == "绿西瓜"
    for useless in (None, {"xx": ("", "")}):
        assert reader.answer("？", contexts[1], translations=useless).text == alone["1"]
    assert json.loads(cli("tune", tmp_path / "out", "--model", model))["answers"]["xlrc_carry_weight"] > 0
    cli(*command, "--translations", f"xx={source}")  # the model now carries by itself
    assert list(read_json(tmp_path / "out/predictions.json").values())[:2] == ["绿西瓜"] * 2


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
