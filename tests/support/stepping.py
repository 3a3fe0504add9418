"""GRPO and PPO one step at a time, and the slow gradient that a step must equal."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np

from esopt.experiments.build import engines, factory, warm_start
from esopt.models import decoder
from esopt.rl.algorithm import StepInfo
from tests.support import runs


class Stepper:
    def __init__(self, stack, model_folder, algorithm, **changes):
        group = "ppo" if algorithm == "ppo" else "grpo"
        settings = {"group_size": 3, "learning_rate": 1e-3, "remat": False} | changes.pop("settings", {})
        changes |= {f"{group}.{name}": value for name, value in settings.items()}
        self.config = runs.config(model_folder, algorithm=algorithm, **({"model__dtype": "float32"} | changes))
        self.model = warm_start.find_model(self.config)
        self.algorithm = factory.set_up(self.config, self.model)
        env = stack.enter_context(engines.open_env(self.config, "train"))
        self.engine = engines.build_engine(self.config, "train", env, self.model, 1)
        self.state, self.steps = self.algorithm.init(self.model.weights.load()), 0

    def step(self):
        rollout_fn = engines.rollout_fn_at(self.config, self.engine, self.steps)
        self.state, report = self.algorithm.step(self.state, StepInfo(self.steps, 10), rollout_fn)
        self.steps += 1
        return report

    def moved(self):
        return {name: np.asarray(self.state.params[name]) - start for name, start in self.model.weights.items()}


ASCENT = {"optimizer": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}


@functools.partial(jax.jit, static_argnums=0)
def plain_pass(architecture, params, tokens):
    """Log-probabilities of each next token and entropies, [128] each, for one context with no shared prefix."""
    cache = decoder.empty_cache(architecture, (1, 1), 128, jnp.float32)
    hidden, _ = decoder.forward_tagged(architecture, decoder.Weights(params), tokens[None, None, :, None], cache)
    rows = jax.nn.log_softmax(decoder.logits(architecture, decoder.Weights(params), hidden))[0, 0]
    return rows[jnp.arange(128), jnp.roll(tokens, -1)], -(jnp.exp(rows) * rows).sum(-1)


def slow_gradient(stepper, episodes, token_loss, params=None):
    """Context by context. `token_loss(index of episode, logprobs [A], entropies [A])` must be a sum over tokens."""
    params, total = params or stepper.model.weights.load(), collections.defaultdict(float)
    for index, episode in enumerate(episodes):
        for piece in np.split(np.arange(len(episode.tokens)), np.flatnonzero(episode.positions == 0)[1:]):
            tokens, sources = (
                np.pad(episode.tokens[piece], (0, 128 - len(piece))),
                np.flatnonzero(episode.action_mask[piece]) - 1,
            )
            scores, backward = jax.vjp(functools.partial(plain_pass, stepper.model.architecture, tokens=tokens), params)
            slopes = np.zeros((2, 128), np.float32)
            slopes[:, sources] = jax.grad(token_loss, (1, 2))(index, *np.array(scores)[:, sources])
            for name, gradient in backward(tuple(slopes))[0].items():
                total[name] += np.asarray(gradient)
    return total


def assert_moved_against(stepper, gradient, start=None):
    assert max(np.abs(tensor).max() for tensor in gradient.values()) > 0.01
    for name, tensor in (start or stepper.model.weights).items():
        np.testing.assert_allclose(
            stepper.state.params[name], tensor - gradient[name], atol=3e-5, rtol=1e-5, err_msg=name
        )


def z_scores(episodes):
    returns = np.array([episode.total_reward for episode in episodes]).reshape(-1, 3)
    return ((returns - returns.mean(1, keepdims=True)) / (returns.std(1, ddof=1, keepdims=True) + 1e-6)).ravel()
