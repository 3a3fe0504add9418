"""Settings of a sweep."""

import dataclasses
import re
from typing import Any

from esopt.core.errors import UserError
from esopt.core.options import Options, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepConfig(Options):
    methods: tuple[str, ...] = option(
        ("es", "grpo", "ppo"),
        "The methods to compare: algorithms, es_constant (ES with a fixed sigma), FILE.py:Factory, or names in "
        "sweep.variants. Each has its algorithm's defaults, except for the fields that you set. Append add-ons as in "
        "grpo+cope+snr. Unless you set other values, +cope has weight 0.01 (0.1 with cope.reduction=mean), +cope_k0 "
        "also has k=0, and +imitation has cope.imitate. +skillgate has weight 0.2, and +snr has top_p 0.9. An add-on "
        "that one method names is off in those that do not name it.",
    )
    variants: dict[str, Any] = option({}, 'Your own methods, as in {"dense": {"algorithm": "es", "es.rank": 0}}.')
    cells: dict[str, Any] = option({}, 'Overrides for one method at one horizon, as in {"es-15": {"es.rank": 0}}.')
    horizons: tuple[int, ...] = option((), "The values of sweep.axis to run. If empty, the config's own.", at_least=0)
    axis: str = option("env.horizon", "The field that sweep.horizons sets: env.horizon or env.args.NAME.")
    seeds: tuple[int, ...] = option(
        (0, 1, 2, 3, 4), "The seeds of the reported runs. A verdict needs at least five.", at_least=0, at_most=2**31 - 1
    )
    trials: int = option(3, "Tuning candidates to try for each method at each horizon. 0 skips tuning.", at_least=0)
    candidates: dict[str, Any] = option(
        {},
        'The overrides to try in tuning, by method, as in {"es": [{"es.sigma_start": 0.1}, {"es.sigma_start": 0.03}]}. '
        "Other methods try their step size or learning rate times 1, 1/3, 3, 1/9 and so on. A preset's list is "
        "ignored if you set one of its fields, or if it is shorter than sweep.trials.",
    )
    tuning_seeds: tuple[int, ...] = option((1000,), "The seeds of each tuning trial.", at_least=0, at_most=2**31 - 1)
    tuning_share: float = option(1.0, "A tuning trial's budget, as a share of a reported run's.", above=0, at_most=1)
    tuning_tasks: int | None = option(
        None, "The tasks that score a trial. Unset: eval_tasks.", at_least=1, at_most=10**6
    )
    variance_batches: int = option(
        0,
        "The number of independent estimates from which each cell measures the gradient's variance: at least 4, or 0 "
        "to skip it. Cells with an add-on or a function of your own are skipped.",
        at_least=0,
    )
    keep_weights: bool = option(
        True, "Keep the last checkpoint of each finished run, to evaluate or export it later.", resumable=True
    )
    isolate: bool = option(
        True,
        "Run each cell in its own process, so that a crash costs only that cell and its peak memory is its own. With "
        "esopt.sweep in Python, importing the environment must then make no JAX arrays. Turn it off if a second "
        "process cannot use the accelerator, as in a notebook that has run JAX.",
        resumable=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("methods", "horizons", "seeds", "tuning_seeds"):
            values = getattr(self, name)
            if len(set(values)) < len(values) or (not values and name != "horizons"):
                raise UserError(f"{name} must list at least one value, and none twice; not {list(values)}.")
        if 0 < self.variance_batches < 4:
            raise UserError(f"variance_batches must be 0 or at least 4, not {self.variance_batches}.")
        if self.axis != "env.horizon" and not self.axis.removeprefix("env.args.").isidentifier():
            raise UserError(f"axis must be env.horizon or env.args.NAME, not {self.axis!r}.")


def cells_of_part(part: str | None) -> slice:
    if part is None:
        return slice(None)
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", str(part))
    if not (match and 1 <= int(match[1]) <= int(match[2])):
        raise UserError(f"--part must be I/N with I from 1 to N, as in --part=2/4; not {part!r}.")
    return slice(int(match[1]) - 1, None, int(match[2]))
