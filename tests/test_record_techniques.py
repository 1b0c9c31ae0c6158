"""The two techniques with which the recorded CMRC run saves time."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from benchmarks.records.excerpts import Excerpt, excerpt_of
from mrc_ds import Settings, fit
from mrc_ds.data.examples import Example, Kind, Reference
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.data.windows.windower import Windower
from mrc_ds.modeling.model import Model
from mrc_ds.settings.groups import WindowSettings
from tests.support.files import SAMPLE, logged, quick_settings

BOTH = ("benchmarks.records.excerpts:Excerpts", "benchmarks.records.lower_layers:FrozenLowerLayers")


@pytest.mark.parametrize("tokens", [1, 6, 12])
def test_an_excerpt_keeps_the_question_the_answer_and_whole_segments_in_their_places(encoders, tokens):
    examples = read_files([SAMPLE / "train.zh.json"], Use.TRAIN).examples
    windows = Windower(encoders.tokenizer("bert"), WindowSettings(max_seq_length=80, doc_stride=16)).cut(examples)
    pairs = [(whole, own) for whole in windows if isinstance(own := excerpt_of(whole, tokens, seed=1), Excerpt)]
    assert sum(len(own.ids) < len(whole.ids) for whole, own in pairs) > 10
    assert Kind.SPAN in {own.kind for _, own in pairs}

    for whole, own in pairs:
        places, last = own.positions.tolist(), len(whole.ids) - 1
        assert own.ids.tolist() == whole.ids[places].tolist()
        assert own.types.tolist() == whole.types[places].tolist()
        assert places == sorted(set(places))
        assert (places[: own.passage_start], places[-1]) == (list(range(whole.passage_start)), last)
        assert places[own.start : own.end + 1] == list(range(whole.start, whole.end + 1))
        segments, kept = np.split(np.arange(last), whole.segments[1:-1]), np.split(places[:-1], own.segments[1:-1])
        assert {tuple(segment) for segment in kept} <= {tuple(segment) for segment in segments}
        assert own.segments[-1] == len(own.ids)


def test_an_excerpt_keeps_what_could_be_taken_for_the_answer(encoders):
    filler = "山上有很多树木，河里有很多鱼虾，田间有很多稻谷。" * 2
    context = f"{filler}北桥建于元代。{filler}南桥建于宋代。{filler}"
    example = Example("1", "南桥建于哪个朝代？", context, (Reference("宋代", context.index("宋代")),))
    tokenizer = encoders.tokenizer("bert")
    (whole,) = Windower(tokenizer, WindowSettings()).cut([example])
    texts = set()
    for seed in range(8):
        places = excerpt_of(whole, 24, seed).positions[whole.passage_start : -1] - whole.passage_start
        texts.add("".join(context[at] for at in whole.char_starts[places]))
    assert all("北桥建于元代" in text and "南桥建于宋代" in text and len(text) < 40 for text in texts)
    assert len(texts) > 1


def test_a_run_reads_and_counts_only_the_excerpts_and_leaves_the_lower_layers_alone(tiny, tmp_path, monkeypatch):
    read, forward = [], Model.forward

    def watched(model, batch, *rest):
        if torch.is_grad_enabled():
            read.append(batch)
        return forward(model, batch, *rest)

    monkeypatch.setattr(Model, "forward", watched)
    changes = {"techniques": BOTH, "technique_options": {"excerpt_tokens": 8, "frozen_layers": 1}}
    fit(Settings(**quick_settings(tiny, tmp_path, max_seq_length=96, validation_file=None, **changes)))

    assert all(batch.positions.max() >= batch.windows.longest for batch in read)
    speeds = zip(logged(tmp_path, "tokens_per_second"), logged(tmp_path, "windows_per_second"), strict=True)
    assert [tokens / windows for tokens, windows in speeds] == pytest.approx([len(batch.ids) / 7 for batch in read])

    before, after = load_file(tiny / "model.safetensors"), load_file(tmp_path / "model/model.safetensors")
    after = {name.removeprefix("bert."): weight for name, weight in after.items()}
    changed = {name for name in before.keys() & after.keys() if not torch.equal(before[name], after[name])}
    assert {".".join(name.split(".")[:3]) for name in changed} == {"encoder.layer.1"}
    assert {"embeddings.word_embeddings.weight", "encoder.layer.0.output.dense.weight"} <= before.keys() & after.keys()
