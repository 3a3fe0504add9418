"""What a preset is made of."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

Settings = Mapping[str, Any]

GRADIENTS = ("grpo", "ppo")
PLAIN_ES = {"es.shared_tasks": True, "es.break_ties": False, "es.scale": "relative"}  # It sees only rewards.


class Preset(NamedTuple):
    summary: str
    settings: Settings
    policy_gradients: Settings = MappingProxyType({})  # Where GRPO and PPO need other run settings than ES.
    algorithm: str = "es"  # Unless the user names one.


def each(groups: tuple[str, ...], **settings: Any) -> dict[str, Any]:
    return {f"{group}.{name}": value for group in groups for name, value in settings.items()}
