import gc
import pickle
import shutil
import signal
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForQuestionAnswering

from mrc_ds import Reader, Settings, UserError, fit
from mrc_ds.data.buckets import Ladder
from mrc_ds.data.examples import Example, Kind, Reference
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.data.windows.store import WindowStore
from mrc_ds.data.windows.tokens import TextTokenizer, tokenizer_of
from mrc_ds.data.windows.windower import Windower
from mrc_ds.modeling.logit_reader import LogitReader
from mrc_ds.modeling.rows import Row, joined
from mrc_ds.outputs.kind import KindOfAnswer
from mrc_ds.runs.folder import RunFolder, Status
from mrc_ds.settings.groups import AnswerSettings, WindowSettings
from mrc_ds.system.errors import Failure
from mrc_ds.system.journal import Journal
from mrc_ds.training import trainer
from mrc_ds.training.data import read_sets
from mrc_ds.training.fingerprint import differences
from mrc_ds.training.objective import Objective
from mrc_ds.training.techniques.distillation import Distillation
from mrc_ds.training.techniques.teachers import cache
from mrc_ds.training.techniques.teachers.opinions import Opinions
from mrc_ds.training.techniques.teachers.teacher import Teacher
from mrc_ds.training.zero.engine import Engine
from tests.support.files import (
    SAMPLE,
    TRAIN_TRANSLATIONS,
    XLRC,
    as_flags,
    logged,
    quick_settings,
    read_json,
    weights_bytes,
    write_lines,
)
from tests.support.hub import mock_hub
from tests.support.launching import assert_finished, job, run_jobs, train_on_card
from tests.support.lists import tagger_run
from tests.support.models import gradients, model_from, randomised
from tests.support.results import pointing_at

ALL_KINDS = set(Kind)


def sample(name):
    return read_files([SAMPLE / name], Use.TRAIN).examples


def without_labels(path, examples):
    return write_lines(path, [replace(example, references=None).to_row() for example in examples])


def cut(tokenizer, examples, length):
    return list(Windower(tokenizer, WindowSettings(max_seq_length=length, doc_stride=8)).cut(examples))


def scripted(windows, examples, logit_of, abstains=False, kinds=None):
    """The logits of a teacher that gives each window's tokens what `logit_of` says."""
    further = [] if kinds is None else [(KindOfAnswer(), kinds[None])]
    rows = [Row.of(window, logit_of(window).astype(np.float32), further) for window in windows]
    return joined(rows, [example.id for example in examples], abstains)


def sure_of_the_label(window):
    logits = np.zeros((len(window.ids), 2))
    logits[[window.start, window.end], [0, 1]] = 60
    return logits


def taught(opinions, labels, *, able=None, kinds=ALL_KINDS, **settings):
    technique = Distillation(Settings(teacher="unused", **settings))
    technique.learn_from(opinions, able or [ALL_KINDS] * len(opinions), labels, kinds)
    return technique


@pytest.mark.parametrize(
    ("language", "teacher", "student", "length"),
    [("zh", "roberta", "bert", 32), ("zh", "bert", "roberta", 64), ("en", "bert", "roberta", 28)],
)
def test_an_opinion_reaches_the_same_characters_through_other_tokens_and_windows(
    encoders, language, teacher, student, length
):
    examples = sample(f"train.{language}.json")
    logits = scripted(cut(encoders.tokenizer(teacher), examples, 512), examples, sure_of_the_label)
    technique = taught([Opinions.of(logits, AnswerSettings())], [None] * len(examples))
    windows, inside, outside = cut(encoders.tokenizer(student), examples, length), 0, 0
    for window in windows:
        targets, label = technique.inputs([window])["teacher_spans"], examples[window.example].label
        torch.testing.assert_close(targets.sum(0), torch.ones(2))
        if window.kind == Kind.SPAN and window.char_ends[-1] > label.end and window.char_starts[0] < label.start:
            assert targets[[window.start, window.end], [0, 1]].min() > 0.99
            inside += 1
        elif label.end <= window.char_starts[0] or label.start >= window.char_ends[-1]:
            assert targets[0].min() > 0.99
            outside += 1
    assert min(inside, outside) > 20


def four_characters(encoders, starts, ends, null=-9.0, answers=None, carried=None, **teacher):
    """One question on a passage of four tokens, with its window and a teacher's opinion."""
    examples = [Example("1", "谁", "甲乙丙丁")]
    (window,) = cut(encoders.tokenizer("bert"), examples, 32)

    def logit_of(_):
        logits = np.full((len(window.ids), 2), null / 2)
        logits[window.passage] = np.array([starts, ends]).T
        return logits

    logits = replace(scripted([window], examples, logit_of, **teacher), carried=carried)
    return window, Opinions.of(logits, answers or AnswerSettings())


def softmax(logits):
    return torch.tensor(logits, dtype=torch.float32).softmax(0)


def test_the_targets_are_softened_averaged_and_hold_no_answer_yes_and_no(encoders):
    def targets(opinions, label=None, **options):
        found = taught(opinions, [label], **options).inputs([window])
        rows = [0, *range(window.passage.start, window.passage.stop)]
        return found["teacher_spans"][rows], found["teacher_kinds"][0], found["teacher_shares"].item()

    close = torch.testing.assert_close
    window, plain = four_characters(encoders, [4, 2, 0, 0], [0, 0, 4, 2])
    spans, _, share = targets([plain])
    close(spans[:, 0], softmax([-np.inf, 2, 1, 0, 0]))
    close(targets([plain], teacher_temperature=1)[0][:, 1], softmax([-np.inf, 0, 0, 4, 2]))
    assert (share, targets([plain], Kind.SPAN)[2], targets([plain], Kind.SPAN, teacher_weight=0.9)[2]) == pytest.approx(
        (1, 0.5, 0.9)
    )

    # No answer leads by 4. A constant that is added to all the starts must change nothing.
    doubtful = four_characters(encoders, [14, 12, 10, 10], [0, 0, 4, 2], null=22, abstains=True)[1]
    close(targets([doubtful])[0][:, 0], softmax([3, 2, 1, 0, 0]))
    close(targets([doubtful], kinds={Kind.SPAN})[0], spans)  # for a student that never abstains
    close(targets([plain, doubtful])[0], (spans + targets([doubtful])[0]) / 2)
    tuned = AnswerSettings(null_score_diff_threshold=8)
    bolder = four_characters(encoders, [4, 2, 0, 0], [0, 0, 4, 2], null=12, abstains=True, answers=tuned)[1]
    close(targets([bolder])[0][:, 0], softmax([1, 2, 1, 0, 0]))

    # Where the label is "no answer", a teacher that always answers is not heard.
    close(targets([plain, doubtful], Kind.NONE, able=[{Kind.SPAN}, ALL_KINDS])[0], targets([doubtful])[0])
    assert targets([plain], Kind.NONE, able=[{Kind.SPAN}])[2] == 0

    agreeing = four_characters(encoders, [4, 2, 0, 0], [0, 0, 4, 2], kinds=np.array([0, 6, 2, 0], np.float32))[1]
    spans, kinds, _ = targets([agreeing])
    close(kinds[[Kind.YES, Kind.NO]], softmax([0, 3, 1, 0])[1:3])
    close(spans[0], kinds[[Kind.YES, Kind.NO]].sum().expand(2))


def test_a_teachers_carried_answers_are_taught(encoders):
    carried, carrying = pointing_at([slice(3, 4)], 4), AnswerSettings(xlrc_carry=True)
    for answers, character in ((carrying, 3), (AnswerSettings(), 0)):
        _, opinions = four_characters(encoders, [2, 0, 0, 0], [2, 0, 0, 0], answers=answers, carried=carried)
        assert opinions.places[0, :, 0].tolist() == [character, character]


def test_the_loss_is_the_plain_formula_also_in_the_padded_shapes_of_graphs(tiny):
    rng, examples = np.random.default_rng(0), sample("train.zh.json")[:4]
    windows = cut(TextTokenizer.of(tokenizer_of(tiny)), examples, 48)
    kinds = np.array([1, 2, 0, 1], np.float32)
    logits = scripted(windows, examples, lambda w: 3 * rng.normal(size=(len(w.ids), 2)), abstains=True, kinds=kinds)
    technique = taught([Opinions.of(logits, AnswerSettings())], [Kind.SPAN, None, None, Kind.SPAN])
    model = model_from(tiny, "esp", fused=True, yes_no=True)
    randomised(model.head)
    wanted = 0
    for window in windows:
        batch, targets = model.pack([window]), technique.inputs([window])
        output, share = model(batch), 1 if window.example in (1, 2) else 0.5

        def kl(teacher, student):
            return torch.nn.functional.kl_div((student / 2).log_softmax(0), teacher, reduction="sum")

        soft = kl(targets["teacher_spans"], output.logits) / 2 + kl(
            targets["teacher_kinds"][0], output.arrays["kinds"][0]
        )
        wanted += share * 4 * soft + (1 - share) * Objective(model).losses(batch)["loss"]
    objective, parameters = Objective(model, [technique]), list(model.parameters())
    halves = [windows[: len(windows) // 2], windows[len(windows) // 2 :]]
    ladder = Ladder.plan(halves, objective.pack, languages=0, longest=48, max_segments=128)
    pieces, exact = ladder.pieces(windows), gradients(wanted, parameters)
    assert len(pieces) > 1
    for batches in ([objective.pack(windows)], [piece.batch for piece in pieces]):
        found = sum(objective.losses(batch)["loss"] for batch in batches)
        torch.testing.assert_close(found, wanted)
        torch.testing.assert_close(gradients(found, parameters), exact, atol=1e-3, rtol=1e-3)
    for bucket, batch in pieces:
        blank = ladder.blank(bucket)
        assert [(k, v.shape) for k, v in batch.inputs.items()] == [(k, v.shape) for k, v in blank.inputs.items()]
        assert objective.losses(blank)["loss"] == 0
    translation = replace(windows[0], language="en")  # its offsets are those of another text
    assert technique.inputs([translation])["teacher_shares"].item() == 0


def test_a_student_with_no_labels_learns_spans_no_answer_yes_and_no(encoders, tiny, tmp_path):
    answers = {
        "Masons built the mill.": "Masons",
        "It opened in 1820, they say.": "1820",
        "We met by the river at noon.": "by the river",
        "Nothing here, nothing there": "",
        "Snow is white; snow is cold": "YES",
        "Fish climb trees! Fish sing!": "NO",
    }
    examples = [
        Example(passage, "What?", passage, (Reference(text, passage.find(text)),) if text else ())
        for passage, text in answers.items()
    ]
    short = {"validation_file": None, "head": "span", "max_steps": 60, "batch_size": 6, "learning_rate": 1e-2}
    short |= {"dropout": 0, "logging_steps": 100}
    labelled = write_lines(tmp_path / "labelled.jsonl", [example.to_row() for example in examples])
    fit(Settings(**quick_settings(tiny, tmp_path / "teacher", train_file=str(labelled), **short)))
    questions = without_labels(tmp_path / "questions.jsonl", examples)
    teaching = {"train_file": None, "unlabelled_file": str(questions), "teacher": str(tmp_path / "teacher/model")}
    fit(Settings(**quick_settings(encoders("roberta"), tmp_path / "student", **short, **teaching)))
    for name in ("teacher", "student"):
        found = Reader.from_pretrained(tmp_path / name / "model").answer("What?", list(answers))
        assert [answer.text for answer in found] == list(answers.values()), name
    assert set(logged(tmp_path / "student", "loss_span")) == {0}


def test_unlabelled_questions_are_never_scored_and_scored_ones_never_taught(tiny, tmp_path, caplog):
    train, dev = sample("train.zh.json"), sample("dev.zh.json")
    further = [replace(e, id=f"more-{e.id}", question=f"请问{e.question}") for e in train]
    respelt = [replace(e, question=f"{e.question[:2]} {e.question[2:]}") for e in dev]
    # These have answers, as predictions that are fed back would. They must be ignored.
    pool = write_lines(tmp_path / "pool.jsonl", [e.to_row() for e in (*train, *further, *respelt)])

    def sets(**changes):
        return read_sets(
            Settings(**quick_settings(tiny, tmp_path, teacher="any", unlabelled_file=str(pool), **changes))
        )

    found = sets()
    assert found.train == [*train, *(replace(example, references=None) for example in further)]
    assert (
        f"{len(train) + len(dev)} of the {2 * len(train) + len(dev)} unlabelled questions are left out" in caplog.text
    )
    found = sets(validation_file=None, validation_fraction=0.3)
    (held,) = found.validation.values()
    assert all(example in train for example in held)
    assert {e.context for e in held}.isdisjoint(e.context for e in found.train)
    assert sum(example.references is None for example in found.train) == len(train) - len(held) + len(dev)


@pytest.fixture
def asked(monkeypatch):
    """The parts that teachers are given to read, which hold 32 questions here."""
    parts, read = [], LogitReader.logits
    monkeypatch.setattr(cache, "QUESTIONS_IN_A_PART", 32)
    monkeypatch.setattr(LogitReader, "logits", lambda self, part: parts.append(part) or read(self, part))
    return parts


def test_the_teachers_pass_resumes_is_cached_and_is_redone_for_other_data_or_weights(
    trained, tmp_path, asked, monkeypatch, cli
):
    teacher, examples = shutil.copytree(trained(head="span") / "model", tmp_path / "teacher"), sample("train.zh.json")

    def prepared(examples, cache_dir="cache"):
        asked.clear()
        technique = Distillation(Settings(teacher=str(teacher), cache_dir=str(tmp_path / cache_dir)))
        technique.prepare(lambda: examples)
        copy = pickle.loads(pickle.dumps(technique))  # as the trial of the fast paths takes it
        return copy.chances.tobytes(), sum(map(len, asked))

    whole, count = prepared(examples, "other")
    assert count == len(examples) > 64

    def stopped(journal, parts, add=Journal.add):
        add(journal, parts)
        raise Failure("killed")

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", stopped)
        with pytest.raises(Failure, match="killed"):
            prepared(examples)
    assert prepared(examples) == (whole, count - 32)
    assert prepared(examples) == (whole, 0)
    (journal,) = tmp_path.glob("cache/*/rows.jsonl")
    journal.write_bytes(journal.read_bytes().replace(b'"key": "32", "row": "', b"torn"))
    assert prepared(examples) == (whole, 32)
    assert prepared([replace(example, references=None) for example in examples]) == (whole, 0)
    assert prepared([replace(examples[0], question="谁？"), *examples[1:]])[1] == count
    shutil.copy(trained(head="span", seed=1) / "model/model.safetensors", teacher)
    other, read = prepared(examples)
    assert (other != whole, read) == (True, count)
    assert "Deleted 3 entries" in cli("cache", "--cache_dir", tmp_path / "cache", "--prune", 0)


def test_only_an_xlrc_teacher_is_given_the_translations(trained, tiny, tmp_path, asked, caplog):
    teachers = f"{trained(**XLRC)}/model,{trained(head='span')}/model"
    settings = quick_settings(tiny, tmp_path / "run", teacher=teachers, train_translations=TRAIN_TRANSLATIONS)
    caplog.clear()
    fit(Settings(**settings, answer_windows_only=True, cache_dir=str(tmp_path / "cache")))
    assert [set(part[0].translations) for part in (asked[0], asked[-1])] == [{"en", "ja"}, set()]
    assert all(example.references is None for part in asked for example in part)
    store = WindowStore(next(tmp_path.glob("cache/*/train.arrow")))
    assert not any(window.sources for window in store.take(range(len(store))))
    assert read_json(tmp_path / "run/model/config.json")["mrc_ds"]["languages"] == []
    assert min(logged(tmp_path / "run", "loss_teacher")) > 0
    assert "translations" not in " ".join(r.message for r in caplog.records if r.levelname == "WARNING")


def test_translations_that_nobody_reads_get_a_warning(trained, caplog):
    settings = Settings(head="esp", teacher=f"{trained(head='span')}/model", train_translations=TRAIN_TRANSLATIONS)
    Distillation(settings).prepare(lambda: sample("train.zh.json")[:2])
    assert "Neither the esp head nor a teacher reads translations" in caplog.text


def test_graphs_replay_a_taught_student_that_reads_and_answers_translations(trained, tiny, tmp_path):
    train = sample("train.zh.json")
    files = {
        "train_file": str(write_lines(tmp_path / "train.jsonl", [example.to_row() for example in train[:10]])),
        "unlabelled_file": str(without_labels(tmp_path / "questions.jsonl", train[10:20])),
    }
    own = {"validation_file": None, "validation_translations": None, "max_steps": 3, "max_segments": 8, "dropout": 0}
    own = XLRC | own | files | {"teacher": f"{trained(**XLRC)}/model", "xlrc_carry": True, "head": "xlrc"}
    unlabelled = read_sets(Settings(**quick_settings(tiny, tmp_path, **own))).train[10:]
    assert all(example.translations and not example.translation_references for example in unlabelled)
    fit(Settings(**quick_settings(tiny, tmp_path / "plain", **own)))
    outcome = train_on_card(quick_settings(tiny, tmp_path / "graphs", **own, cuda_graphs=True))
    assert outcome.counts[0]["replays"] >= 3
    for key in ("loss_teacher", "loss_translation", "grad_norm"):
        assert logged(tmp_path / "graphs", key) == pytest.approx(logged(tmp_path / "plain", key), rel=1e-3)
        assert sum(logged(tmp_path / "plain", key)) > 0


def test_a_half_done_run_refuses_another_teacher_but_not_a_moved_one(trained, tiny, tmp_path, cli, monkeypatch):
    teacher = shutil.copytree(trained(head="span") / "model", tmp_path / "teacher")

    def train(folder, status=2, **changes):
        settings = quick_settings(tiny, tmp_path / folder, max_steps=2, save_steps=1, validation_file=None, **changes)
        return cli("train", *as_flags(settings), status=status)

    def fail_after_a_step(self, *arguments, step=Engine.step):
        if any(tmp_path.glob(f"{folder}/checkpoints/*")):
            raise Failure("killed")
        return step(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", fail_after_a_step)
        for folder, named in (("taught", teacher), ("plain", None)):
            train(folder, status=1, teacher=named)
    assert "--teacher: was [], is now ['model " in train("plain", teacher=teacher)
    assert "is now []" in train("taught")
    assert "--teacher_weight: was 0.5" in train("taught", teacher=teacher, teacher_weight=1)
    moved = teacher.rename(tmp_path / "moved")
    shutil.copytree(trained(head="span", seed=1) / "model", teacher)
    assert "--teacher: was ['model " in train("taught", teacher=teacher)
    train("taught", status=0, teacher=moved)
    plain, now = (read_json(tmp_path / name / "status.json")["fingerprint"] for name in ("plain", "taught"))
    released = {name: value for name, value in plain.items() if name not in ("teacher", "unlabelled_file")}
    assert differences(released, plain) == []
    assert differences(released, now) == [f"--teacher: was [], is now {now['teacher']}"]


def test_a_hub_teacher_stays_at_its_commit_and_a_card_that_stops_it_abstaining_is_a_change(
    trained, tiny, tmp_path, monkeypatch
):
    AutoModelForQuestionAnswering.from_pretrained(tiny).save_pretrained(first := shutil.copytree(tiny, tmp_path / "a"))
    (first / "README.md").write_text("---\ndatasets: [squad_v2]\n---\n")
    settings = Settings(teacher="team/reader", output_dir=str(tmp_path / "run"))
    with mock_hub(monkeypatch, tmp_path / "hub", {"first": first, "main": trained(head="span") / "model"}):
        began = Teacher.find("team/reader", "first")
        assert Distillation.fingerprint(settings)["teacher_commits"] != {"team/reader": began.commit}
        stored = {"teacher": [f"model {began.digest()[:16]}"], "teacher_commits": {"team/reader": began.commit}}
        RunFolder(tmp_path / "run").write_status(Status("stopped", stored))
        assert Distillation.fingerprint(settings) == stored
        assert began.open(None, 1, trust_remote_code=False).spec.foreign
    local = replace(settings, technique_options={"teacher": str(first)})
    assert Distillation.fingerprint(local) == stored
    (first / "README.md").unlink()
    assert Distillation.fingerprint(local)["teacher"] != stored["teacher"]


def test_no_earlier_model_is_in_memory_when_a_teacher_or_the_saved_model_is_loaded(
    trained, tiny, tmp_path, monkeypatch
):
    """Under ZeRO-3, with LoRA so that the first run builds a second model for its scores."""
    closed, held, teacher = [], [], f"{trained(head='span')}/model"

    def closing(engine, close=Engine.close):
        closed.extend(map(weakref.ref, engine.model.parameters()))
        close(engine)

    def watched(load):
        return lambda *a, **k: held.append(any(ref() is not None for ref in closed)) or load(*a, **k)

    monkeypatch.setattr(Engine, "close", closing)
    monkeypatch.setattr(trainer, "build_model", watched(trainer.build_model))
    monkeypatch.setattr(Teacher, "open", watched(Teacher.open))
    short = {"deepspeed": "zero3", "max_steps": 1, "max_train_samples": 3, "validation_file": None}
    gc.disable()
    try:
        fit(Settings(**quick_settings(tiny, tmp_path / "first", **short, lora_rank=2)))
        fit(Settings(**quick_settings(tiny, tmp_path / "second", **short, teacher=teacher, cache_dir=str(tmp_path))))
    finally:
        gc.enable()
    assert held == [False] * 4


def test_what_cannot_be_taught_is_refused(trained, tiny, tmp_path):
    run, dev = trained(head="span"), str(SAMPLE / "dev.zh.json")
    model, tagger = str(run / "model"), tagger_run(tiny)
    inside = shutil.copytree(model, tmp_path / "run/model")
    alone = {"teacher": model, "train_file": None, "unlabelled_file": dev}
    refusals = {
        "needs --teacher": {"unlabelled_file": dev},
        "never scored": alone | {"validation_file": None, "validation_fraction": 0.2},
        "none is left": alone,
        "has not been trained": {"teacher": str(tiny)},
        f"Did you mean {model}": {"teacher": str(run)},
        "--teacher: The model /nowhere is not a folder": {"teacher": "/nowhere"},
        "student would learn only one": {"teacher": str(tagger / "model")},
        "would contradict them": {"teacher": model, "train_file": str(tagger.parent / "train.jsonl")},
        "is a checkpoint": {"teacher": str(next(tagger.glob("checkpoints/step-*")))},
        "is also the input": {"teacher": str(inside), "overwrite": True, "output_dir": str(tmp_path / "run")},
    }
    for message, changes in refusals.items():
        with pytest.raises(UserError, match=message):
            fit(Settings(**quick_settings(tiny, tmp_path / "new", **changes)))


def test_a_taught_run_that_is_killed_and_resumed_on_two_ranks_has_identical_weights(trained, tiny, tmp_path):
    examples = sample("train.zh.json")
    many = [replace(e, id=f"{n}-{e.id}", question=f"{n}、{e.question}") for n in range(3) for e in examples]
    teaching = {
        "teacher": trained(head="span") / "model",
        "unlabelled_file": without_labels(tmp_path / "q.jsonl", many),
    }

    def settings(name):
        own = {"save_steps": 2, "cache_dir": tmp_path / f"{name}-cache", "validation_file": None, "max_seq_length": 160}
        return quick_settings(tiny, tmp_path / name, **teaching, **own)

    outcomes = run_jobs(
        tmp_path,
        {
            "whole": job(settings("whole")),
            "in-the-pass": job(settings("killed"), kill_in_teachers_pass=[2]),
            "in-a-step": job(settings("killed"), signal_in_step=[4, signal.SIGKILL]),
            "resumed": job(settings("killed")),
        },
    )
    assert outcomes["in-the-pass"].statuses[0] == outcomes["in-a-step"].statuses[0] == -signal.SIGKILL
    total = len(examples) + len(many)
    assert f": {total - 2 * cache.QUESTIONS_IN_A_PART} of {total} questions are left" in outcomes["in-a-step"].log
    for name in ("whole", "resumed"):
        assert_finished(outcomes[name])
    assert f": 0 of {total} questions are left" in outcomes["resumed"].log
    assert "Resuming after step 2" in outcomes["resumed"].log
    assert weights_bytes(tmp_path / "killed") == weights_bytes(tmp_path / "whole")
