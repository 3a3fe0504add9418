"""The config of a run."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from esopt.config import ESConfig
from esopt.models.config import ModelConfig, SamplingConfig
from esopt.models.options import Options, option
from esopt.rl.config import EnvConfig, RolloutConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(Options):
    algorithm: str = option("es", "The training method.", choices=("es",))
    seed: int = option(0, "Fixes the noise, the training tasks and the sampling.", at_least=0, at_most=2**31 - 1)
    steps: int = option(100, "Updates; for ES, generations.", at_least=0)
    tasks_per_step: int = option(4, "Tasks that every member plays in a step.", at_least=1)
    eval_tasks: int = option(64, "Held-out tasks, capped by those there are.", at_least=1, at_most=10**6)
    eval_every: int = option(10, "Steps between evaluations; 0 is first and last only.", at_least=0, resumable=True)
    checkpoint_every: int = option(10, "Steps between checkpoints; 0 is last only.", at_least=0, resumable=True)
    keep_checkpoints: int = option(2, "How many of the newest checkpoints stay.", at_least=1, resumable=True)
    transcripts: int = option(4, "Episodes saved from each evaluation.", at_least=0, resumable=True)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    env: EnvConfig = dataclasses.field(default_factory=EnvConfig)
    rollout: RolloutConfig = dataclasses.field(default_factory=RolloutConfig)
    sampling: SamplingConfig = dataclasses.field(default_factory=SamplingConfig)
    eval_sampling: SamplingConfig = dataclasses.field(default_factory=SamplingConfig)
    es: ESConfig = dataclasses.field(default_factory=ESConfig)


def fields(config: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field, Any]]:
    """(dotted name, field, value) of every setting."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            yield from fields(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field, value


def as_dict(config: Config) -> dict[str, Any]:
    """By dotted name."""
    return {name: value for name, _, value in fields(config)}
