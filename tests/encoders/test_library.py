"""Every question-answering class of transformers gives its own answer through us, or is refused with the reason."""

import shutil

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoModel, AutoModelForQuestionAnswering, AutoModelForTextEncoding, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES

from mrc_ds import Reader, Settings, UserError, fit
from mrc_ds.answering.export.transformers_folder import export
from mrc_ds.data.examples import Example
from mrc_ds.data.windows.tokens import TextTokenizer
from mrc_ds.modeling.builder import build_model
from mrc_ds.modeling.writer import named_weights, save_model
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.settings.groups import AnswerSettings, EncoderSettings, HeadSettings, WindowSettings
from mrc_ds.training.plan import starting_model
from tests.support.files import SAMPLE, logged, quick_settings, read_json
from tests.support.readers import tiny_config, tiny_model, tiny_tokenizer

EXAMPLES = [
    Example("long", "When was it built?", "The mill was built in 1903, by the river."),
    Example("short", "Where?", "Up north."),
]
REFUSED = {
    "canine": "no character offsets",
    "layoutlmv2": "image and layout",
    "layoutlmv3": "image and layout",
    "lxmert": "questions about images",
    "reformer": "windows of certain lengths",
    "splinter": "layers of its own",
}


def style_of(kind):
    has_types = kind == "funnel" or getattr(tiny_config(kind), "type_vocab_size", 0) > 1
    return "xlnet" if kind == "xlnet" else "bert" if has_types and kind != "longformer" else "roberta"


@torch.no_grad()
def plain_logits(model, tokenizer, example):
    """Of the passage's tokens, and the score of no answer. The inputs are those of the library's own run_qa.py."""
    if passage_first := model.config.model_type == "xlnet":
        inputs = tokenizer(example.context, example.question, return_tensors="pt", return_token_type_ids=True)
    else:
        inputs = tokenizer(example.question, example.context, return_tensors="pt")
    output = model(**inputs)
    logits = torch.stack([output.start_logits[0], output.end_logits[0]], 1)
    return logits[[text == 1 - passage_first for text in inputs.sequence_ids()]], logits[-passage_first].sum()


def assert_same_logits(folder, model, **options):
    """We read both questions in one batch, and transformers each alone."""
    found, tokenizer = Reader.from_pretrained(folder, **options).logits(EXAMPLES), AutoTokenizer.from_pretrained(folder)
    spans, null = zip(*(plain_logits(model, tokenizer, example) for example in EXAMPLES), strict=True)
    wanted = torch.cat(spans), torch.stack(null)
    torch.testing.assert_close((torch.tensor(found.spans), torch.tensor(found.null)), wanted, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("kind", MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES)
def test_each_class_gives_its_own_logits_or_is_refused(tmp_path, kind):
    if kind in REFUSED and kind != "splinter":
        tiny_config(kind).save_pretrained(tmp_path)
    else:
        model = tiny_model(tmp_path, kind, tiny_tokenizer(style_of(kind)))
    if kind in REFUSED:
        with pytest.raises(UserError, match=REFUSED[kind]):
            Reader.from_pretrained(tmp_path)
    else:
        assert_same_logits(tmp_path, model)


def saved_as_ours(source, folder, input_rules=2):
    """As a run of no steps would save it, which an earlier release has begun under those rules."""
    start = starting_model(source, EncoderSettings(), {"input_rules": input_rules})
    spec = ModelSpec(HeadSettings(head="span"), WindowSettings(max_seq_length=128), AnswerSettings())
    save_model(folder, named_weights(build_model(start, spec)[0]), spec, start, start.tokenizer(), str(source))
    return folder


@pytest.mark.parametrize(("kind", "packed"), [("bert", True), ("bert", False), ("gpt2", False)])
@pytest.mark.parametrize("gives_types", [False, True])
def test_a_reader_gets_token_types_only_if_its_tokenizer_gives_them(tmp_path, kind, packed, gives_types):
    names = ["input_ids", "attention_mask"] + ["token_type_ids"] * gives_types
    model = tiny_model(tmp_path, kind, tiny_tokenizer("bert", model_input_names=names))
    assert ("token_type_ids" in AutoTokenizer.from_pretrained(tmp_path)("a", "b")) == gives_types
    assert_same_logits(tmp_path, model, packed_encoder=packed)


@pytest.mark.parametrize("kind", ["longformer", "xlnet", "modernbert", "big_bird", "bart", "t5", "llama", "albert"])
def test_a_reader_keeps_its_logits_when_it_becomes_ours_and_goes_back(tmp_path, kind):
    model = tiny_model(tmp_path / "theirs", kind, tiny_tokenizer(style_of(kind)))
    ours = saved_as_ours(tmp_path / "theirs", tmp_path / "ours")
    export(ours, tmp_path / "plain", trust_remote_code=False)
    wanted = Reader.from_pretrained(tmp_path / "theirs").logits(EXAMPLES).spans
    torch.testing.assert_close(Reader.from_pretrained(ours).logits(EXAMPLES).spans, wanted)
    assert_same_logits(tmp_path / "plain", model)
    assert_same_logits(tmp_path / "plain", AutoModelForQuestionAnswering.from_pretrained(tmp_path / "plain"))


def test_a_run_under_the_first_rules_gives_longformer_no_global_attention(tmp_path):
    tiny_model(tmp_path / "theirs", "longformer", tiny_tokenizer("roberta"))
    folders = [saved_as_ours(tmp_path / "theirs", tmp_path / str(rules), input_rules=rules) for rules in (1, 2)]
    assert [read_json(folder / "config.json")["format_version"] for folder in folders] == [1, 2]
    old, new = (Reader.from_pretrained(folder).logits(EXAMPLES).spans for folder in folders)
    assert abs(old - new).max() > 0.01


@pytest.mark.parametrize(
    ("kind", "changes"), [("modernbert", {}), ("modernbert", {"norm_bias": True}), ("rembert", {})]
)
def test_a_model_trained_here_answers_the_same_in_transformers(tmp_path, kind, changes):
    names = ["input_ids", "attention_mask"]  # RemBERT is trained with token types, so its export must ask for them
    tiny_model(tmp_path / "bare", kind, tiny_tokenizer("bert", model_input_names=names), AutoModel, **changes)
    ours = saved_as_ours(tmp_path / "bare", tmp_path / "ours")
    export(ours, tmp_path / "plain", trust_remote_code=False)
    shutil.copy(tmp_path / "plain/tokenizer_config.json", ours)
    for folder in (ours, tmp_path / "plain"):
        assert_same_logits(folder, AutoModelForQuestionAnswering.from_pretrained(tmp_path / "plain"))


@pytest.mark.parametrize(
    ("kind", "rules", "reason"),
    [("t5", 2, "needs decoder"), ("big_bird", 2, "needs qa_cl"), ("longformer", 1, "differ")],
)
def test_an_export_that_would_answer_differently_is_refused(tmp_path, kind, rules, reason):
    tiny_model(tmp_path / "bare", kind, tiny_tokenizer("roberta"), AutoModel)
    with pytest.raises(UserError, match=reason):
        export(saved_as_ours(tmp_path / "bare", tmp_path / "ours", input_rules=rules), tmp_path / "plain", False)
    assert not (tmp_path / "plain").exists()


@pytest.mark.parametrize(
    "kind",
    [
        "t5",
        "bart",
        "xlnet",
        *(
            pytest.param(kind, marks=pytest.mark.full)
            for kind in ("fnet", "squeezebert", "longformer", "opt", "funnel", "big_bird")
        ),
    ],
)
def test_an_unusual_encoder_trains_with_esp_and_answers(tmp_path, kind):
    loader = AutoModelForTextEncoding if kind == "t5" else AutoModel  # T5's encoder alone
    tiny_model(
        tmp_path / "bare",
        kind,
        tiny_tokenizer(style_of(kind)),
        loader,
        **{"architectures": ["FunnelModel"]} if kind == "funnel" else {},
    )
    files = {"train_file": SAMPLE / "train.en.json", "validation_file": None, "max_train_samples": 4}
    fit(Settings(**quick_settings(tmp_path / "bare", tmp_path / "run", **files, max_steps=2, deepspeed="zero3")))
    assert len(logged(tmp_path / "run")) == 2
    answer = Reader.from_pretrained(tmp_path / "run/model").answer(EXAMPLES[0].question, EXAMPLES[0].context)
    assert EXAMPLES[0].context[answer.start : answer.end] == answer.text != ""


@pytest.mark.parametrize("splits_first", [False, True])
def test_no_word_loses_its_first_letter_where_the_tokenizer_adds_a_blank_before_it(splits_first):
    """RobBERT's adds the blank, and its template then takes that for a character of the text."""
    backend = Tokenizer(models.BPE({"Ġ": 0, "a": 1, "b": 2, "Ġa": 3, "<s>": 4, "</s>": 5}, [("Ġ", "a")]))
    steps = [pre_tokenizers.WhitespaceSplit()] * splits_first + [pre_tokenizers.ByteLevel(add_prefix_space=True)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.post_processor = processors.RobertaProcessing(("</s>", 5), ("<s>", 4), add_prefix_space=False)
    tokens = TextTokenizer(backend.to_str()).tokenize(["ab ab"])["ab ab"]
    assert (tokens.starts.tolist(), tokens.ends.tolist()) == ([0, 1, 3, 4], [1, 2, 4, 5])


@pytest.mark.full
@pytest.mark.parametrize("kind", ["mobilebert", "modernbert"])
def test_a_reader_with_conventions_is_exported_to_onnx(tmp_path, cli, kind):
    tiny_model(tmp_path / "theirs", kind, tiny_tokenizer("bert"))
    cli("export", tmp_path / "theirs", "--format", "onnx", "--output_dir", tmp_path / "onnx")
    found, wanted = (Reader.from_pretrained(tmp_path / name).logits(EXAMPLES).spans for name in ("onnx", "theirs"))
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)
