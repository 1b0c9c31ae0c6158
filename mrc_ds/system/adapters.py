"""LoRA adapters in PEFT's format: writing one, and merging one into its base, which gives an ordinary model folder.

A folder of ours also has the head, the tokenizer and the reader's settings, in files that PEFT passes over. We merge
such a one ourselves, a piece at a time. Any other is left to `foreign_adapters.py`.
"""

import logging
import pickle
import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mrc_ds.system.cache import cache_root
from mrc_ds.system.errors import UserError, first_line
from mrc_ds.system.files import (
    file_digest,
    locked,
    read_stored_json,
    value_digest,
    weight_files,
    write_json,
    written_aside,
)
from mrc_ds.system.foreign_adapters import merge_with_peft
from mrc_ds.system.text import read_text
from mrc_ds.system.values import json_object

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

CONFIG, WEIGHTS, HEAD, READER = "adapter_config.json", "adapter_model", "head.safetensors", "reader_config.json"
_WRAPPED = "base_model.model."  # before every name in PEFT's file
_BASE = "base_weights"  # in the reader's settings: the digest of those on which the adapter was trained
_TRANSPOSED = "transposed_modules"  # likewise: those that store W as [in, out], if only some of them do
_MERGING = 2  # the version of our way to merge, so that the cache gives nothing that an earlier one got wrong
_PIECE_BYTES = 2**30
_TOKENIZER = re.compile(r"\w*(token|vocab)\w*\.(json|txt|model)|merges\.txt|.*\.(model|spm|codes)")


def add_product(weight: "Tensor", down: "Tensor", up: "Tensor", scale: float, *, transposed: bool) -> None:
    """W += s · B A, in place."""
    (weight.T if transposed else weight).addmm_(up.float(), down.float(), alpha=scale)


class Adapter(NamedTuple):
    base: str  # its name, and its folder
    base_folder: Path
    pairs: dict[str, tuple["Tensor", "Tensor"]]  # A and B, by the name of the weight in the bare transformers encoder
    scale: int  # α / r
    transposed: set[str]  # those of the weights that are stored as [in, out], as GPT-2 and its kin do
    head: dict[str, "Tensor"]  # all weights beyond the encoder's

    def write(self, folder: Path, model: Path, prefix: str | None) -> None:
        """`model` is the merged model's folder.

        With the `prefix` of the encoder in transformers' question-answering class, the adapter is for that class, and
        has its span layer. Without, it is for the bare encoder, so that PEFT never answers otherwise than we do.
        """
        from safetensors.torch import save

        within = f"{_WRAPPED}{prefix}." if prefix else _WRAPPED
        modules = {name.removesuffix(".weight"): pair for name, pair in self.pairs.items()}
        tensors = {
            f"{within}{module}.lora_{letter}.weight": matrix.clone()
            for module, pair in modules.items()
            for letter, matrix in zip("AB", pair, strict=True)
        }
        if prefix:
            tensors |= {f"{_WRAPPED}qa_outputs.{kind}": self.head[f"head.span.{kind}"] for kind in ("weight", "bias")}
        rank = len(next(iter(modules.values()))[0])
        config = {
            "peft_type": "LORA",
            "task_type": "QUESTION_ANS" if prefix else "FEATURE_EXTRACTION",
            "base_model_name_or_path": self.base,
            "revision": None if Path(self.base).is_dir() else self.base_folder.name,  # which is its commit
            "r": rank,
            "lora_alpha": self.scale * rank,
            "target_modules": sorted(modules),
            "modules_to_save": ["qa_outputs"] if prefix else None,
            "fan_in_fan_out": bool(self.transposed),
            "inference_mode": True,
        }
        write_json(folder / CONFIG, config)
        (folder / f"{WEIGHTS}.safetensors").write_bytes(save(tensors, {"format": "pt"}))
        (folder / HEAD).write_bytes(save(self.head, {"format": "pt"}))
        notes: dict[str, Any] = {_BASE: _digest(self.base_folder)}
        notes |= {_TRANSPOSED: sorted(self.transposed)} if set() < self.transposed < self.pairs.keys() else {}
        write_json(folder / READER, read_stored_json(model / "config.json") | notes)
        for file in _tokenizer_files(model):
            shutil.copyfile(file, folder / file.name)


def is_adapter(folder: Path) -> bool:
    """A folder that has whole weights as well is a model."""
    return (folder / CONFIG).is_file() and not weight_files(folder)


def base_of(adapter: Path) -> tuple[str, str | None]:
    """Its name and revision."""
    config = _object_in(adapter / CONFIG)
    if not isinstance(name := config.get("base_model_name_or_path"), str) or not name:
        raise UserError(f"{adapter / CONFIG} names no base model. Put its name into base_model_name_or_path.")
    return name, config.get("revision")


def merged(adapter: Path, base: Path) -> Path:
    """The folder of the merged model, which is written into the cache when it is first asked for."""
    own = [file for file in sorted(adapter.iterdir()) if _belongs_to_adapter(file.name)]
    sources = [*own, *_tokenizer_files(base), base / "config.json"]
    if not (weight_files(base) and (base / "config.json").is_file()):
        raise UserError(f"{base}, the base of the adapter {adapter}, lacks its config.json or its weights.")
    weights = _digest(base)
    if (adapter / READER).exists() and _object_in(adapter / READER).get(_BASE, weights) != weights:
        raise UserError(
            f"The adapter {adapter} was trained on other weights than {base} has now. Name those in {CONFIG}.\n"
            f"If they are the same but saved anew, remove {_BASE} from {READER}."
        )
    key = value_digest([_MERGING, weights, *([file.name, file_digest(file)] for file in sources)])[:16]
    folder = cache_root() / "merged" / key / adapter.resolve().name  # the name of a Hub model's folder is its commit
    with locked(folder.parent / ".lock"):
        if not folder.exists():
            log.info("Merging the adapter %s with %s, into %s.", adapter, base, folder)
            with written_aside(folder) as aside:
                aside.mkdir()
                config, tensors = _object_in(adapter / CONFIG), _adapters_tensors(adapter)
                (_merge_ours if (adapter / READER).exists() else merge_with_peft)(adapter, config, tensors, base, aside)
                for file in [*(_tokenizer_files(adapter) or _tokenizer_files(base)), *adapter.glob("README.md")]:
                    shutil.copyfile(file, aside / file.name)
    return folder


def _belongs_to_adapter(name: str) -> bool:
    return name in (CONFIG, HEAD, READER, "README.md") or name.startswith(WEIGHTS) or bool(_TOKENIZER.fullmatch(name))


def _digest(model: Path) -> str:
    return value_digest([file_digest(file) for file in weight_files(model)])


def _tokenizer_files(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.iterdir()) if _TOKENIZER.fullmatch(file.name)]


def _adapters_tensors(adapter: Path) -> dict[str, "Tensor"]:
    stored = sorted(adapter.glob(f"{WEIGHTS}.*"), key=lambda file: file.suffix != ".safetensors")
    if not stored:
        raise UserError(f"{adapter} has no weights: {WEIGHTS}.safetensors is missing.")
    tensors = dict(_tensors(stored[0]))
    if not tensors or not all(tensor.numel() for tensor in tensors.values()):
        raise UserError(
            f"{stored[0]} holds {'empty' if tensors else 'no'} tensors. That happens when an adapter is saved under "
            "ZeRO-3 without gathering its weights. Save it again from its checkpoint."
        )
    return tensors


def _merge_ours(adapter: Path, config: dict[str, Any], tensors: dict[str, "Tensor"], base: Path, target: Path) -> None:
    """The matrices that the adapter changes are merged in fp32, and stay so."""
    from safetensors.torch import save_file

    # The weights keep the base's names, which follow from its class.
    reader = _object_in(adapter / READER)
    reader["architectures"] = _object_in(base / "config.json").get("architectures")
    reader.pop(_BASE, None)
    transposed, index = reader.pop(_TRANSPOSED, None), dict[str, str]()
    with _fitting(adapter, base):
        if ":" in (code := " ".join([reader["mrc_ds"]["head"]["head"], *reader["mrc_ds"].get("outputs", ())])):
            # The guard against a stranger's code looks into the folder that is opened, which would be the merged one.
            raise UserError(f"The adapter {adapter} would import {code}. Open the model/ of its run instead.")
        stored = {own: tensor for name, tensor in tensors.items() for own in _spellings(name.removeprefix(_WRAPPED))}
        left = set(config["target_modules"])
        for number, weights in enumerate(_pieces(base), 1):
            for name in weights:
                for module in left.intersection(_spellings(name.removesuffix(".weight"))):
                    down, up = (stored[f"{module}.lora_{letter}.weight"] for letter in "AB")
                    is_transposed = config["fan_in_fan_out"] if transposed is None else f"{module}.weight" in transposed
                    weights[name] = weights[name].float()
                    add_product(weights[name], down, up, config["lora_alpha"] / config["r"], transposed=is_transposed)
                    left.remove(module)
            save_file(weights, target / f"model-{number:05}.safetensors", {"format": "pt"})
            index |= dict.fromkeys(weights, f"model-{number:05}.safetensors")
    if left:
        raise UserError(f"The adapter {adapter} does not fit its base {base}, which has no place for {min(left)}.")
    write_json(target / "config.json", reader)
    write_json(target / "model.safetensors.index.json", {"metadata": {}, "weight_map": index})
    # By its name this file is read last, so it replaces any head that the base has.
    save_file(dict(_tensors(adapter / HEAD)), target / "model_head.safetensors", {"format": "pt"})
    for file in base.glob("*.py"):
        shutil.copyfile(file, target / file.name)


@contextmanager
def _fitting(adapter: Path, base: Path) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, KeyError, TypeError, ZeroDivisionError) as error:
        raise UserError(f"The adapter {adapter} is damaged, or does not fit its base {base}: {error!r}.") from None


def _spellings(name: str) -> list[str]:
    """Either side may have the name of the encoder within a task's model in front, such as `bert.`, or lack it."""
    return [name, name.partition(".")[2]]


def _pieces(model: Path) -> Iterator[dict[str, "Tensor"]]:
    """A model's weights, a part at a time, as even one of its files may be larger than the host's memory."""
    piece: dict[str, Tensor] = {}
    size = 0
    for name, weight in chain.from_iterable(map(_tensors, weight_files(model))):
        if size > _PIECE_BYTES:
            yield piece
            piece, size = {}, 0
        piece[name] = weight
        size += weight.nbytes
    yield piece


def _tensors(file: Path) -> Iterator[tuple[str, "Tensor"]]:
    import torch
    from safetensors import SafetensorError, safe_open

    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "pt", backend="pread") as opened:
                yield from ((name, opened.get_tensor(name)) for name in opened.keys())  # noqa: SIM118 (not a mapping)
        else:  # in a pickle, tied weights share their memory, and merging into one must not change the other
            loaded = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
            yield from ((name, weight.contiguous().clone()) for name, weight in loaded.items())
    except (RuntimeError, EOFError, AttributeError, SafetensorError, pickle.UnpicklingError) as error:
        raise UserError(f"{file} is damaged or holds more than tensors: {first_line(error)}") from None


def _object_in(file: Path) -> dict[str, Any]:
    return json_object(read_text(file), str(file))
