"""A run or a sweep keeps the defaults that it began with, so its command means the same in every later release.

The command is resolved again over the stored defaults, and only then compared with the stored settings. So a flag that
was changed or left out is still a difference, and a retuned preset is not.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from importlib import resources
from typing import Any

from absl import logging

from esopt.core.errors import UserError
from esopt.experiments.configs import load
from esopt.experiments.configs.schema import Config, Defaults, as_dict, as_json, fields, why_ignored
from esopt.models import dtypes
from esopt.models.config import AUTO

# The folder may be someone else's. It does not decide what runs here, which files are read or who is contacted.
_NEVER_PINNED = (
    *("env.checker", "env.train_file", "env.eval_file", "env.prompt_file", "env.skills", "trace2skill.source"),
    *("env.tools", "env.mix", "sandbox.disabled", "web.chromium", "web.hosts", "writer.url", "writer.key_variable"),
    *("env.eval_sets", "trackers"),
)
# These can hold such settings, or the names of files and code. They are pinned only if they hold neither.
_FREE_FORM = ["algorithm_args", "env.args", "env.eval_args", "eoh.programs"]
_FREE_FORM += ["sweep.methods", "sweep.variants", "sweep.cells", "sweep.candidates"]
_MAY_NAME_CODE = [name for name, field, _ in fields(Config()) if field.metadata["takes_code"]]
_BARRED_KEYS = {name.rpartition(".")[2] for name in _NEVER_PINNED} | {"task_file"}


def record(config: Config) -> dict[str, Any]:
    """The `defaults` section of a manifest."""
    return as_json(_with_resolved_dtype(load.defaults_of(config))._asdict())


def restore(config: Config, manifest: Mapping[str, Any], known: Mapping[str, Any], source: object) -> Config:
    """`config` over the defaults in `manifest`, if both have the same preset. `known` holds the stored settings."""
    pinned = _read(manifest, load.defaults_of(config), source)
    if pinned is None:
        return config
    try:
        restored = load.over_defaults(config, pinned)
        # A `dataclasses.replace` leaves no trace once its value has become the default.
        now, then = as_json(as_dict(config)), as_json(as_dict(restored))
        agreed = {name: value for name, value in now.items() if name in known and known[name] == value != then[name]}
        return load.load_config(restored, agreed)
    except UserError:
        return config  # Its choices do not fit those defaults, so it is another command. The comparison will say so.


def with_dtype(config: Config, stored: str | None = None) -> Config:
    """`config` with `auto` replaced by the `stored` type, or else by that of the current target."""
    if config.model.dtype != AUTO:
        return config
    return load.load_config(config, {"model.dtype": dtypes.resolve(stored or AUTO)})


def resume(config: Config, manifest: Mapping[str, Any], source: object) -> Config:
    """What `config` means for the run of `manifest`."""
    restored = restore(config, manifest, manifest["config"], source)
    note_kept_values(restored, [restored.algorithm], lambda name: not why_ignored(restored, name))
    return with_dtype(restored, manifest["config"].get("model.dtype"))


def note_kept_values(restored: Config, algorithms: Iterable[str], is_read: Callable[[str], bool]) -> None:
    pinned, chosen = load.defaults_of(restored), load.choices(restored)
    kept: dict[str, Any] = {}
    for algorithm in algorithms:
        then, now = (
            as_json(as_dict(load.resolve(_with_resolved_dtype(each), algorithm, {})))
            for each in (pinned, load.current_defaults(pinned.preset))
        )
        kept |= {name: value for name, value in then.items() if value != now[name] and name not in chosen}
    if listed := [f"{name}={json.dumps(value)}" for name, value in kept.items() if is_read(name)]:
        logging.warning("Keeping the defaults that it began with, which differ here and now: %s.", ", ".join(listed))


def _with_resolved_dtype(layers: Defaults) -> Defaults:
    return layers._replace(fields=layers.fields | {"model.dtype": dtypes.resolve(layers.fields["model.dtype"])})


def _is_inert(value: Any) -> bool:
    """Whether a JSON value has only numbers and plain words, and no barred key, so that it names no file or code."""
    if isinstance(value, Mapping):
        return all(key.rpartition(".")[2] not in _BARRED_KEYS and _is_inert(inner) for key, inner in value.items())
    if isinstance(value, list):
        return all(map(_is_inert, value))
    return not isinstance(value, str) or bool(re.fullmatch(r"[\w+-]*", value))


def _of_first_release(name: str | None) -> Defaults | None:
    """Release 0.1 did not store defaults with its runs. Returns None if it had no preset `name`."""
    release = json.loads(resources.files(__package__).joinpath("defaults_0_1.json").read_text())
    preset = release["presets"].get(name) if name else {"algorithm": "es", "settings": {}, "policy_gradients": {}}
    return Defaults(name, fields=release["fields"], variants=release["variants"], **preset) if preset else None


def _read(manifest: Mapping[str, Any], now: Defaults, source: object) -> Defaults | None:
    def checked(layer: Mapping[str, Any], present: Mapping[str, Any]) -> dict[str, Any]:
        """Stored values, except for the fields that only the `present` layer may set."""
        barred = [*_NEVER_PINNED, *(name for name in _MAY_NAME_CODE if ":" in (layer.get(name) or ""))]
        barred += [name for name in _FREE_FORM if not _is_inert(layer.get(name))]
        pinned = {name: value for name, value in layer.items() if name in now.fields and name not in barred}
        return pinned | {name: present[name] for name in barred if name in present}

    try:
        if "defaults" in manifest:
            then: Defaults | None = Defaults(*(manifest["defaults"][name] for name in Defaults._fields))
        else:
            then = _of_first_release(now.preset)
        if then is None or then.preset != now.preset:
            return None
        return then._replace(
            algorithm=now.algorithm if ":" in then.algorithm else then.algorithm,
            fields=now.fields | load.EARLIER | checked(then.fields, now.fields),
            settings=checked(then.settings, now.settings),
            policy_gradients=checked(then.policy_gradients, now.policy_gradients),
            variants={name: checked(layer, now.variants.get(name, {})) for name, layer in then.variants.items()},
        )
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{source} is damaged in its 'defaults' section. Restore it from a copy.") from error
