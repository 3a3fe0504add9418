"""Makes a config: the defaults of a preset and of the algorithm, and then the user's choices."""

import copy
import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from absl import logging

from esopt.config import ESConfig
from esopt.core import user_code
from esopt.core.errors import UserError, did_you_mean
from esopt.experiments.configs import manifest_format
from esopt.experiments.configs.overrides import dictionary_of, override, with_entries
from esopt.experiments.configs.presets import catalog
from esopt.experiments.configs.presets.preset import PLAIN_ES, Preset
from esopt.experiments.configs.schema import GROUP_OF, WITH_LORA, Config, Defaults, Origin, as_dict
from esopt.models.config import LoRAConfig

ConfigSource = Config | str | os.PathLike[str]
# What a run did that was stored before these fields existed, by a field that it has if it used them.
_EARLIER_IF: dict[str, dict[str, Any]] = {
    "es.rank": {**PLAIN_ES, "es.probed": True},
    "cope.k": {"cope.reduction": "mean", "cope.own_turn": False},
}
EARLIER = {name: value for group in _EARLIER_IF.values() for name, value in group.items()}
_WHEN_SHARED = {"es.population": 16, "tasks_per_step": 4}  # One task for all members would teach them only that task.


def load_config(source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> Config:
    """A preset, a `.py` file that defines `get_config()`, a run's `config.json`, or a Config, changed by dotted names.

    For example `load_config("quickstart", {"es.population": 64})`. A change of `algorithm` brings that algorithm's
    defaults, under whatever was chosen before. A name such as `env.args.size` sets one entry of a dictionary.
    """
    overrides = dict(overrides or {})
    base = source if isinstance(source, Config) else _find(os.fspath(source), overrides)
    entries = {name: overrides.pop(name) for name in list(overrides) if dictionary_of(name)}
    chosen, origin, defaults = choices(base) | overrides, base._origin, defaults_of(base)
    algorithm = _algorithm(chosen, base.algorithm)
    if origin.run and algorithm != origin.algorithm:
        raise UserError(
            f"{origin.run} holds the settings of {origin.algorithm}, which would hide the defaults of {algorithm}. "
            "For another algorithm, start from a preset or a .py file."
        )

    def resolved(is_policy_gradient: bool) -> Config:
        config = resolve(defaults, algorithm, chosen, origin.run, is_policy_gradient)
        if not entries:
            return config
        return resolve(defaults, algorithm, chosen | with_entries(config, entries), origin.run, is_policy_gradient)

    if algorithm in GROUP_OF or algorithm == origin.algorithm:
        return resolved(origin.is_policy_gradient and algorithm == origin.algorithm)
    from esopt.experiments.build import factory  # It imports JAX, which a config does not need otherwise.

    return resolved(factory.make(resolved(False)).is_policy_gradient)


def from_settings(settings: Mapping[str, Any], run: str | None = None) -> Config:
    """A config from a run's stored settings. It runs none of the code that they name."""
    chosen = dict(settings)
    for used, earlier in _EARLIER_IF.items():
        if used in settings and next(iter(earlier)) not in settings:
            chosen = {**earlier, **chosen}
    if not chosen.get("es.calibrate"):
        chosen.pop("es.probed", None)
    return resolve(current_defaults(None), _algorithm(settings, "es"), chosen, run)


def _algorithm(chosen: Mapping[str, Any], default: str) -> str:
    return override(Config(), {"algorithm": chosen.get("algorithm", default)}).algorithm


def choices(config: Config) -> dict[str, Any]:
    """The fields that were set by name, or that differ from the defaults under them, as after `dataclasses.replace`."""
    origin = config._origin
    plain = resolve(defaults_of(config), origin.algorithm, {}, None, origin.is_policy_gradient)
    defaults = as_dict(plain) | _lora_rates(plain, config.lora) | _sizes(as_dict(plain), config.es)
    return {name: value for name, value in as_dict(config).items() if name in origin.chosen or value != defaults[name]}


def current_defaults(name: str | None) -> Defaults:
    """This release's defaults, with those of the preset `name`."""
    preset = catalog.PRESETS[name] if name else Preset("", {})
    variants = {algorithm: dict(settings) for algorithm, settings in catalog.VARIANTS.items()}
    settings, policy_gradients = dict(preset.settings), dict(preset.policy_gradients)
    return Defaults(name, preset.algorithm, as_dict(Config()), settings, policy_gradients, variants)


def defaults_of(config: Config) -> Defaults:
    return config._origin.defaults or current_defaults(None)


def over_defaults(config: Config, defaults: Defaults) -> Config:
    """The choices of `config` over other `defaults`."""
    chosen, origin = choices(config), config._origin
    return resolve(defaults, _algorithm(chosen, defaults.algorithm), chosen, origin.run, origin.is_policy_gradient)


def resolve(
    defaults: Defaults,
    algorithm: str,
    chosen: Mapping[str, Any],
    run: str | None = None,
    is_policy_gradient: bool = False,
) -> Config:
    preset = defaults.over_fields(algorithm, is_policy_gradient)
    if "env.name" in chosen and str(chosen["env.name"]).lower() != preset.get("env.name"):
        preset = {name: value for name, value in preset.items() if not name.startswith("env.")}
    # Copied, so that a change to a config's dictionary shows as a choice.
    base = copy.deepcopy(defaults.fields | preset)
    config = override(Config(), {**base, **chosen, "algorithm": algorithm})
    following = _lora_rates(config, config.lora) | _sizes(base, config.es)
    config = override(config, {name: value for name, value in following.items() if name not in chosen})
    return dataclasses.replace(config, _origin=Origin(algorithm, frozenset(chosen), run, defaults, is_policy_gradient))


def _lora_rates(defaults: Config, lora: LoRAConfig) -> dict[str, float]:
    rates = {f"{group}.learning_rate": getattr(defaults, group).learning_rate for group in WITH_LORA if lora.rank}
    return {name: float(f"{rate * lora.rate_factor:.12g}") for name, rate in rates.items()}


def _sizes(defaults: Mapping[str, Any], es: ESConfig) -> dict[str, int]:
    """Other defaults for a user who makes all members share the tasks, where each pair would have had one."""
    is_for_own_task = defaults["tasks_per_step"] == 1 and defaults["es.antithetic"] and not defaults["es.shared_tasks"]
    return _WHEN_SHARED if is_for_own_task and (es.shared_tasks or not es.antithetic) else {}


def is_file(source: str) -> bool:
    return source.endswith(".py") or source.lower().endswith(".json")


def _find(source: str, overrides: Mapping[str, Any]) -> Config:
    if source.lower() in catalog.PRESETS:
        defaults = current_defaults(source.lower())
        return resolve(defaults, defaults.algorithm, {})
    if not is_file(source):
        raise UserError(
            f"Unknown preset {source!r}.{did_you_mean(source, catalog.PRESETS)} Set --config to a .py file that "
            f"defines get_config(), to a run's config.json, or to one of {', '.join(catalog.PRESETS)}."
        )
    return _from_python(source) if source.endswith(".py") else _from_run(source, overrides)


def _from_run(source: str, overrides: Mapping[str, Any]) -> Config:
    from esopt.experiments.run import storage  # Slow to import, and `esopt --help` comes through this module.

    remedy = "For settings of your own, write a .py file that defines get_config()."
    manifest = manifest_format.read_manifest(storage.locate(source), remedy)
    settings = manifest_format.settings_to_reuse(manifest)
    if (url := settings.get("writer.url")) and "writer.url" not in overrides:
        raise UserError(f"{source} names the endpoint {url}. None is contacted unless you give --config.writer.url.")
    if manifest["config"].get("trackers") and "trackers" not in overrides:
        logging.warning("%s names trackers. None is used unless you give --config.trackers again.", source)
    if manifest.get("model_revision") and "model.name" not in overrides:
        settings["model.revision"] = manifest["model_revision"]
    elif str(overrides.get("model.name", "")) not in ("", settings.get("model.name")):
        settings.pop("model.revision", None)  # It is another model's.
    return from_settings(settings, source)


def _from_python(source: str) -> Config:
    get_config = user_code.load(f"{source}:get_config")
    with user_code.running(source):
        config = get_config()
    if not isinstance(config, Config):
        raise UserError(f"get_config() in {source} returned a {type(config).__name__}. Return esopt.load_config(...).")
    return config
