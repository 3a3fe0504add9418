"""From `config.algorithm` to the algorithm."""

from esopt.experiments.config import GROUP_OF, Config
from esopt.models.pretrained import Pretrained
from esopt.rl.algorithm import Algorithm
from esopt.rl.envs import registry
from esopt.rl.gradients.grpo import GRPO
from esopt.rl.gradients.learner import Learner
from esopt.rl.gradients.ppo import PPO
from esopt.strategy import EvolutionStrategy


def make(config: Config, model: Pretrained) -> Algorithm:
    group = GROUP_OF[config.algorithm]
    if group == "es":
        return EvolutionStrategy(model, config.es, config.seed)
    # Small policies compile quickly and their lengths hardly vary, so they can afford closely fitting shapes.
    buckets = 8 if registry.is_on_device(config.env) else 2
    learner = Learner(model, config.sampling, getattr(config, group), config.seed, buckets)
    return GRPO(learner, config.grpo) if group == "grpo" else PPO(learner, model.architecture, config.ppo)
