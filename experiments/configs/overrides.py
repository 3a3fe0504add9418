"""Changes a config by dotted names, with values typed in Python or spelt on a command line."""

import collections
import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from esopt.core import user_code
from esopt.core.errors import UserError, did_you_mean
from esopt.core.options import field_type, item_type, type_name
from esopt.experiments.configs.schema import Config, as_dict, fields
from esopt.rl.config import EnvConfig

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_AS_JSON = {"True": "true", "False": "false", "None": "null"}
_DICTIONARIES = [name for name, value in as_dict(Config()).items() if isinstance(value, dict)]


def unknown_field(name: str) -> UserError:
    known = [dotted for dotted, _, _ in fields(Config())]
    elsewhere = [dotted for dotted in known if dotted.rpartition(".")[2] == name.rpartition(".")[2]]
    hint = f" Did you mean {' or '.join(elsewhere)}?" if elsewhere else did_you_mean(name, known)
    return UserError(f"Unknown field --config.{name}.{hint} `esopt configs quickstart` lists all fields.")


def dictionary_of(name: str) -> str | None:
    """The field of which `name` is one entry, as env.args is for env.args.size."""
    return next((field for field in _DICTIONARIES if name.startswith(f"{field}.")), None)


def with_entries(config: Config, entries: Mapping[str, Any]) -> dict[str, Any]:
    """The dictionaries that the `entries` change. Valid JSON is parsed, as are True, False and None."""
    settings, changed = as_dict(config), {}
    for name, value in entries.items():
        field = str(dictionary_of(name))
        with contextlib.suppress(ValueError, TypeError):
            value = json.loads(_AS_JSON.get(value, value))
        key = name.removeprefix(f"{field}.")
        path = key.split(".") if field.startswith("env.") else [key]  # A sweep's keys are dotted names themselves.
        changed[field] = settings[field] = _with_entry(settings[field], path, value)
    return changed


def _with_entry(dictionary: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    dictionary = dictionary if isinstance(dictionary, dict) else {}
    return dictionary | {path[0]: _with_entry(dictionary.get(path[0]), path[1:], value)}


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
    if name in ("env.mix", "env.eval_sets") and isinstance(value, dict):
        return {part: _convert_part(f"{name}.{part}", given) for part, given in value.items()}
    if field.name == "checker" and isinstance(value, list | dict):  # Functions or names, with or without weights.
        weights = value if isinstance(value, dict) else dict.fromkeys(value, 1)
        return ",".join(f"{weight}*{_convert(name, field, term)}" for term, weight in weights.items())
    if field.name in ("tools", "trackers") and (callable(value) or isinstance(value, list | tuple)):
        tools = [value] if callable(value) else value
        return tuple(user_code.address_of(tool) if callable(tool) else tool for tool in tools)
    if callable(value) and field.metadata["takes_code"]:
        return user_code.address_of(value)
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:  # A NumPy or JAX scalar.
        value = value.item()
    if isinstance(value, str):
        if optional and value.lower() in ("", "none", "null"):
            return None
        try:
            value = _parse(value, field)
        except (ValueError, KeyError) as error:
            raise UserError(f"--config.{name} must be {type_name(field)}, not {value!r}.") from error
        if isinstance(value, dict):
            return _convert(name, field, value)
    if kind is tuple and isinstance(value, list | range | int):
        return (value,) if isinstance(value, int) else tuple(value)
    return value


def _convert_part(prefix: str, given: Any) -> Any:
    """What is no env field stays as it is, for `EnvConfig` to check."""
    if not isinstance(given, dict):
        return given
    known = {field.name: field for field in dataclasses.fields(EnvConfig)}
    return {
        name: _convert(f"{prefix}.{name}", known[name], value) if name in known else value
        for name, value in given.items()
    }


def _parse(text: str, field: dataclasses.Field) -> Any:
    kind, _ = field_type(field)
    if kind is bool:
        return _BOOLEANS[text.lower()]
    if kind is tuple and item_type(field) is int:
        return [int(item) for item in re.findall(r"[^\s,()\[\]]+", text)]
    if kind is tuple:
        if re.match(r'\s*\[\s*["\]]', text):
            return json.loads(text)
        items = text.split(",")
        return list(filter(None, items if field.metadata["keeps_spaces"] else map(str.strip, items)))
    if kind is dict:
        return json.loads(text)
    return text.lower() if field.metadata["choices"] and ":" not in text else kind(text)
