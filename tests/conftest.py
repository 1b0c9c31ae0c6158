import gc
import logging
import os
import tempfile
from pathlib import Path

import pytest

# Before any library reads them. Models stay in the Hub's usual cache; all else goes to a scratch folder.
_SCRATCH = tempfile.TemporaryDirectory(prefix="mrc-tests-")
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(Path.home() / ".cache/mrc-ds/builds"))
os.environ.update(
    MRC_CACHE=_SCRATCH.name,
    MRC_MIRROR="http://127.0.0.1:9",  # no test may reach a publisher
    HF_DATASETS_CACHE=f"{_SCRATCH.name}/datasets",
    NETRC=f"{_SCRATCH.name}/netrc",
    HAYSTACK_TELEMETRY_ENABLED="False",
    WANDB_MODE="disabled",
    WANDB_ERROR_REPORTING="false",
    TOKENIZERS_PARALLELISM="false",
)
os.environ.pop("WANDB_API_KEY", None)


def pytest_configure(config):
    """Only `-m gpu` sees a card. The other tests hold runs to the same bits, in fp32, and share the machine."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from mrc_ds.system import memory

    memory.collect_less_often()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU, and `-m gpu`")


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Each run collects garbage twice, and looking through the libraries' objects would double a tiny run's time."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _logs(caplog):
    caplog.set_level(logging.INFO, logger="mrc_ds")


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    """`encoders("roberta")` is the folder of a tiny random encoder with that type's real tokenizer."""
    from tests.support.models import Encoders

    return Encoders(tmp_path_factory.mktemp("encoders"))


@pytest.fixture(scope="session")
def tiny(encoders):
    """A tiny BERT with a small vocabulary, which makes a run a third shorter."""
    return encoders("bert", small=True)


@pytest.fixture(scope="session")
def trained(tiny, tmp_path_factory):
    """`trained(head="span")` is a finished run on the Chinese sample. Each is trained once, so do not change it."""
    from mrc_ds import Settings, fit
    from tests.support.files import quick_settings

    runs = {}

    def train(**changes):
        key = repr(sorted(changes.items()))
        if key not in runs:
            runs[key] = tmp_path_factory.mktemp("run")
            fit(Settings(**quick_settings(tiny, runs[key], **changes)))
        return runs[key]

    return train


@pytest.fixture
def cli(capsys):
    """Runs `mrc-ds` in this process. Gives its standard output, or with `status` its error message."""
    from mrc_ds.cli import main

    def run(*words, status=0):
        capsys.readouterr()
        try:
            main([str(word) for word in words])
            found = 0
        except SystemExit as stop:
            found = stop.code
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status else out

    return run


@pytest.fixture(scope="module")
def doubter(tiny, tmp_path_factory):
    """A transformers reader with no card, whose [CLS] outscores every span."""
    import torch
    from transformers import AutoModelForQuestionAnswering, AutoTokenizer

    from tests.support.answering import PASSAGES, QUESTION

    folder = tmp_path_factory.mktemp("reader")
    model, tokenizer = AutoModelForQuestionAnswering.from_pretrained(tiny), AutoTokenizer.from_pretrained(tiny)
    with torch.no_grad():
        states = model.base_model(**tokenizer(QUESTION, PASSAGES[2], return_tensors="pt")).last_hidden_state
        model.qa_outputs.weight[:] = states[0, 0]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
