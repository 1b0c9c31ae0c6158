"""LoRA adapters in PEFT's format: writing one, and merging one into its base, which gives an ordinary model folder.

A folder of ours also has the head, the tokenizer and the reader's settings, in files that PEFT passes over.
"""

import json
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
from mrc_ds.system.files import file_digest, locked, read_stored_json, value_digest, write_json, written_aside
from mrc_ds.system.text import read_text
from mrc_ds.system.values import json_object

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

CONFIG, WEIGHTS, HEAD, READER = "adapter_config.json", "adapter_model", "head.safetensors", "reader_config.json"
_WRAPPED = "base_model.model."  # before every name in PEFT's file
_BASE = "base_weights"  # in the reader's settings: the digest of those on which the adapter was trained
_PIECE_BYTES = 2**30
_TOKENIZER = re.compile(r"\w*(token|vocab)\w*\.(json|txt|model)|merges\.txt|.*\.(model|spm|codes)")
# Each makes an adapted layer compute something else than W x + s · B A x.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "arrow_config", "kasa_config"),
    *("layer_replication", "target_parameters", "trainable_token_indices"),
)
# The other ways to start an adapter, such as PiSSA, take something out of the base's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def add_product(weight: "Tensor", down: "Tensor", up: "Tensor", scale: float, *, transposed: bool) -> None:
    """W += s · B A, in place."""
    (weight.T if transposed else weight).addmm_(up.float(), down.float(), alpha=scale)


class Adapter(NamedTuple):
    base: str  # its name, and its folder
    base_folder: Path
    pairs: dict[str, tuple["Tensor", "Tensor"]]  # A and B, by the name of the weight in the bare transformers encoder
    scale: int  # α / r
    transposed: bool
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
            "fan_in_fan_out": self.transposed,
            "inference_mode": True,
        }
        write_json(folder / CONFIG, config)
        (folder / f"{WEIGHTS}.safetensors").write_bytes(save(tensors, {"format": "pt"}))
        (folder / HEAD).write_bytes(save(self.head, {"format": "pt"}))
        write_json(folder / READER, read_stored_json(model / "config.json") | {_BASE: _digest(self.base_folder)})
        for file in _tokenizer_files(model):
            shutil.copyfile(file, folder / file.name)


def is_adapter(folder: Path) -> bool:
    """A folder that has whole weights as well is a model."""
    return (folder / CONFIG).is_file() and not _weight_files(folder)


def base_of(adapter: Path) -> tuple[str, str | None]:
    """Its name and revision. What cannot be merged is refused here, before a base is downloaded for it."""
    config = _object_in(adapter / CONFIG)
    if not isinstance(name := config.get("base_model_name_or_path"), str) or not name:
        raise UserError(f"{adapter / CONFIG} names no base model. Put its name into base_model_name_or_path.")
    unusual = [key for key in _VARIANTS if config.get(key)]
    unusual += ["peft_type"] * (config.get("peft_type") != "LORA")
    unusual += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_STARTS)
    if unusual:
        raise UserError(
            f"{adapter} is not a plain LoRA adapter: its {unusual[0]} is {json.dumps(config.get(unusual[0]))}. "
            "Merge it with peft's merge_and_unload, save that model, and open it here."
        )
    return name, config.get("revision")


def merged(adapter: Path, base: Path) -> Path:
    """The folder of the merged model, which is written into the cache when it is first asked for."""
    own = [file for file in sorted(adapter.iterdir()) if _belongs_to_adapter(file.name)]
    sources = [*own, *_tokenizer_files(base), base / "config.json"]
    if not (_weight_files(base) and (base / "config.json").is_file()):
        raise UserError(f"{base}, the base of the adapter {adapter}, lacks its config.json or its weights.")
    weights = _digest(base)
    if (adapter / READER).exists() and _object_in(adapter / READER).get(_BASE, weights) != weights:
        raise UserError(
            f"The adapter {adapter} was trained on other weights than {base} has now. Name those in {CONFIG}.\n"
            f"If they are the same but saved anew, remove {_BASE} from {READER}."
        )
    key = value_digest([weights, *([file.name, file_digest(file)] for file in sources)])[:16]
    folder = cache_root() / "merged" / key / adapter.resolve().name  # the name of a Hub model's folder is its commit
    with locked(folder.parent / ".lock"):
        if not folder.exists():
            log.info("Merging the adapter %s with %s, into %s.", adapter, base, folder)
            with written_aside(folder) as aside:
                aside.mkdir()
                _write_settings(adapter, base, aside)
                _write_weights(adapter, base, aside)
    return folder


def _belongs_to_adapter(name: str) -> bool:
    return name in (CONFIG, HEAD, READER, "README.md") or name.startswith(WEIGHTS) or bool(_TOKENIZER.fullmatch(name))


def _weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def _digest(model: Path) -> str:
    return value_digest([file_digest(file) for file in _weight_files(model)])


def _tokenizer_files(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.iterdir()) if _TOKENIZER.fullmatch(file.name)]


def _write_settings(adapter: Path, base: Path, target: Path) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES as CLASSES

    config = _object_in(base / "config.json")
    if (adapter / READER).exists():
        # The weights keep the base's names, which follow from its class.
        config = _object_in(adapter / READER) | {"architectures": config.get("architectures")}
        config.pop(_BASE, None)
    elif _object_in(adapter / CONFIG).get("task_type") == "QUESTION_ANS":
        config.pop("mrc_ds", None)  # if the base is a reader of ours, the adapter's span layer replaces its head
        config["architectures"] = [CLASSES.get(config.get("model_type", ""), "ForQuestionAnswering")]
    try:
        head = config["mrc_ds"]["head"]["head"]
    except (KeyError, TypeError):  # it is no reader of ours, or a damaged one, which is refused when it is opened
        head = None
    if ":" in str(head):
        # The guard against a stranger's code looks into the folder that is opened, which would be the merged one.
        raise UserError(f"The adapter {adapter} would import the head {head}. Open the model/ of its run instead.")
    write_json(target / "config.json", config)
    for file in [
        *(_tokenizer_files(adapter) or _tokenizer_files(base)),
        *base.glob("*.py"),
        *adapter.glob("README.md"),
    ]:
        shutil.copyfile(file, target / file.name)


def _write_weights(adapter: Path, base: Path, target: Path) -> None:
    """The matrices that an adapter changes are merged in fp32, and stay so."""
    from safetensors.torch import save_file

    config = _object_in(adapter / CONFIG)
    stored = sorted(adapter.glob(f"{WEIGHTS}.*"), key=lambda file: file.suffix != ".safetensors")
    if not stored:
        raise UserError(f"{adapter} has no weights: {WEIGHTS}.safetensors is missing.")
    left = {name.removeprefix(_WRAPPED).replace(".base_layer.", "."): value for name, value in _tensors(stored[0])}
    index: dict[str, str] = {}
    for number, weights in enumerate(_pieces(base), 1):
        with _fitting(adapter, base):
            _apply(left, weights, config)
        save_file(weights, target / f"model-{number:05}.safetensors", {"format": "pt"})
        index |= dict.fromkeys(weights, f"model-{number:05}.safetensors")
    if homeless := [name for name in left if ".lora_" in name]:
        raise UserError(f"The adapter {adapter} does not fit its base {base}, which has no place for {min(homeless)}.")
    write_json(target / "model.safetensors.index.json", {"metadata": {}, "weight_map": index})
    # What is left is a head. By its name this file is read last, so it replaces any head that the base has.
    if head := dict(_tensors(adapter / HEAD)) if (adapter / HEAD).exists() else left:
        save_file(head, target / "model_head.safetensors", {"format": "pt"})


@contextmanager
def _fitting(adapter: Path, base: Path) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, KeyError, TypeError, AttributeError, re.error) as error:
        raise UserError(f"The adapter {adapter} does not fit its base {base}: {first_line(error)}") from None


def _apply(left: dict[str, "Tensor"], weights: dict[str, "Tensor"], config: dict[str, Any]) -> None:
    """Takes from `left` what belongs to these weights. Besides A and B, that may be whole weights that were trained."""
    # Either side may have the name of the encoder within a task's model in front, such as `bert.`, or lack it.
    places = {spelling: name for name in weights for spelling in _spellings(name)} | {name: name for name in weights}
    for key in sorted(left, key=lambda key: ".lora_" in key):
        found = re.fullmatch(r"(.+)\.lora_(A\.weight|embedding_A)", key)
        name = next((places[own] for own in _spellings(f"{found[1]}.weight" if found else key) if own in places), None)
        if name and found:
            down, up = left.pop(key), left.pop(f"{found[1]}.lora_{found[2].replace('A', 'B')}")
            weights[name] = weights[name].float()
            transposed = found[2] == "embedding_A" or bool(config.get("fan_in_fan_out"))
            add_product(weights[name], down, up, _scale(config, found[1], len(down)), transposed=transposed)
        elif name:
            weights[name] = left.pop(key)


def _spellings(name: str) -> list[str]:
    name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
    return [name, name.partition(".")[2]] if name.count(".") > 1 else [name]


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    own = (
        alpha for key, alpha in (config.get("alpha_pattern") or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module)
    )
    return float(next(own, config.get("lora_alpha", 8)) / (rank**0.5 if config.get("use_rslora") else rank))


def _pieces(model: Path) -> Iterator[dict[str, "Tensor"]]:
    """A model's weights, a part at a time, as even one of its files may be larger than the host's memory."""
    piece: dict[str, Tensor] = {}
    size = 0
    for name, weight in chain.from_iterable(map(_tensors, _weight_files(model))):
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
