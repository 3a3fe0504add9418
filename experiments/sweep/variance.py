"""How noisy each method's estimate of the gradient of the mean return is, at the starting policy.

An estimate is what the method's own step adds to the weights under plain gradient ascent, with every normalisation
that depends on the batch or on the episodes' length turned off.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from esopt.experiments import algorithms, engines, starts
from esopt.experiments.config import GROUP_OF, Config
from esopt.experiments.loading import load_config
from esopt.rl.algorithm import Clock

_CRITIC_STEPS = 20
_PLAIN_ASCENT = {
    "optimizer": "sgd",
    "optimizer_args": {},
    "learning_rate": 1.0,
    "schedule": "constant",
    "max_grad_norm": 0.0,
    "epochs": 1,
    "minibatches": 1,
    "reduction": "episode_sum",
    "kl_weight": 0.0,
    "entropy_weight": 0.0,
}


def measure(config: Config, batches: int) -> dict[str, float]:
    """`statistics` of so many estimates, each from one step's episodes."""
    return statistics(estimates(config, batches))


def _as_estimator(config: Config) -> Config:
    group = GROUP_OF[config.algorithm]
    rate = config.ppo.critic_learning_rate
    settings: dict[str, dict[str, Any]] = {
        "es": {
            "optimizer": None,
            "optimizer_args": {},
            "step_size": 1 / config.es.sigma_start,
            "schedule": "constant",
            "shaping": "centered",
            "decay_to_start": 0.0,
        },
        "grpo": _PLAIN_ASCENT | {"advantage": "centered", "max_draws": 1},
        "ppo": _PLAIN_ASCENT
        | {
            "whiten": False,
            "critic_warmup": _CRITIC_STEPS,
            "critic_learning_rate": config.ppo.learning_rate if rate is None else rate,
            # Keeps the value loss out of the policy's gradient.
            "value_weight": config.ppo.value_weight * (config.ppo.critic == "separate"),
        },
    }
    return load_config(
        config, {"model.dtype": "float32"} | {f"{group}.{name}": value for name, value in settings[group].items()}
    )


def estimates(config: Config, batches: int) -> Iterator[tuple[np.ndarray, int]]:
    """Each as one vector, with the episodes that it took. PPO's critic is fitted first, and goes on learning."""
    config = _as_estimator(config)
    warmup = config.ppo.critic_warmup if config.algorithm == "ppo" else 0
    with engines.open_env(config, "train") as env:
        model = starts.find_model(config)
        algorithm, start = algorithms.make(config, model), dict(model.weights)
        engine = engines.build_engine(config, "train", env, model, algorithm.weight_copies)
        state = algorithm.init(model.weights.load())
        for step in range(warmup + batches):
            state, report = algorithm.step(state, Clock(step, warmup + batches), engines.player(config, engine, step))
            if step >= warmup:
                moves = [(np.asarray(state.params[name]) - tensor).ravel() for name, tensor in start.items()]
                yield np.concatenate(moves), len(report.episodes)
            state = state._replace(params={name: jnp.array(tensor) for name, tensor in start.items()})


def statistics(samples: Iterable[tuple[np.ndarray, int]]) -> dict[str, float]:
    """Of independent estimates g, in one pass and without bias.

    `variance` is the trace of their covariance times the episodes in each, and `signal` is |E g|^2, from the products
    of different estimates. `variance / signal` is how many episodes it takes for the noise to equal the signal.
    """
    total: Any = 0.0
    squares, products, episodes = [], [], []
    for estimate, played in samples:
        vector = estimate.astype(np.float64)
        squares.append(vector @ vector)
        products.append(np.sum(vector * total))  # With all that came before it.
        episodes.append(played)
        total = total + vector
    count, size = len(squares), float(np.mean(episodes))
    pairs = count * (count - 1) / 2
    signal = math.fsum(products) / pairs
    return {
        "batches": count,
        "episodes": size,
        "variance": size * (float(np.mean(squares)) - signal),
        "variance_error": size * float(np.std(squares, ddof=1)) / math.sqrt(count),
        "signal": signal,
        "signal_error": float(np.linalg.norm(np.array(products) - signal * np.arange(count))) / pairs,
    }
