"""GRPO: a rollout's advantage is its return against those of the task's other rollouts.

Dr.GRPO and DAPO are settings of it.
"""

import itertools
from typing import Any

from esopt.models.decoder import Params
from esopt.rl.algorithm import Clock, Play, StepReport
from esopt.rl.gradients import advantages
from esopt.rl.gradients.config import GRPOConfig
from esopt.rl.gradients.learner import Credit, GradientState, Groups, Learner, returns_of


class GRPO:
    history_header: dict[str, Any] | None = None

    def __init__(self, learner: Learner, config: GRPOConfig) -> None:
        self._learner, self._config = learner, config
        self.weight_copies = learner.weight_copies(networks=1)

    def init(self, params: Params) -> GradientState:
        return self._learner.init(params, {})

    def step(self, state: GradientState, clock: Clock, play: Play) -> tuple[GradientState, StepReport]:
        config, learner = self._config, self._learner
        played = learner.play(state, play)
        tasks, draws = len(played), 1
        while draws < config.max_draws and len(_informative(played)) < tasks:
            played += learner.play(state, play, draws)
            draws += 1

        informative = _informative(played)
        metrics: dict[str, float] = {}
        if informative:
            groups = informative[:tasks] if config.max_draws > 1 else played
            packed = learner.pack(groups, tasks)
            by_episode = advantages.group_advantages(returns_of(groups), config.advantage == "zscore")
            state, metrics = learner.update(state, clock, packed, Credit(packed.mask * by_episode.reshape(-1, 1)))
        else:
            state = learner.count_tie(state, clock, returns_of(played))
        metrics |= {
            "pg/tied_groups": 1 - len(informative) / len(played),
            "pg/tied_steps": int(state.tied) / (clock.step + 1),
            "pg/draws": draws,
        }
        return state, StepReport(list(itertools.chain(*played)), metrics, None)


def _informative(groups: Groups) -> Groups:
    return list(itertools.compress(groups, advantages.has_signal(returns_of(groups))))
