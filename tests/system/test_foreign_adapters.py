"""Folders that `peft` wrote, held to the answers of the model that it trained."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForQuestionAnswering

from mrc_ds import Reader, UserError
from mrc_ds.system.hub import model_folder
from tests.support.files import read_json
from tests.support.readers import tiny_model, tiny_tokenizer


def adapted(model, folder, task="QUESTION_ANS", save_embeddings=False, **options):
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type=task, r=4, lora_alpha=12, **options)).eval()
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.data.normal_(std=0.2)
    model.save_pretrained(folder, save_embedding_layers=save_embeddings)
    return model


def best_of(folder):
    answer = Reader.from_pretrained(folder).answer("Where is it?", "It is in Oslo, by the sea.")
    return answer.text, pytest.approx(answer.score, abs=1e-4)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bert", {}),
        ("bert", {"target_modules": ["value", "dense"], "use_rslora": True, "bias": "all"}),
        ("bert", {"target_modules": ["key", "word_embeddings"], "rank_pattern": {"key": 2}}),
        ("bert", {"use_dora": True}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "qa_outputs"], "task": None}),  # Conv1D and Linear
    ],
)
def test_it_answers_as_the_model_that_peft_merges(tmp_path, kind, options):
    # The adapter's span layer must replace the base's own, or stand in for a missing one.
    own_class = AutoModel if "use_rslora" in options else AutoModelForQuestionAnswering
    tiny_model(base := tmp_path / "base", kind, tiny_tokenizer("bert"), own_class)
    model = adapted(AutoModelForQuestionAnswering.from_pretrained(base), tmp_path / "adapter", **options)
    shutil.copytree(base, tmp_path / "merged", ignore=shutil.ignore_patterns("model*"))
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert best_of(tmp_path / "adapter") == best_of(tmp_path / "merged")


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    "options",
    [{"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["lm_head", "embed_tokens"]}, {}],
    ids=str,
)
@torch.no_grad()
def test_added_tokens_and_a_tied_output_layer_give_the_states_that_were_trained(tmp_path, options):
    tiny_model(
        base := tmp_path / "base", "llama", tiny_tokenizer("bert"), AutoModelForCausalLM, tie_word_embeddings=True
    )
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(203, mean_resizing=False)
    model, ids = adapted(model, tmp_path / "adapter", "CAUSAL_LM", True, **options), torch.tensor([[5, 202, 9]])
    opened = AutoModel.from_pretrained(model_folder(str(tmp_path / "adapter")))
    torch.testing.assert_close(
        opened(ids).last_hidden_state, model(ids, output_hidden_states=True).hidden_states[-1], atol=1e-4, rtol=1e-4
    )


def test_one_that_cannot_be_merged_is_refused_with_the_reason(tiny, encoders, tmp_path):
    adapted(AutoModelForQuestionAnswering.from_pretrained(tiny), adapter := tmp_path / "adapter")
    config, tensors = read_json(adapter / "adapter_config.json"), load_file(adapter / "adapter_model.safetensors")
    for change, stored, message in (
        ({}, {}, "holds no tensors"),
        ({}, {name: torch.zeros(0) for name in tensors}, "holds empty tensors"),
        ({}, {name: tensor for name, tensor in tensors.items() if "layer.1" not in name}, "it lacks .*layer.1"),
        ({"target_modules": ["query"]}, tensors, "has no place for .*value"),
        ({"peft_type": "UNHEARD_OF"}, tensors, "peft cannot merge"),
        ({"base_model_name_or_path": None}, tensors, "names no base model"),
        ({"base_model_name_or_path": str(adapter)}, tensors, "names itself as its base"),
        ({"base_model_name_or_path": str(tmp_path / "gone")}, tensors, "needs the base"),
        ({"base_model_name_or_path": str(encoders("bert", small=True, hidden_size=16))}, tensors, "peft cannot merge"),
    ):
        (adapter / "adapter_config.json").write_text(json.dumps(config | change))
        save_file(stored, adapter / "adapter_model.safetensors")
        with pytest.raises(UserError, match=message):
            model_folder(str(adapter))
