import pytest

from mrc_ds.settings.flags import FIELDS
from mrc_ds.system.errors import suggest


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("learing_rate", "learning_rate"),
        ("learningrate", "learning_rate"),
        ("Batch_Size", "batch_size"),
        ("output_dri", "output_dir"),
        ("num_train_epoch", "num_train_epochs"),
        ("gradiant_checkpointng", "gradient_checkpointing"),
        ("max_seq_len", "max_seq_length"),
        ("sed", "seed"),
    ],
)
def test_a_misspelling_is_offered_its_name(typed, meant):
    assert suggest(typed, FIELDS, "--") == f" Did you mean --{meant}?"


@pytest.mark.parametrize(
    "typed",
    [
        *("min_answer_length", "max_train_steps", "eval_batch_size", "adam_beta3", "lora_alpha", "num_workers"),
        *("logging_dir", "label_smoothing", "predict_file", "model", "max_length", "save", "warmup_epochs"),
    ],
)
def test_a_name_that_means_something_else_is_offered_nothing(typed):
    assert suggest(typed, FIELDS) == ""


def test_no_setting_is_taken_for_a_misspelling_of_another():
    assert [name for name in FIELDS if suggest(name, set(FIELDS) - {name})] == []
