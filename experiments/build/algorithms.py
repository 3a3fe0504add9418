"""The built-in algorithms, each a function from a config. Copy one to start your own."""

import dataclasses
import functools
import json
from typing import Any

import optax

from esopt import schedules, shaping
from esopt.algorithm import EvolutionStrategy
from esopt.core import user_code
from esopt.experiments.configs.schema import Config, as_json, collapse_every
from esopt.rl import advantages, losses, optimizers
from esopt.rl.policy_gradient.algorithm import PolicyGradient
from esopt.rl.policy_gradient.batch import AddOn
from esopt.rl.policy_gradient.cope import CoPE
from esopt.rl.policy_gradient.critic import Critic
from esopt.rl.policy_gradient.skillgate import SkillGate
from esopt.rl.policy_gradient.snr_filter import SNRFilter
from esopt.rl.sft.algorithm import SFT

__all__ = ["add_ons", "es", "grpo", "ppo"]


def es(config: Config) -> EvolutionStrategy:
    """Evolution strategies, with the settings in `es.*`."""
    settings = config.es
    tuned = ("es.step_size", settings.learning_rate)
    if settings.step_size is None and not settings.optimizer:
        tuned = ("es.step_factor", settings.step_factor)
    return EvolutionStrategy(
        noise=settings,
        adapt=settings,
        shaping_fn=shaping.load(settings.shaping),
        sigma=settings.sigma,
        step_size=settings.step_size,
        optimizer=settings.optimizer,
        optimizer_args=settings.optimizer_args,
        decay_to_start=settings.decay_to_start,
        step_size_setting=tuned,
    )


def grpo(config: Config) -> PolicyGradient:
    """GRPO (arXiv 2402.03300), with the settings in `grpo.*`. Dr.GRPO and DAPO are other defaults for those."""
    name = config.grpo.advantage
    advantage_fn = user_code.load(name) if ":" in name else getattr(advantages, name)
    return PolicyGradient(advantage_fn=advantage_fn, max_draws=config.grpo.max_draws, **_shared(config, "grpo"))


def ppo(config: Config) -> PolicyGradient:
    """PPO (arXiv 1707.06347), with the settings in `ppo.*`."""
    settings, rate = config.ppo, config.ppo.critic_learning_rate
    critic = Critic(
        separate=settings.critic == "separate",
        head_learning_rate=settings.head_learning_rate,
        learning_rate=settings.learning_rate if rate is None else rate,
        warmup_steps=settings.critic_warmup,
        value_weight=settings.value_weight,
        value_clip=settings.value_clip,
        gae_over=settings.gae_over,
        gamma=settings.gamma,
        gae_lambda=settings.gae_lambda,
        whiten=settings.whiten,
    )
    return PolicyGradient(critic=critic, **_shared(config, "ppo"))


def sft(config: Config) -> SFT:
    return SFT(batch_size=config.tasks_per_step, max_context=config.rollout.max_context, **_descent(config, "sft"))


def add_ons(config: Config) -> list[AddOn]:
    """The add-ons that `snr.*`, `skillgate.*` and `cope.*` turn on."""
    known: dict[type, Any] = {SNRFilter: config.snr, SkillGate: config.skillgate, CoPE: config.cope}
    return [make(**dataclasses.asdict(settings)) for make, settings in known.items() if settings.switches]


@functools.lru_cache(maxsize=16)  # Reusing the instance lets a sweep's runs share their compiled updates.
def _optimizer(name: str, learning_rate: float, arguments: str, group: str) -> optax.GradientTransformation:
    return optimizers.named(name, learning_rate, json.loads(arguments), group)


def _descent(config: Config, group: str) -> dict[str, Any]:
    settings = getattr(config, group)
    arguments = json.dumps(as_json(settings.optimizer_args))
    return {name: getattr(settings, name) for name in ("max_grad_norm", "micro_batch_tokens", "remat")} | {
        "optimizer": _optimizer(settings.optimizer, settings.learning_rate, arguments, group),
        "schedule": schedules.cosine_decay if settings.schedule == "cosine" else None,
        "lora": config.lora,
        "step_size_setting": (f"{group}.learning_rate", settings.learning_rate),
    }


def _shared(config: Config, group: str) -> dict[str, Any]:
    settings = getattr(config, group)
    return {
        **_descent(config, group),
        **{name: getattr(settings, name) for name in ("group_size", "epochs", "minibatches", "reduction")},
        "loss_fn": losses.ClippedLoss(
            clip_low=settings.clip_low,
            clip_high=settings.clip_high,
            kl_weight=settings.kl_weight,
            entropy_weight=settings.entropy_weight,
        ),
        "add_ons": add_ons(config),
        "grad_norms_every": collapse_every(config),
    }
