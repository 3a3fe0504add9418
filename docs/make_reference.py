"""Writes the reference pages from the code: `make reference`."""

import ast
import dataclasses
import inspect
import json
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import esopt
from esopt.core import user_code
from esopt.experiments.configs.presets.catalog import PRESETS
from esopt.experiments.configs.schema import fields
from esopt.launch import command_flags
from esopt.launch.commands import COMMANDS
from esopt.launch.targets import command as launching
from esopt.rl.envs import protocol, registry

_NOTE = "This page is generated from the code by `make reference`."


def _call(name: str, function: Any) -> str:
    """As it is written in the source, without annotations."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    arguments = ast.unparse(definition.args).removeprefix("self").removeprefix(", ").removesuffix(", /")
    return f"{name}({arguments})"


def _attributes(cls: type) -> list[str]:
    """The source lines of its public attributes, with their comments."""
    source = textwrap.dedent(inspect.getsource(cls))
    lines, chosen = source.splitlines(), []
    for node in ast.parse(source).body[0].body:
        if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
            has_comment = lines[node.lineno - 2].lstrip().startswith("#")
            chosen += lines[node.lineno - 1 - has_comment : node.end_lineno]
    return textwrap.dedent("\n".join(chosen)).splitlines()


def _describe(name: str, value: Any) -> Iterator[str]:
    if inspect.ismodule(value):
        yield from (f"## `{name}`", inspect.getdoc(value))
        for member in value.__all__:
            first, *rest = _describe(f"{name}.{member}", getattr(value, member))
            yield from (f"#{first}", *rest)
        return
    constructor = vars(value).get("__init__") if inspect.isclass(value) else value
    is_written = constructor and not inspect.unwrap(constructor).__code__.co_filename.startswith("<")
    yield from (f"## `{_call(name, constructor) if is_written else name}`", inspect.getdoc(value))
    if not inspect.isclass(value) or name in ("Config", "Noise", "Adaptation"):
        return
    if attributes := _attributes(value):
        yield "\n".join(["```python", *attributes, "```"])
    is_ours = issubclass(value, esopt.Algorithm | esopt.AddOn) and value not in (esopt.Algorithm, esopt.AddOn)
    for method, function in {} if is_ours else vars(value).items():
        if inspect.isfunction(function) and function.__doc__ and not method.startswith("_"):
            yield f"**`{_call(method, function)}`**: {inspect.getdoc(function)}"


def names() -> str:
    parts = ["# Public names", f"{_NOTE} [The Python API](../api.md) gives an overview."]
    for name in sorted(esopt.__all__, key=str.lower):
        parts += _describe(name, getattr(esopt, name))
    return "\n\n".join(parts) + "\n"


def _meaning(field: dataclasses.Field) -> str:
    choices = f" One of {', '.join(field.metadata['choices'])}." if field.metadata["choices"] else ""
    return field.metadata["help"] + choices


def config_fields() -> str:
    lines, last_group = ["# Config fields", "", f"{_NOTE} `esopt configs PRESET` shows a preset's values."], None
    for name, field, value in fields(esopt.Config()):
        if (group := name.rpartition(".")[0]) != last_group:
            lines += ["", f"## {f'`{group}`' if group else 'The run'}", ""]
            lines += ["| Field | Default | Meaning | A resume may change it |", "|---|---|---|---|"]
            last_group = group
        default = value if isinstance(value, str) else json.dumps(value)
        resumable = "Yes" if field.metadata["resumable"] else ""
        lines.append(f"| `{name}` | `{default}` | {_meaning(field)} | {resumable} |")
    return "\n".join(lines) + "\n"


def presets() -> str:
    lines = ["# Presets", "", f"{_NOTE} Each is a value of `--config`.", "", "| Preset | What it runs |", "|---|---|"]
    lines += [f"| `{name}` | {preset.summary} |" for name, preset in PRESETS.items()]
    return "\n".join(lines) + "\n"


def attributes() -> str:
    lines = ["# Optional attributes of a text environment", "", _NOTE, ""]
    lines += ["| Attribute | Default | Meaning |", "|---|---|---|"]
    for field in (field for field in dataclasses.fields(protocol.Rules) if not field.name.startswith("_")):
        lines.append(f"| `{field.name}` | `{field.default!r}` | {_meaning(field)} |")
    return "\n".join(lines) + "\n"


def commands() -> str:
    usages = {name: command_flags.usage(name, command) for name, command in COMMANDS.items()}
    usages |= {f"launch {name}": launching.run([name, "--help"]) for name in launching.TARGETS}
    sections = (f"## `esopt {name}`\n\n```text\n{usage}\n```" for name, usage in usages.items())
    return "\n\n".join(["# Commands", f"{_NOTE} `esopt COMMAND --help` prints the same.", *sections]) + "\n"


def _environments_by_kind() -> str:
    kinds: dict[str, list[str]] = {"Text": [], "Device": [], "Heuristic design": []}
    for name, address in registry.BUILT_IN.items():
        cls = user_code.load(address)
        kind = "Device" if getattr(cls, "on_device", False) else "Text"
        kinds["Heuristic design" if getattr(cls, "is_problem", False) else kind].append(f"[`{name}`](#{name})")
    return "\n".join(f"- {kind}: {', '.join(links)}" for kind, links in kinds.items())


def environments() -> str:
    """Each class's docstring. One that several inherit from a base class stands once, under the first of them."""
    parts, described_under = ["# Built-in environments", f"{_NOTE} Each is a value of `env.name`."], {}
    parts.append(_environments_by_kind())
    for name, address in registry.BUILT_IN.items():
        parts.append(f"## `{name}`")
        for cls in (cls for cls in user_code.load(address).__mro__ if cls.__module__.startswith("esopt.")):
            if cls in described_under:
                parts.append(f"See also [`{described_under[cls]}`](#{described_under[cls]}).")
                break
            if cls.__doc__:
                parts.append(inspect.cleandoc(cls.__doc__))
                described_under[cls] = name
    return "\n\n".join(parts) + "\n"


PAGES = {
    "names.md": names,
    "fields.md": config_fields,
    "presets.md": presets,
    "commands.md": commands,
    "environments.md": environments,
    "attributes.md": attributes,
}

if __name__ == "__main__":
    for page, make in PAGES.items():
        (Path(__file__).parent / "reference" / page).write_text(make())
