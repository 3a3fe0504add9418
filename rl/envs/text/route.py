"""A text task in which all later actions can be foreseen from the first prompt."""

from typing import Any

from esopt.rl.envs.built_in import check_number, check_split, draw_task

_PLACES = ("kitchen", "garden", "garage", "library", "hall")


class Route:
    """The task of the `cope_lm` preset: follow a route of `env.horizon` stops (2 to 50, default 4), one stop a turn.

    Only the first prompt lists the route, so every later action can be foreseen. There are five places, and they may
    repeat, so the last stop does not tell the next. A wrong stop ends the episode, and the whole route earns 1.
    Evaluation holds out a fifth of the routes.
    """

    reply_prefix, stop_strings, max_new_tokens = "I go to the", _PLACES, 3

    def __init__(self, split: str = "train", horizon: int = 4) -> None:
        check_split(split)
        check_number("horizon", horizon, 2, 50)
        self._split, self.max_turns = split, horizon

    def reset(self, *, seed: int) -> tuple[str, dict[str, Any]]:
        self._ahead = draw_task(lambda rng: rng.choices(_PLACES, k=self.max_turns), seed, self._split)
        return f"Your route: {', '.join(self._ahead)}. Where do you go first?", {}

    def step(self, reply: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        is_right = reply.endswith(f" {self._ahead.pop(0)}")
        arrived = is_right and not self._ahead
        return "Where next?", float(arrived), arrived or not is_right, False, {"success": arrived}
