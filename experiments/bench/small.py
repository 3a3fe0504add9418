"""`esopt bench small`: episodes a second on `sudoku_small`, beside evosax's OpenES with our decoder and environment."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from esopt.distributed.jit import program
from esopt.experiments.bench import harness
from esopt.experiments.bench.harness import Counts, Job, Side
from esopt.experiments.build import engines, factory, warm_start
from esopt.experiments.configs.load import load_config
from esopt.experiments.configs.schema import Config
from esopt.models import decoder
from esopt.models.decoder import Params, Weights
from esopt.rl import seeds, trajectory
from esopt.rl.algorithm import StepInfo
from esopt.rl.envs import device_protocol
from esopt.rl.rollout import device_engine

_MEMBERS = 256
_PEER_BATCHES = (8, 32, _MEMBERS)  # Members that the peer plays at once. Fewer fit a CPU's caches.


def run(repeats: int = 3) -> dict[str, Any]:
    harness.require("evosax")
    config = load_config("sudoku_small", {"es.population": _MEMBERS})
    peers = {f"evosax_{size}_at_once": Side("small", "open_es", (config, size)) for size in _PEER_BATCHES}
    episodes = _MEMBERS * config.tasks_per_step
    sides = harness.race({"ours": Side("small", "ours", (config,)), **peers}, repeats, episodes=episodes)
    for side in sides.values():
        side["episodes_per_second"] = round(episodes / side["seconds"])
    fastest = min(peers, key=lambda name: sides[name]["seconds"])
    return {
        "speedup_over_fastest_evosax": harness.ratio(sides, fastest, "ours"),
        "speedup_over_evosax_in_one_vmap": harness.ratio(sides, list(peers)[-1], "ours"),
        "sides": sides,
        "workload": {"members": _MEMBERS, "tasks": config.tasks_per_step, "dtype": config.model.dtype},
        **harness.setting("evosax"),
    }


def ours(config: Config) -> Job:
    model, steps = warm_start.find_model(config), itertools.count()
    algorithm = factory.set_up(config, model)
    engine = engines.build_engine(config, "train", device_protocol.load(config.env, "train"), model, 1)
    state = algorithm.init(model.weights.load())

    def generation() -> Counts:
        nonlocal state
        step = next(steps)
        state, report = algorithm.step(state, StepInfo(step, config.steps), engines.rollout_fn_at(config, engine, step))
        jax.block_until_ready(state)
        scores = trajectory.summarise(report.episodes)
        return {"episodes": scores["episodes"], "reward": round(scores["reward"], 3)}

    return generation


def open_es(config: Config, members_at_once: int) -> Job:
    """Ask, play and tell are one compiled program, which returns only the rewards."""
    from evosax.algorithms import Open_ES

    model, env = warm_start.find_model(config), device_protocol.load(config.env, "train")
    architecture, start, rows = model.architecture, model.weights.load(), (1, config.tasks_per_step)
    size = float(np.median([np.sqrt(np.mean(np.square(tensor))) for tensor in start.values() if tensor.ndim == 2]))
    strategy = Open_ES(
        config.es.population, start, optimizer=optax.sgd(1e-3), std_schedule=lambda _: config.es.sigma.start * size
    )

    def returns(params: Params, opening: tuple) -> jax.Array:
        """[tasks], of one greedy member."""
        states, first = opening
        prefix, unread = jax.vmap(device_engine.split_opening, (0, None))(first, env.turn_tokens)
        cache = decoder.empty_cache(architecture, rows, env.tokens, jnp.float32)
        _, cache = decoder.forward_tagged(architecture, Weights(params), prefix[None], cache)

        def take_turn(carry: tuple, _: None) -> tuple[tuple, jax.Array]:
            states, unread, done, cache = carry
            hidden, cache = decoder.forward_tagged(architecture, Weights(params), unread[None], cache)
            last = jnp.sum(hidden, axis=2, where=device_engine.last_token(unread)[None, ..., None])
            action = decoder.logits(architecture, Weights(params), last)[0].argmax(axis=-1)
            states, outcome = jax.vmap(env.step)(states, action)
            unread = device_engine.answer(unread, action, outcome.observation)
            return (states, unread, done | outcome.done, cache), outcome.reward * ~done

        carry = (states, unread, jnp.zeros(len(first), bool), cache)
        return jax.lax.scan(take_turn, carry, length=env.sizes.max_turns)[1].sum(axis=0)

    @program()  # With the same compiler options as ours.
    def step(state: object, key: jax.Array, tasks: jax.Array) -> tuple[object, jax.Array]:
        opening = jax.vmap(env.reset)(tasks)
        population, state = strategy.ask(key, state, strategy.default_params)
        rewards = jax.lax.map(lambda params: returns(params, opening), population, batch_size=members_at_once)
        return strategy.tell(key, population, -rewards.mean(axis=1), state, strategy.default_params)[0], rewards

    state, steps = strategy.init(jax.random.key(0), start, strategy.default_params), itertools.count()

    def generation() -> Counts:
        nonlocal state
        index = next(steps)
        tasks = np.array(seeds.training_tasks(config.seed, index, config.tasks_per_step), np.uint32)
        state, rewards = jax.block_until_ready(step(state, jax.random.key(index, impl=seeds.GENERATOR), tasks))
        return {"episodes": rewards.size, "reward": round(float(rewards.mean()), 3)}

    return generation
