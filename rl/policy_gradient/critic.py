"""PPO's critic: a linear value head, on the policy's own hidden states or on those of a separate network.

Axes: E episodes and A action tokens in tables; P, B and D as in `models.logprobs`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

from esopt.distributed import mesh, multihost, sharding
from esopt.models import logprobs
from esopt.models.architecture import Architecture
from esopt.models.decoder import Params, Weights
from esopt.rl import advantages, losses, ties
from esopt.rl.policy_gradient import packing
from esopt.rl.policy_gradient.batch import TrainBatch, ValueTargets

Parts = dict[str, Params]  # "policy", and those of `Critic.init`. Each has its own optimiser.

_BASELINE_WARMUP = 20
_adam = functools.lru_cache(maxsize=16)(optax.adam)  # So that a sweep's runs share their compiled updates.


@dataclasses.dataclass(frozen=True)
class ValueLoss:
    weight: float
    clip: float

    def __call__(
        self,
        architecture: Architecture,
        parts: Parts,
        hidden: jax.Array,
        sequences: logprobs.Sequences,
        targets: ValueTargets,
        remat: bool,
    ) -> jax.Array:
        """`hidden` [P, B, A, D] is the policy's."""
        if "critic" in parts:
            hidden = _hidden_states(architecture, parts, sequences, remat)
        # The weight scales only what flows back from the head, so the head also learns at a weight of 0.
        frozen = jax.lax.stop_gradient(hidden)
        values = apply_head(parts["head"], frozen + self.weight * (hidden - frozen))
        return losses.clipped_value_loss(values, *targets, self.clip)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Critic:
    """Learns values, and gives advantages by GAE. The fields are those of `ppo.*` in a config."""

    separate: bool = False
    head_learning_rate: float = 0.05
    learning_rate: float = 1e-6  # Of a separate network.
    warmup_steps: int = 2
    value_weight: float = 0.5
    value_clip: float = 0.5
    gae_over: str = "turns"
    gamma: float = 1.0
    gae_lambda: float = 1.0
    whiten: bool = True

    @property
    def optimizers(self) -> dict[str, optax.GradientTransformation]:
        return {"head": _adam(self.head_learning_rate), "critic": _adam(self.learning_rate)}

    @property
    def value_loss(self) -> ValueLoss:
        return ValueLoss(self.value_weight, self.value_clip)

    def init(self, architecture: Architecture, policy: Params) -> Parts:
        """The float32 parts: a "head" that starts at 0 and, if `separate`, a "critic" that starts as the policy."""
        parts = {"head": {"weight": jnp.zeros(architecture.width), "bias": jnp.zeros(())}}
        if self.separate:
            names = [name for name in policy if name != "lm_head.weight"]
            parts["critic"] = {name: jnp.array(policy[name], jnp.float32) for name in names}
        return parts

    def add_advantages(
        self, batch: TrainBatch, architecture: Architecture, parts: Parts
    ) -> tuple[TrainBatch, bool, bool]:
        """The batch with its advantages and value targets, whether its kept episodes differ, and whether all tie."""
        episodes, kept = list(itertools.chain(*batch.groups)), batch.kept_episodes
        rewards = packing.table([episode.rewards for episode in episodes])
        values = _value_table(architecture, parts, batch)
        raw, valued = advantages.token_advantages(
            batch.packed.turns, rewards, values, self.gae_over, self.gamma, self.gae_lambda
        )
        valued, metrics = valued & kept, dict(batch.metrics)
        if multihost.sum_replicas(valued.sum()):
            (_, spread), (_, error) = advantages.moments((values + raw)[valued]), advantages.moments(raw[valued])
            metrics["pg/explained_variance"] = float(1 - error / spread) if spread > 1e-12 else 0.0

        # If all episodes earn the same, the advantages are only the critic's errors, which whitening would inflate.
        discounted = multihost.sum_replicas(rewards @ self.gamma ** np.arange(rewards.shape[1]))
        discounted = np.where([bool(episode.error) for episode in episodes], np.nan, discounted)
        sizes = np.array([episode.reward_size for episode in episodes])
        kept_differ = bool(ties.differ(np.where(kept[:, 0], discounted, np.nan), sizes))
        batch = batch._replace(
            advantages=kept_differ * (advantages.whiten(raw, batch.credited) if self.whiten else raw),
            values=ValueTargets(values, values + raw, valued),
            metrics=metrics,
        )
        return batch, kept_differ, not ties.differ(discounted, sizes)

    def as_baseline(self) -> "Critic":
        """Fitted first, with no whitening, and with its loss kept out of the policy's gradient."""
        weight = self.value_weight * self.separate
        return dataclasses.replace(self, whiten=False, warmup_steps=_BASELINE_WARMUP, value_weight=weight)


def _hidden_states(
    architecture: Architecture, parts: Mapping[str, Params], sequences: logprobs.Sequences, remat: bool
) -> jax.Array:
    """The value head's inputs [P, B, A, D]. A separate network computes in the policy's type."""
    network = parts["policy"]
    if "critic" in parts:
        network = {name: tensor.astype(Weights(network).dtype) for name, tensor in parts["critic"].items()}
        network = sharding.by_name(sharding.spread_axes, network)  # Cast before it is gathered.
    return logprobs.hidden_states(architecture, network, sequences, remat)


def apply_head(head: Params, hidden: jax.Array) -> jax.Array:
    """[..., D] -> [...]. A mean over normalised features, so that one learning rate suits every model."""
    features = hidden * jax.lax.rsqrt(jnp.mean(hidden * hidden, axis=-1, keepdims=True) + 1e-6)
    return jnp.mean(features * jnp.broadcast_to(head["weight"], hidden.shape), axis=-1) + head["bias"]


@functools.partial(jax.jit, static_argnames="architecture")
def _values(architecture: Architecture, parts: Mapping[str, Params], sequences: logprobs.Sequences) -> jax.Array:
    """[P, B, A], of the state before each target."""
    return sharding.by_replica(apply_head(parts["head"], _hidden_states(architecture, parts, sequences, remat=False)))


def _value_table(architecture: Architecture, parts: Parts, batch: TrainBatch) -> np.ndarray:
    """The values [E, A] before each action token, of the trained groups that this replica played."""
    values = np.zeros(batch.packed.mask.shape)
    with multihost.on_whole_mesh():
        for micro_batch in batch.packed.micro_batches(np.flatnonzero(batch.trained).tolist()):
            predicted = _values(architecture, parts, mesh.global_batch(micro_batch.sequences)).block_until_ready()
            real = micro_batch.places >= 0
            values.flat[micro_batch.places[real]] = np.asarray(predicted.addressable_data(0))[real]
    return values
