"""Changes a config by dotted names, with values typed in Python or spelt on a command line."""

import collections
import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

from esopt.experiments.config import Config, fields
from esopt.models.errors import UserError, did_you_mean
from esopt.models.options import TYPE_NAMES, field_type

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def unknown_field(name: str) -> UserError:
    known = [dotted for dotted, _, _ in fields(Config())]
    elsewhere = [dotted for dotted in known if dotted.rpartition(".")[2] == name.rpartition(".")[2]]
    hint = f" Did you mean {elsewhere[0]}?" if elsewhere else did_you_mean(name, known)
    return UserError(f"Unknown field --config.{name}.{hint} `esopt configs quickstart` lists all fields.")


def override(config: Config, changes: Mapping[str, Any]) -> Config:
    """The `changes` to a group are checked together, so their order does not matter."""
    field_of = {name: field for name, field, _ in fields(config)}
    groups: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for name, value in changes.items():
        if name not in field_of:
            raise unknown_field(name)
        group, _, leaf = name.rpartition(".")
        groups[group][leaf] = _convert(name, field_of[name], value)
    top = groups.pop("", {})
    for group, values in groups.items():
        top[group] = _replace(getattr(config, group), values, f"{group}.")
    return _replace(config, top, "")


def _replace(options: Any, values: Mapping[str, Any], prefix: str) -> Any:
    try:
        return dataclasses.replace(options, **values)
    except UserError as error:
        raise UserError(f"--config.{prefix}{error}") from error


def _convert(name: str, field: dataclasses.Field, value: Any) -> Any:
    kind, optional = field_type(field)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:  # A NumPy or JAX scalar.
        value = value.item()
    if isinstance(value, str):
        if optional and value.lower() in ("", "none", "null"):
            return None
        try:
            value = _parse(value, kind, bool(field.metadata["choices"]))
        except (ValueError, KeyError) as error:
            raise UserError(f"--config.{name} must be {TYPE_NAMES[kind]}, not {value!r}.") from error
    return tuple(value) if isinstance(value, list) else value


def _parse(text: str, kind: type, is_choice: bool) -> Any:
    if kind is bool:
        return _BOOLEANS[text.lower()]
    if kind is tuple:
        return json.loads(text) if text.startswith('["') or text == "[]" else [item for item in text.split(",") if item]
    if kind is dict:
        return json.loads(text)
    return text.lower() if is_choice else kind(text)
