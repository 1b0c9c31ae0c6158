from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves

from mrc_ds import Reader, Settings, fit
from mrc_ds.data.batches import pack
from mrc_ds.data.examples import Example, Reference, Translation
from mrc_ds.data.windows.tokens import TextTokenizer, tokenizer_of
from mrc_ds.data.windows.windower import Windower
from mrc_ds.settings.groups import WindowSettings
from mrc_ds.system.hub import model_folder
from tests.support.files import SAMPLE, XLRC, quick_settings, read_json, read_lines, weights_bytes, write_lines
from tests.support.models import gradients, model_from, random_window, randomised


def literal_xlrc(head, target, sources, scale, *, with_a_t=True, with_a_m=True, first_half=None):
    """The paper's matrices, for one window. `sources` has None for a language that it lacks."""
    read = []
    for source in sources:
        if source is None:
            read.append(torch.zeros_like(target))
            continue
        a_t = torch.softmax(target @ target.T, 1) if with_a_t else torch.eye(len(target)).double()
        a_m = torch.softmax(source @ source.T, 1) if with_a_m else torch.eye(len(source)).double()
        read.append(torch.softmax(scale * a_t @ (target @ source.T) @ a_m.T, 1) @ source)
    xlrc, mixed = head.xlrc, head.xlrc.bias
    if read:
        mixed = mixed + torch.cat(read, 1) @ torch.cat([block.weight for block in xlrc.blocks.values()], 1).T
    g = torch.cat([target if first_half is None else first_half, xlrc.norm(target + mixed)], 1)
    return g @ torch.cat([head.span.weight, xlrc.span.weight], 1).T + head.span.bias


@pytest.mark.parametrize(("count", "scale"), [(0, "none"), (1, "none"), (2, "none"), (5, "none"), (2, "sqrt")])
def test_xlrc_equals_the_papers_matrices(tiny, count, scale):
    rng, languages = np.random.default_rng(count), tuple("abcde"[:count])
    windows = [
        random_window(rng, 11, languages),
        random_window(rng, 6, languages[1:]),
        random_window(rng, 17, languages),
    ]
    head = randomised(
        model_from(tiny, "xlrc", languages=languages, xlrc_scale=scale, xlrc_form="published").head.double()
    )
    batch = pack(windows, languages)
    hidden = (0.25 * torch.randn(batch.windows.rows, 32).double()).requires_grad_()  # small, so A_T is no identity

    def literal(**options):
        runs = list(hidden.split(batch.windows.offsets.diff().tolist()))
        targets, sources = runs[:3], iter(runs[3:])
        logits = []
        for window, target in zip(windows, targets, strict=True):
            own = {source.language: next(sources) for source in window.sources}
            logits.append(
                literal_xlrc(head, target, [*map(own.get, languages)], 32**-0.5 if scale == "sqrt" else 1, **options)
            )
        return torch.cat(logits)

    found, tensors = head(hidden, batch).logits, [hidden, *head.parameters()]
    torch.testing.assert_close(found, literal())
    torch.testing.assert_close(gradients(found.sin().sum(), tensors), gradients(literal().sin().sum(), tensors))
    for left_out in ("with_a_t", "with_a_m") if count else ():
        assert (found - literal(**{left_out: False})).abs().max() > 1e-3


def test_esp_and_xlrc_together(tiny):
    window = random_window(np.random.default_rng(0), 14, ("en",))
    model = model_from(tiny, "esp+xlrc", languages=("en",)).double()
    randomised(torch.nn.ModuleList([model.head, model.spe]))
    batch, alone = pack([window], ("en",)), pack([window])
    target = model.encoder(alone, model.added_embeddings(alone)).hidden
    source = model.encoder(batch).hidden[14:]  # with no SPE
    wanted = literal_xlrc(model.head, target, [source], 1, first_half=model.head.esp(target, alone)[0])
    torch.testing.assert_close(model(batch).logits, wanted)


def long_example(answer_start=0, **translations):
    context = "".join(f"第{n}句话在这里。" for n in range(30))
    english = Translation("Which?", " ".join(f"sentence {n} is here." for n in range(30)))
    reference = Reference(context[answer_start : answer_start + 2], answer_start)
    return Example("q", "哪一句？", context, (reference,), translations={"en": english} | translations)


def test_moving_the_answer_changes_no_input(encoders):
    windower = Windower(encoders.tokenizer("bert"), WindowSettings(max_seq_length=48, doc_stride=8))
    first, last = (pack(list(windower.cut([long_example(start)])), ("en",)) for start in (0, 240))
    assert not torch.equal(first.span_labels, last.span_labels)
    inputs = [tree_leaves(batch._replace(span_labels=0, segment_labels=0, kinds=0)) for batch in (first, last)]
    torch.testing.assert_close(*inputs, atol=0, rtol=0)


def test_sources_follow_the_relative_place_and_a_shared_one_is_packed_once(encoders):
    settings = WindowSettings(max_seq_length=32, doc_stride=8, max_source_length=80)
    tokenizer = encoders.tokenizer("bert")
    windows = list(Windower(tokenizer, settings).cut([long_example()]))
    texts = [tokenizer.backend.decode(window.sources[0].ids.tolist()).split() for window in windows]
    for window, words in zip(windows, texts, strict=True):
        middle = long_example().context[: window.char_ends[len(window.char_ends) // 2]].count("。")
        assert str(min(middle, 29)) in words
    distinct = {tuple(words) for words in texts}
    assert pack(windows, ("en",)).windows.runs == len(windows) + len(distinct) < 2 * len(windows)


def test_translations_matter_and_their_order_does_not(trained):
    reader = Reader.from_pretrained(trained(**XLRC) / "model")
    example = long_example(ja=Translation("どれ？", "ここに文がある。"))

    def logits(translations):
        return reader.logits([replace(example, translations=translations)]).spans

    both = logits(example.translations)
    assert np.array_equal(both, logits(dict(reversed(example.translations.items()))))
    assert not np.allclose(both, logits(example.translations | {"ja": Translation("なに？", "別の話だ。")}))
    swapped = XLRC | {"train_translations": ",".join(reversed(XLRC["train_translations"].split(",")))}
    assert weights_bytes(trained(**swapped)) == weights_bytes(trained(**XLRC))


def test_widening_a_trained_span_layer_keeps_its_predictions(trained, tmp_path, caplog):
    span = trained(head="span")
    fit(Settings(**quick_settings(span / "model", tmp_path, **XLRC | {"head": "xlrc"}, max_steps=0)))
    assert "kept: encoder, span; added: xlrc; dropped: nothing" in caplog.text
    for before, after in zip(read_lines(span / "nbest.jsonl"), read_lines(tmp_path / "nbest.jsonl"), strict=True):
        assert after["candidates"][0] == pytest.approx(before["candidates"][0], abs=1e-5)


def test_languages_and_heads_carry_over(trained, tmp_path, caplog):
    first = trained(**XLRC) / "model"
    changes = {"head": "xlrc", "train_translations": f"to={SAMPLE}/train.en.json"}  # Tongan, and a method of Module
    fit(Settings(**quick_settings(first, tmp_path, **changes)))
    assert "added: xlrc.blocks.from_to; dropped: esp, spe" in caplog.text
    assert read_json(tmp_path / "model/config.json")["mrc_ds"]["languages"] == ["en", "ja", "to"]
    before, after = (load_file(folder / "model.safetensors") for folder in (first, tmp_path / "model"))
    assert torch.equal(before["head.xlrc.blocks.from_ja.weight"], after["head.xlrc.blocks.from_ja.weight"])


@torch.no_grad()
def test_saa_is_finite_in_fp16_on_real_multilingual_bert():
    folder = model_folder("google-bert/bert-base-multilingual-cased")
    zh, en = (read_json(SAMPLE / f"dev.{language}.json")["data"][0]["paragraphs"][0] for language in ("zh", "en"))
    english = Translation(en["qas"][0]["question"], en["context"])
    example = Example("q", zh["qas"][0]["question"], zh["context"], translations={"en": english})
    batch = pack(list(Windower(TextTokenizer.of(tokenizer_of(folder)), WindowSettings()).cut([example])), ("en",))
    model = model_from(folder, "xlrc", languages=("en",)).eval()
    hidden = model.encoder(batch).hidden
    assert (hidden @ hidden.T).max() > 100  # exp of this is far beyond fp16
    wanted = model.head(hidden, batch).logits
    torch.testing.assert_close(model.head.half()(hidden.half(), batch).logits.float(), wanted, atol=2e-2, rtol=2e-2)


def test_the_stable_form_has_the_same_forward_pass_and_learns_only_through_the_values(tiny):
    batch = pack([random_window(np.random.default_rng(0), 11, ("en",))], ("en",))
    stable = model_from(tiny, "xlrc", languages=("en",)).head.double()
    published = model_from(tiny, "xlrc", languages=("en",), xlrc_form="published").head.double()
    assert not stable.xlrc.blocks["from_en"].weight.any()
    assert published.xlrc.blocks["from_en"].weight.any()
    published.load_state_dict(randomised(stable).state_dict())
    hidden = (0.25 * torch.randn(batch.windows.rows, 32).double()).requires_grad_()
    found = stable(hidden, batch).logits
    torch.testing.assert_close(found, published(hidden, batch).logits)

    target, source = hidden[:11], hidden[11:]
    with torch.no_grad():
        weights = ((target @ target.T).softmax(1) @ (target @ source.T) @ (source @ source.T).softmax(1).T).softmax(1)
    xlrc = stable.xlrc
    wanted = stable.span(target) + xlrc.span(xlrc.norm(target + xlrc.blocks["from_en"](weights @ source) + xlrc.bias))
    tensors = [hidden, *stable.parameters()]
    torch.testing.assert_close(gradients(found.sin().sum(), tensors), gradients(wanted.sin().sum(), tensors))


def test_xlrc_learns_what_only_the_translation_tells(tiny, tmp_path):
    """Every question is the same, and its passage is four characters. The translation names the right one."""
    rng, rows = np.random.default_rng(0), []
    for number in range(460):
        characters = rng.choice(list("山水火木金土"), 4, replace=False).tolist()
        rows.append({"id": number, "question": "？", "context": "".join(characters), "answer": rng.choice(characters)})
    hints = [{"id": row["id"], "question": "？", "context": row["answer"] * 4} for row in rows]
    translations = f"en={write_lines(tmp_path / 'hints.jsonl', hints)}"
    files = {"train_file": write_lines(tmp_path / "train.jsonl", rows[:400]), "train_translations": translations}
    held_out = write_lines(tmp_path / "dev.jsonl", rows[400:])
    files |= {"validation_file": held_out, "validation_translations": translations}
    training = {"max_steps": 200, "batch_size": 16, "dropout": 0, "source_dropout": 0, "logging_steps": 100}
    settings = quick_settings(tiny, tmp_path / "run", head="xlrc", max_answer_length=1, **files, **training)
    assert fit(Settings(**settings))["exact_match"] >= 90
    unaided = Reader.from_pretrained(tmp_path / "run/model").answer("？", [row["context"] for row in rows[400:]])
    assert sum(answer.text == row["answer"] for answer, row in zip(unaided, rows[400:], strict=True)) < 30
