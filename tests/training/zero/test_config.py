import json

import pytest

from mrc_ds import Settings, UserError
from mrc_ds.system.cache import shipped
from mrc_ds.training.zero.config import load_zero


def load(tmp_path, config, **settings):
    (tmp_path / "ds.json").write_text(json.dumps(config))
    return load_zero(Settings(deepspeed=tmp_path / "ds.json", precision="fp16", **settings))


def test_shipped_files_are_found_by_name_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in shipped("ds_configs").glob("*.json"):
        for name in (path.stem, f"ds_configs/{path.name}"):
            zero = load_zero(Settings(deepspeed=name, precision="fp32"))
            assert (zero.stage, zero.offloads) == (int(path.stem[4]), "offload" in name)
            assert zero.config["timers"] == {"throughput": {"enabled": False}}
    with pytest.raises(UserError, match="Did you mean zero2"):
        load_zero(Settings(deepspeed="zeroo2"))


def test_a_file_written_for_the_transformers_trainer_works(tmp_path):
    optimizer = {"type": "AdamW", "params": {"lr": "auto", "betas": [0.9, 0.98], "eps": "auto"}}
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}}
    config = {"optimizer": optimizer, "scheduler": scheduler, "train_batch_size": 24, "fp16": {"enabled": "auto"}}
    zero = load(
        tmp_path,
        config | {"zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"}},
        lr_scheduler_type="constant_with_warmup",
    )
    assert zero.adam == {"betas": [0.9, 0.98]}
    assert zero.sized(3, 2)["train_batch_size"] == 6
    assert zero.config["fp16"] == {"enabled": True}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"train_batch_size": 32}, "train_batch_size to 32, but --batch_size is 24"),
        ({"gradient_accumulation_steps": 2}, "follows from --batch_size"),
        ({"optimizer": {"params": {"lr": 1e-3}}}, "--learning_rate"),
        ({"optimizer": {"type": "Lamb"}}, "trains with AdamW"),
        ({"bf16": {"enabled": True}}, "--precision is fp16"),
        ({"scheduler": {"params": {"warmup_num_steps": 5}}}, "--warmup_ratio"),
        ({"scheduler": {"type": "WarmupLR", "params": {}}}, "Pass --lr_scheduler_type constant_with_warmup"),
        ({"scheduler": {"type": "OneCycle"}}, "OneCycle, but --lr_scheduler_type is linear. Remove it"),
        ({"zero_optimization": {"stage": 4}}, "0, 1, 2 or 3"),
        ([], "must be a JSON object"),
    ],
)
def test_a_value_that_disagrees_is_an_error(tmp_path, config, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, config)


def test_a_run_that_began_under_an_ignored_scheduler_goes_on_with_a_warning(tmp_path, caplog):
    (tmp_path / "ds.json").write_text('{"scheduler": {"type": "WarmupLR"}}')
    load_zero(Settings(deepspeed=tmp_path / "ds.json", precision="fp32"), begun=True)
    assert "began with linear, and goes on so" in caplog.text


def test_adams_settings_come_from_the_flags_or_the_file_but_not_from_both(tmp_path):
    config = {"optimizer": {"params": {"eps": 1e-6}}}
    assert load(tmp_path, config, adam_beta2=0.98).adam == {"betas": [0.9, 0.98], "eps": 1e-6}
    with pytest.raises(UserError, match="--adam_epsilon is 1e-07"):
        load(tmp_path, config, adam_epsilon=1e-7)
