"""The seed log: a header, then one record a generation. With the base model it determines the weights."""

import dataclasses
import functools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from esopt import schedules, shaping
from esopt.config import ESConfig
from esopt.core import checksums
from esopt.core.errors import UserError, check_known_fields
from esopt.models.config import ModelConfig
from esopt.models.decoder import Params
from esopt.models.hf.export import Source
from esopt.models.model import Model
from esopt.rl import optimizers
from esopt.rl.seeds import GENERATOR
from esopt.update import Updater

FORMAT, VERSION = "esopt-seed-log", 2
CUSTOM_OPTIMIZER = "custom"  # The value of es.optimizer if only the user's code can make the optimiser.
_RULE_FIELDS = ["population", "rank", "antithetic", "scale", "trainable", "step_size", "optimizer", "optimizer_args"]
_RULE_FIELDS += ["decay_to_start", "calibrate"]


def es_settings(rule: ESConfig, sigma: schedules.Schedule, shaping_fn: shaping.ShapingFn) -> dict[str, Any]:
    """The header's `es`. A replay needs neither σ nor the shaping, so those are left out if they are the user's."""
    settings = {name: getattr(rule, name) for name in (*_RULE_FIELDS, "host_center")}
    if isinstance(sigma, schedules.Anneal) and sigma.start > 0:
        names = ("sigma_start", "sigma_end", "schedule", "warmup_steps")
        settings |= dict(zip(names, dataclasses.astuple(sigma), strict=True))
    return settings | ({"shaping": shaping_fn.__name__} if shaping_fn in shaping.BUILT_IN.values() else {})


def header(
    model: Model,
    seed: int,
    settings: dict[str, Any],
    scales: Mapping[str, float],
    optimizer: optax.GradientTransformation | None = None,
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "generator": GENERATOR,
        "jax": jax.__version__,
        "seed": seed,
        "model": {"name": model.address, "revision": model.revision, "dtype": model.config.dtype},
        "fingerprint": model.weights.fingerprint,
        "es": settings,
        "scales": dict(scales),
    } | ({"optimizer_trace": optimizers.fingerprint(optimizer)} if optimizer else {})


def check_same_rule(stored: Mapping[str, Any], now: Mapping[str, Any], source: str) -> None:
    """Compares two headers, since a user's code can change the update rule while the config stays the same."""
    before, after = stored.get("es", {}), json.loads(json.dumps(now["es"]))
    changed = [name for name in _RULE_FIELDS if before.get(name, after[name]) != after[name]]
    if changed or not _is_same_optimizer(stored.get("optimizer_trace"), now.get("optimizer_trace")):
        raise UserError(
            f"The algorithm's {changed[0] if changed else 'optimizer'} is not the one that {source} began with, so "
            "the run could not be replayed. Restore the code, or choose a new --workdir."
        )


def _is_same_optimizer(trace: list[float] | None, other: list[float] | None) -> bool:
    return trace == other or (trace is not None and other is not None and np.allclose(trace, other, rtol=1e-3, atol=0))


def record(generation: int, sigma: float, fitness: np.ndarray, weights: np.ndarray, step_size: float) -> dict[str, Any]:
    """One line of the log. A replay reads only `weights` and `step_size`. Generations count from 0, steps from 1."""
    rewards = [None if math.isnan(value) else value for value in fitness.tolist()]
    row = {"step": generation + 1, "sigma": sigma, "step_size": step_size}
    return row | {"rewards": rewards, "weights": weights.tolist()}


def _step_size(row: Mapping[str, Any], config: ESConfig, version: int) -> float:
    """Version 1 has it in the header. A run that is resumed adds today's lines to such a log."""
    if version > 1 or "step_size" in row:
        return float(row["step_size"])
    return config.learning_rate * (float(row["calibration"]) if config.calibrate else 1)


def check_format(head: Mapping[str, Any], source: str) -> None:
    if head.get("format") != FORMAT:
        raise UserError(f"{source} is not a seed log: its first line does not name the format {FORMAT}.")
    if head.get("version") not in (1, VERSION) or head.get("generator") != GENERATOR:
        raise UserError(
            f"{source} has version {head.get('version')} and generator {head.get('generator')}; this release "
            f"reads up to version {VERSION} with {GENERATOR}. Upgrade esopt-jax."
        )
    for group, options in (("es", ESConfig), ("model", ModelConfig)):
        if isinstance(head.get(group), dict):
            check_known_fields(head[group], (field.name for field in dataclasses.fields(options)), source)


def check_intact(rows: Sequence[Mapping[str, Any]], source: str) -> None:
    for number, row in enumerate(rows, 1):
        if not checksums.is_intact(row, needs_seal=checksums.KEY in rows[0]):
            raise UserError(f"{source} is damaged: line {number} does not match its checksum. Restore it from a copy.")


@dataclasses.dataclass(frozen=True)
class SeedLog:
    model: ModelConfig
    fingerprint: str
    seed: int
    config: ESConfig
    scales: dict[str, float]
    weights: list[np.ndarray]  # [P] for each generation.
    step_sizes: list[float]
    optimizer_trace: list[float] | None  # Of a custom optimiser.

    @classmethod
    def parse(cls, rows: Sequence[Mapping[str, Any]], source: str) -> "SeedLog":
        head = rows[0] if rows else {}
        check_format(head, source)
        place = "its header"
        try:
            scales = {name: float(scale) for name, scale in head["scales"].items()}
            model, config, seed = ModelConfig(**head["model"]), ESConfig(**head["es"]), int(head["seed"])
            log = cls(model, head["fingerprint"], seed, config, scales, [], [], head.get("optimizer_trace"))
            for step, row in enumerate(rows[1:], 1):
                place = f"step {step}"
                weights = np.array(row["weights"], np.float64)
                if row["step"] != step:
                    raise ValueError(f"step {row['step']} stands in its place")
                if weights.shape != (config.population,) or not np.isfinite(weights).all():
                    raise ValueError(f"it needs {config.population} finite weights")
                log.weights.append(weights)
                log.step_sizes.append(_step_size(row, config, head["version"]))
                if not 0 <= log.step_sizes[-1] < math.inf:
                    raise ValueError("its step size must be finite and at least 0")
        except (KeyError, TypeError, ValueError, AttributeError, UserError) as error:
            raise UserError(f"{source} is damaged at {place} ({error!r}). Restore it from a copy.") from error
        check_intact(rows, source)
        return log

    def replay(self, model: Model, steps: int, optimizer: optax.GradientTransformation | None = None) -> Source:
        """The centre after `steps` generations, computed when it is asked for. No episode is played.

        A run with a custom `optimizer` needs that again.
        """
        if not _is_same_optimizer(self.optimizer_trace, optimizer and optimizers.fingerprint(optimizer)):
            raise UserError("The algorithm's optimizer is not the one that this run had. Restore its code.")
        if model.weights.fingerprint != self.fingerprint:
            raise UserError(
                f"The weights of {model.config.name} are not those that this run started from "
                f"({self.model.name}). Name the original with --model."
            )
        if unknown := self.scales.keys() - model.weights.shapes.keys():
            raise UserError(f"The seed log names {min(unknown)}, which the model lacks. Restore it from a copy.")
        if self.config.optimizer is None:
            return functools.partial(self._replay, model, steps, None)
        # An optimiser may couple the tensors, as clipping does, so it needs them all at once.
        params = self._replay(model, steps, optimizer, list(model.weights))
        return lambda _names: params

    def _replay(
        self, model: Model, steps: int, optimizer: optax.GradientTransformation | None, names: Sequence[str]
    ) -> Params:
        scales = {name: scale for name, scale in self.scales.items() if name in names}
        updater = Updater(self.config, self.seed, scales, model.weights, optimizer)
        state = updater.init({name: model.weights.on_devices(name) for name in names})
        for generation, weights in enumerate(self.weights[:steps]):
            state = updater.apply(state, generation, weights, self.step_sizes[generation])
        return state.params
