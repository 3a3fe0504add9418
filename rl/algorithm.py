"""What the training loop asks of an algorithm."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from esopt.models.decoder import Params
from esopt.rl.engine import Population
from esopt.rl.trajectory import Trajectory

# Plays a population on this step's tasks. Trajectories come by member, then by task.
Play = Callable[[Population], list[list[Trajectory]]]


class StepReport(NamedTuple):
    episodes: list[Trajectory]
    metrics: dict[str, float]
    history: dict[str, Any] | None  # This step's line of history.jsonl.


class Algorithm(Protocol):
    """An init and step pair. Its state is a NamedTuple with `params`, and holds all that a resume needs."""

    history_header: dict[str, Any] | None  # The first line of history.jsonl; None if it keeps no history.
    weight_copies: int  # About how many times the model's size it holds during rollouts.

    def init(self, params: Params) -> Any: ...

    def step(self, state: Any, generation: int, play: Play, /) -> tuple[Any, StepReport]:
        """May consume `state`, but only after its last call to `play`: a failed episode must lose nothing."""
