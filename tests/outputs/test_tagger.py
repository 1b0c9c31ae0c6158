"""The tagging layer: its labels and losses, and a model with one from its training to every place that answers."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from safetensors import safe_open

from mrc_ds import Reader
from mrc_ds.data.batches import Ragged
from mrc_ds.data.buckets import Ladder
from mrc_ds.data.examples import Example, Reference, Translation
from mrc_ds.data.windows.tokens import TextTokenizer, tokenizer_of
from mrc_ds.data.windows.windower import Windower
from mrc_ds.heads.contract import boundary_loss
from mrc_ds.modeling.builder import ModelFolder, build_model
from mrc_ds.outputs.contract import labels_of
from mrc_ds.outputs.parts import Parts, passage_tags
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.scoring.results import StoredResults
from mrc_ds.settings.groups import AnswerSettings, HeadSettings, WindowSettings
from mrc_ds.training.objective import Objective
from tests.support.files import logged, quick_settings, read_json, read_lines, write_lines
from tests.support.launching import assert_finished, job, run_jobs
from tests.support.lists import DEV, shopping, tagger_run
from tests.support.models import randomised

WINDOWS = WindowSettings(max_seq_length=32, doc_stride=8)
GOLD = {example.id: [part.text for part in example.parts] for example in DEV}


def test_a_cut_part_and_another_answer_count_for_nothing():
    def tags(*answers):
        return "".join(".BI-"[tag] for tag in passage_tags(answers, 10, 20))

    assert tags([(2, 3), (9, 10), (12, 13), (14, 14), (19, 22)]) == "-.BIB....-"
    assert tags([(0, 1)], [(11, 12)], [(11, 13)], [(16, 16)]) == ".BI-..-..."
    assert tags([(11, 15), (12, 13), (15, 16)]) == ".BIIIII..."
    assert tags() == "." * 10


def test_a_head_may_rule_tokens_out():
    logits = torch.tensor([[-torch.inf] * 2, [0.0, 0.0], [0.0, 0.0]])
    shares = torch.tensor([[0.0, 0.0], [0.5, 0.5], [0.5, 0.5]])
    assert boundary_loss(logits, Ragged.of([3]), shares).item() == pytest.approx(np.log(2))


def windower_of(folder):
    return Windower(TextTokenizer.of(tokenizer_of(folder)), WINDOWS)


def tagging_model(folder, head):
    languages = ("en",) * ("xlrc" in head)
    spec = ModelSpec(HeadSettings(head=head), WINDOWS, AnswerSettings(), languages, tagger=True)
    return randomised(build_model(ModelFolder.open(folder), spec, dropout=0.0)[0], 0.1)


def test_the_span_and_sentence_losses_are_the_mean_of_those_for_each_part(tiny):
    model, windower = tagging_model(tiny, "esp"), windower_of(tiny)
    parts = [Reference("苹果", 2), Reference("香蕉", 5), Reference("梨", 8)]
    asked = Example("q", "什么", "买了苹果，香蕉和梨。")
    examples = [asked.with_answers([own]) for own in (parts, *([part] for part in parts))]
    whole, *apart = windower.cut(examples, labeller=partial(labels_of, [Parts()]))
    output = model(model.pack([whole]))
    single = model(model.pack(apart)._replace(parts=None)).terms
    for name in ("span", "sentence"):
        torch.testing.assert_close(output.terms[name][0], single[name].mean())
    wanted = torch.nn.functional.cross_entropy(
        output.arrays["tags"][whole.passage], torch.tensor([0, 0, 1, 2, 0, 1, 2, 0, 1, 0])
    )
    torch.testing.assert_close(output.terms["tagger"][0], wanted)


def test_it_joins_every_head_in_the_fixed_shapes_of_a_cuda_graph(tiny):
    objective = Objective(tagging_model(tiny, "esp+xlrc"))
    examples = [replace(e, translations={"en": Translation("what", "some fruit")}) for e in shopping(4)]
    windows = list(windower_of(tiny).cut(examples, labeller=partial(labels_of, [Parts()])))
    ladder = Ladder.plan([windows], objective.pack, languages=1, longest=32, max_segments=32)
    ((bucket, padded),) = ladder.pieces(windows)
    assert [labels.shape for labels in padded.parts] == [labels.shape for labels in ladder.blank(bucket).parts]
    torch.testing.assert_close(objective.losses(padded), objective.losses(objective.pack(windows)))


@pytest.fixture
def run(tiny):
    return tagger_run(tiny)


def test_one_model_learns_both_sorts_of_answer_across_windows(run):
    assert read_json(run / "predictions.json") == GOLD
    metrics = read_json(run / "metrics.json")
    assert (metrics["metric"], metrics["several_spans"]["total"], metrics["one_span"]["total"]) == ("multispan", 12, 6)
    assert logged(run, "loss_tagger")[0] < 0.7  # an even guess would cost log 3
    saved = StoredResults.open(run)
    assert len(saved.logits.window_question) > len(DEV)
    assert saved.judged().predictions == GOLD


def test_only_what_holds_parts_has_a_new_version(run, trained):
    def versions(folder):
        with safe_open(folder / "logits.safetensors", "numpy") as file:
            stored = [read_json(folder / name)["format_version"] for name in ("model/config.json", "metrics.json")]
            return [*stored, int(file.metadata()["format_version"])]

    assert (versions(run), versions(trained())) == ([2, 2, 3], [1, 1, 1])
    assert "tagger" not in read_json(trained() / "model/config.json")["mrc_ds"]


def test_the_reader_gives_the_parts_in_passage_order(run, trained):
    reader, example = Reader.from_pretrained(run / "model"), DEV[2]
    parts = reader.answer_all(example.question, example.context)
    assert [(part.text, part.start) for part in parts] == list(example.parts)
    assert all(0.5 < part.confidence <= 1 for part in parts)
    assert reader.answer(example.question, example.context).text in GOLD[example.id]
    assert [len(own) for own in reader.answer_all(example.question, [DEV[0].context, "", DEV[1].context])] == [1, 0, 2]
    assert reader.answer_all([], []) == []
    plain = Reader.from_pretrained(trained() / "model")
    assert plain.answer_all(example.question, example.context) == [plain.answer(example.question, example.context)]


def test_the_commands_carry_the_parts(run, tmp_path, cli):
    data, checkpoint = run.parent / "dev.jsonl", next((run / "checkpoints").glob("step-*"))
    cli("predict", checkpoint, data, "--output_dir", tmp_path / "again", "--min_confidence", 1)
    assert not any(read_json(tmp_path / "again/predictions.json").values())
    found = json.loads(cli("compare", data, tmp_path / "again", run, "--json", "--resamples", 100))
    assert found["difference"]["exact_match"] == 100
    assert [alike["difference"]["exact_match"] for alike in found["decoding"]["alike"]] == [0, 0]
    tuned = json.loads(cli("tune", run, "--dry_run", "--calibration_questions", 0))
    assert [scores["after"]["exact_match"] for scores in tuned["sets"].values()] == [100]

    rows = [
        {"id": e.id, "question": e.question, "passages": ["今天下雨。", e.context], "answers": [GOLD[e.id]]}
        for e in DEV
    ]
    retrieved = write_lines(tmp_path / "retrieved.jsonl", rows[1:3])
    flags = "--several_passages", "--min_confidence", 0.6, "--output_dir", tmp_path / "all"
    found = json.loads(cli("predict", run / "model", retrieved, *flags))
    assert (found["metric"], found["exact_match"]) == ("multispan", 100)
    assert [part["passage"] for part in read_lines(tmp_path / "all/nbest.jsonl")[1]["parts"]] == [1, 1, 1]


def test_the_onnx_export_gives_the_same_parts(run, tmp_path, cli):
    pytest.importorskip("onnxscript")
    cli("export", run / "model", "--output_dir", tmp_path / "onnx", "--format", "onnx")
    asked = [example.question for example in DEV], [example.context for example in DEV]
    ours, exported = (Reader.from_pretrained(path).answer_all(*asked) for path in (run / "model", tmp_path / "onnx"))
    assert [[part.text for part in parts] for parts in exported] == list(GOLD.values())
    np.testing.assert_allclose(*([p.confidence for own in side for p in own] for side in (ours, exported)), atol=1e-3)


@pytest.mark.full
def test_two_ranks_under_zero_3_train_it_as_one_does(run, tiny, tmp_path):
    data = {"train_file": run.parent / "train.jsonl", "validation_file": run.parent / "dev.jsonl", "dropout": 0}
    ways = {"one": (1, "zero0"), "two": (2, "zero3")}
    jobs = {
        name: job(quick_settings(tiny, tmp_path / name, **data, deepspeed=zero), ranks=ranks)
        for name, (ranks, zero) in ways.items()
    }
    for outcome in run_jobs(tmp_path, jobs).values():
        assert_finished(outcome)
    for key in ("loss", "loss_tagger"):
        assert logged(tmp_path / "two", key) == pytest.approx(logged(tmp_path / "one", key), abs=1e-4)
    one, two = (StoredResults.open(tmp_path / name).logits.arrays["tags"] for name in ways)
    np.testing.assert_allclose(two, one, atol=1e-2)
