"""Turns the text of a flag or a YAML value into the type that a setting declares. Nothing is guessed from the text."""

import json
import math
import os
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml

from mrc_ds.system.errors import UserError
from mrc_ds.system.text import read_text

NAME = re.compile(r"[^\W_][\w-]*")  # of a language, a validation set or a stage: safe as a folder and in a key
UNNAMED = "validation"
_BOOLEANS = {"true": True, "yes": True, "1": True, "on": True, "false": False, "no": False, "0": False, "off": False}
_NOTHING = ("", "none", "null", "~")


def options_of(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def convert(value: Any, kind: Any, name: str) -> Any:
    """`value` as a `kind`, or an error that calls it `name`."""
    options = options_of(kind)
    kind, origin = options[0], get_origin(options[0])
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is None or (isinstance(value, str) and value.strip().lower() in _NOTHING):
        if NoneType in options:
            return None
        if origin in (tuple, dict):
            return origin()
    if dict[str, str] in options[1:]:  # one path, or several with names
        named = _named_paths(value, name)
        return named[UNNAMED] if list(named) == [UNNAMED] else named
    if origin is tuple:
        return tuple(convert(item, get_args(kind)[0], name) for item in _items(value, name))
    if origin is dict:
        return _named_paths(value, name)
    if value is None or isinstance(value, Mapping | list | tuple):
        raise UserError(f"{name} takes one value, not {reprlib.repr(value)}.")
    if origin is Literal:
        if str(value).strip().lower() not in get_args(kind):
            raise UserError(f"{name} must be one of {', '.join(get_args(kind))}, not {value!r}.")
        return str(value).strip().lower()
    return _scalar(str(value), kind, name)


def _scalar(text: str, kind: type, name: str) -> Any:
    if kind is str:
        return text
    try:
        if kind is bool:
            return _BOOLEANS[text.strip().lower()]
        number = float(text)
        if math.isfinite(number) and (kind is float or number.is_integer()):
            return int(text) if kind is int and text.isdecimal() else kind(number)
    except (KeyError, ValueError):
        pass
    wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
    raise UserError(f"{name} must be {wanted}, not {text!r}.")


def _items(value: Any, name: str) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        raise UserError(f"{name} takes a list, not {reprlib.repr(value)}.")
    text = str(value)
    return [text] if os.path.isfile(text) else [item.strip() for item in text.split(",") if item.strip()]


def _named_paths(value: Any, name: str) -> dict[str, str]:
    """`en=a.json,ja=b.json`, or a mapping. A lone path gets the name UNNAMED."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        items = [convert(item, str, name) for item in _items(value, name)]
        if len(items) == 1 and ("=" not in items[0] or os.path.isfile(items[0])):
            return {UNNAMED: items[0]}
        if not all("=" in item for item in items):
            raise UserError(f"{name} needs a name for each file, as in first=a.json,second=b.json.")
        pairs = [tuple(part.strip() for part in item.split("=", 1)) for item in items]
    keys = [key for key, _ in pairs]
    for key in keys:
        if not isinstance(key, str) or not NAME.fullmatch(key):
            raise UserError(f"{name}: {key!r} cannot be a name. Use letters, digits, - and _.")
        if keys.count(key) > 1:
            raise UserError(f"{name} names {key} twice.")
    return {key: convert(path, str, name) for key, path in pairs}


def json_object(text: str, name: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{name} must be a JSON object.")
    return value


def expand(path: str, variables: Mapping[str, str] = os.environ) -> str:
    """Fills in `~`, `${VARIABLE}` and `${VARIABLE:-default}`."""

    def fill(match: re.Match[str]) -> str:
        value = variables.get(match[1]) or match[2]
        if value is None:
            raise UserError(f"The path {path} needs the environment variable {match[1]}, which is not set.")
        return value

    return os.path.expanduser(re.sub(r"\$\{(\w+)(?::-([^}]*))?\}", fill, path))


class _TextLoader(yaml.BaseLoader):
    """Builds only text, lists and mappings, so `3e-5` and `no` wait for their setting's type and no tag runs code."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            keys = [key.value for key, _ in node.value]
            twice = next(key for key in keys if keys.count(key) > 1)
            raise yaml.MarkedYAMLError(problem=f"the key {twice} stands twice", problem_mark=node.start_mark)
        return {**mapping.pop("<<"), **mapping} if isinstance(mapping.get("<<"), dict) else mapping


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        document = yaml.load(read_text(path), Loader=_TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(document or {}, dict):
        raise UserError(f"{path} must hold `key: value` pairs.")
    return document or {}
