import contextlib
import dataclasses
import functools
import itertools
import random
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from esopt.config import ESConfig
from esopt.core.errors import UserError
from esopt.models.config import SamplingConfig
from esopt.models.sampler import buckets, prefill
from esopt.models.sampler.scheduler import Reply, Sampler
from esopt.population import NoisyPopulation
from esopt.rl import trajectory
from esopt.rl.config import EnvConfig
from esopt.rl.envs.pool import EnvPool
from esopt.rl.envs.protocol import Opening, Rules, Transition
from esopt.rl.rollout import chunking
from esopt.rl.rollout.engine import Unperturbed
from esopt.rl.rollout.episode import Episode
from esopt.rl.rollout.text_engine import TextEngine
from tests.support import envs, tiny

KEY, SEEDS = jax.random.key(0), [1, 5, 6]
WARM = SamplingConfig(temperature=1.0, max_new_tokens=4)


@pytest.fixture
def make_engine(model, stack):
    def make(factory=envs.Letters, config=WARM, max_context=128, chunk_size=64, **env):
        pool = stack.enter_context(contextlib.closing(EnvPool(factory, EnvConfig(name="mine", **env))))
        stops = jnp.asarray(model.chat.stop_table(272, (), pool.rules.stop_strings))
        return TextEngine(Sampler(model.architecture, config, stops, max_context), model.chat, pool, chunk_size)

    return make


@pytest.fixture
def centre(model):
    return Unperturbed(model.weights.load(), size=4)


def noisy(model, rank=1, sigma=0.1):
    params = model.weights.load()
    return NoisyPopulation(params, dict.fromkeys(params, 1.0), KEY, sigma, ESConfig(population=4, rank=rank))


def flat(played):
    return list(itertools.chain(*played))


# These two clear JAX's caches. They come first, so that the others trace their programs only once.
@pytest.mark.cpu
def test_few_slots_give_the_episodes_of_playing_alone_and_compute_little_else(model, make_engine, monkeypatch, stack):
    monkeypatch.setattr(
        buckets, "CPU", buckets.Sizes(buckets.Block(16, 8), buckets.Block(4, 4), fewest_decoding=4, span=48)
    )
    jax.clear_caches()  # The span is not among a program's arguments.
    stack.callback(jax.clear_caches)
    stops = [chr(code) for code in range(48, 64)]
    factory, slots = functools.partial(envs.Letters, stop_strings=stops, horizon=6), []
    settings = (
        factory,
        dataclasses.replace(WARM, max_new_tokens=24, presence_penalty=1.5, repetition_penalty=1.3),
        512,
    )
    alone = flat(make_engine(*settings, chunk_size=1).run(noisy(model), range(6), KEY))
    monkeypatch.setattr(
        jax.monitoring, "record_scalar", lambda name, value, **_: slots.append(value * (name == buckets.SLOTS))
    )
    monkeypatch.setattr(prefill, "_SHORTEST_SHARED", 10**6)
    together = flat(make_engine(*settings).run(noisy(model), range(6), KEY))
    assert len({len(episode.replies) for episode in alone}) > 1 and max(len(episode.tokens) for episode in alone) > 128
    for ours, slow in zip(together, alone, strict=True):
        assert ours.tokens.tolist() == slow.tokens.tolist()
        np.testing.assert_allclose(ours.logprobs, slow.logprobs, atol=1e-4)
    assert 0.8 < sum(len(episode.tokens) - 1 for episode in together) / sum(slots) <= 1


def test_nothing_compiles_after_warm_up(model, make_engine, compilations):
    jax.clear_caches()
    engine = make_engine()
    engine.run(noisy(model), SEEDS, KEY)
    assert compilations
    compilations.clear()
    for step in range(1, 6):
        engine.run(noisy(model, sigma=0.01 * step), range(3 * step, 3 * step + 3), KEY)
    assert not compilations


@pytest.mark.parametrize(
    ("context", "rank", "config"),
    [
        ("dialogue", 1, WARM),
        ("fresh", 1, WARM),
        ("dialogue", 0, dataclasses.replace(WARM, temperature=0.6)),
        ("dialogue", 1, dataclasses.replace(WARM, temperature=1.5, top_p=0.8, top_k=20)),
    ],
)
def test_recorded_logprobs_are_those_of_a_slow_pass_over_the_recorded_ids(model, make_engine, context, rank, config):
    population = noisy(model, rank)
    played = make_engine(functools.partial(envs.Letters, context), config).run(population, SEEDS, KEY)
    assert len({len(episode.replies) for episode in flat(played)}) > 1
    for member, episodes in enumerate(played):
        params = tiny.member_params(population.weights(np.array([member])), 0)
        for episode in episodes:
            starts = np.flatnonzero(episode.positions == 0)
            assert len(starts) == (1 if context == "dialogue" else len(episode.replies))
            logits = np.zeros((128 * 3, 272), np.float32)
            for piece in np.split(np.arange(len(episode.tokens)), starts[1:]):
                logits[piece + 1] = tiny.slow_logits(model.architecture, params, episode.tokens[piece])
            slow = np.asarray(tiny.log_probabilities(logits, config))
            actions = np.flatnonzero(episode.action_mask)
            np.testing.assert_allclose(episode.logprobs[actions], slow[actions, episode.tokens[actions]], atol=1e-4)
            for turn, reply in enumerate(episode.replies):
                assert (
                    model.chat.decode(episode.tokens[episode.action_mask & (episode.turns == turn)].tolist()) == reply
                )


def test_chunks_and_task_order_change_nothing(model, make_engine):
    whole = make_engine().run(noisy(model), SEEDS, KEY)
    in_threes = make_engine(chunk_size=2).run(noisy(model), SEEDS, KEY)
    backwards = [member[::-1] for member in make_engine().run(noisy(model), SEEDS[::-1], KEY)]
    assert len({episode.replies for episode in flat(whole)}) > 6
    for other in (in_threes, backwards):
        assert [e.tokens.tolist() for e in flat(other)] == [e.tokens.tolist() for e in flat(whole)]


@pytest.mark.parametrize(("context", "rank"), [("dialogue", 1), ("dialogue", 0), ("fresh", 1)])
def test_episodes_that_outgrow_their_batch_go_on_as_if_it_had_had_the_room(model, make_engine, context, rank):
    factory, stages = functools.partial(envs.Letters, context, 6), [chunking.Stage(128, 2), chunking.Stage(256, 1)]
    roomy = flat(make_engine(factory, max_context=256).run(noisy(model, rank), range(6), KEY))
    engine = dataclasses.replace(make_engine(factory, max_context=58, chunk_size=4), later_stages=stages)
    for staged, whole in zip(flat(engine.run(noisy(model, rank), range(6), KEY)), roomy, strict=True):
        assert (staged.tokens.tolist(), staged.outcome) == (whole.tokens.tolist(), "terminated")
        np.testing.assert_allclose(staged.logprobs, whole.logprobs, atol=1e-4)
    assert max(episode.positions.max() for episode in roomy) > (128 if context == "dialogue" else 58)


def test_members_share_tasks_and_randomness_but_steps_do_not(make_engine, centre):
    engine = make_engine()
    first, second = engine.run(centre, SEEDS, KEY), engine.run(centre, SEEDS, jax.random.key(1))
    assert len({tuple(episode.replies for episode in member) for member in first}) == 1
    # Ids, since different bytes can decode to the same replacement characters.
    sampled = [
        tuple(episode.tokens[episode.action_mask & (episode.turns == turn)].tolist())
        for episode in first[0] + second[0]
        for turn in range(len(episode.replies))
    ]
    assert len(set(sampled)) == len(sampled) > 6


def test_limits_are_counted_truncations(make_engine, centre):
    endless = functools.partial(envs.Letters, horizon=10**6)
    by_turns = flat(make_engine(endless, max_turns=2).run(centre, SEEDS, KEY))
    assert {(episode.outcome, len(episode.replies)) for episode in by_turns} == {("turn_limit", 2)}
    by_context = flat(make_engine(endless).run(centre, SEEDS, KEY))
    assert all(90 < len(episode.tokens) <= 128 for episode in by_context)
    for episodes, context in ((by_turns, 0), (by_context, 12)):
        summary = trajectory.summarise(episodes)
        assert (summary["truncations"], summary["context_truncations"]) == (12, context)
    with pytest.raises(UserError, match="max_context"):
        make_engine(max_context=10).run(centre, SEEDS, KEY)
    short = make_engine(max_context=10)
    architecture = dataclasses.replace(short.sampler.architecture, max_positions=10)
    short = dataclasses.replace(short, sampler=dataclasses.replace(short.sampler, architecture=architecture))
    with pytest.raises(UserError, match="a model with a longer context"):
        short.run(centre, SEEDS, KEY)


def test_a_reply_ends_with_its_stop_string(make_engine, centre):
    letters = [chr(code) for code in range(48, 123)]
    episodes = flat(make_engine(functools.partial(envs.Letters, stop_strings=letters)).run(centre, SEEDS, KEY))
    replies = [reply for episode in episodes for reply in episode.replies]
    assert any(reply[-1] in letters for reply in replies)
    assert not any(set(reply[:-1]) & set(letters) for reply in replies if reply[-2:] not in ("ab", "bc", "us", "er"))


def test_sampled_ids_win_over_the_template_and_the_tokenizer(model):
    split_up = [model.chat.opening(letter)[3] for letter in "<think>abc</think>"] + [tiny.END]
    episode = Episode(0, model.chat, Rules(reply_prefix="So: "), 200)
    episode.begin(Opening("hi"))
    assert episode.record_reply(Reply(split_up, [-1.0] * len(split_up), True)) == "So: <think>abc</think>"
    episode.advance(Transition("<|im_start|>assistant\nyes", 0.0, False, False, None))
    episode.record_reply(Reply([tiny.END], [-1.0], True))
    episode.advance(Transition("", 0.5, True, False, None))
    record = episode.trajectory()
    assert record.tokens[record.action_mask].tolist() == [*split_up, tiny.END]
    assert (record.tokens == tiny.END).sum() == 4
    assert record.success is None and record.rewards.tolist() == [0, 0.5]


FAULTS = {
    "raise": r"raised KeyError: 'no such door' at .*envs.py, line \d+",
    "exit": "raised SystemExit",
    "hang": "did not answer within 4 seconds",
    "spin": "did not answer within 4 seconds",
    "nan": "reward nan",
    "inf": "reward inf",
    "none": "reward None",
    "text": "reward '1'",
    "short": "terminated, truncated, info",
    "number": "observation 7",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_environment_is_an_error_or_a_counted_exclusion(make_engine, centre, fault):
    factory = functools.partial(envs.Faulty, fault)
    with pytest.raises(UserError, match=f"mine, on the task with seed 6, .*{FAULTS[fault]}.*on_error=exclude"):
        make_engine(factory, timeout=4).run(centre, SEEDS, KEY)
    engine = make_engine(factory, timeout=4, on_error="exclude")
    played = engine.run(centre, SEEDS, KEY)
    assert [[np.isnan(episode.total_reward) for episode in member] for member in played] == [[False, False, True]] * 4
    assert trajectory.summarise(flat(played))["env_errors"] == 4
    assert trajectory.summarise(flat(engine.run(centre, [1, 3, 5], KEY)))["env_errors"] == 0


def test_a_step_with_nothing_to_score_is_an_error_even_by_choice(make_engine, centre):
    with pytest.raises(UserError, match="All 12 episodes failed"):
        make_engine(functools.partial(envs.Faulty, "nan", every=1), on_error="exclude").run(centre, SEEDS, KEY)


def test_environments_step_at_once_each_on_its_own_thread_and_are_closed(make_engine, centre):
    everyone, made, closed = threading.Barrier(12, timeout=40), [], []

    class Together(envs.Letters):
        def __init__(self):
            super().__init__(horizon=1)
            self.thread = threading.current_thread()
            made.append(self)

        def step(self, reply):
            assert threading.current_thread() is self.thread
            everyone.wait()
            return super().step(reply)

        def close(self):
            closed.append(self)

    engine = make_engine(Together)
    for _ in range(2):
        engine.run(centre, SEEDS, KEY)
    engine.pool.close()
    assert len(made) == len(closed) == 12


def test_an_environment_that_ignores_its_seed_gets_a_warning(make_engine, centre, caplog):
    class Unseeded(envs.Letters):
        def reset(self, *, seed):
            return f"{random.SystemRandom().random():.6f}", super().reset(seed=seed)[1]

    make_engine().run(centre, SEEDS, KEY)
    assert "began differently" not in caplog.text
    make_engine(Unseeded).run(centre, SEEDS, KEY)
    assert "began differently" in caplog.text


@pytest.mark.parametrize(
    ("members", "tasks", "chunk", "shared", "expected"),
    [
        (16, 4, 64, True, (16, 4)),
        (16, 4, 60, True, (8, 4)),
        (16, 4, 64, False, (1, 4)),
        (1, 130, 64, True, (1, 44)),
    ],
)
def test_batch_shapes(members, tasks, chunk, shared, expected):
    assert chunking.batch_shape(members, tasks, chunk, shared) == expected


def test_the_chunk_follows_the_memory(model):
    sizes = [chunking.fitting_chunk_size(model.architecture, 128, "float32", 1, memory) for memory in (1, 1e7, 1e8)]
    assert sizes == [1, 128, 1024]  # An episode takes 32,768 bytes of cache and 4,352 of logits.


@pytest.mark.parametrize(("rank", "chunk_size"), [(1, 64), (1, 1), (0, 64)])
def test_a_member_with_its_own_tasks_plays_them_as_if_all_did(model, make_engine, rank, chunk_size):
    own, population = [[0, 1, 2], [3, 2, 1], [4, 5, 0], [5, 5, 3]], noisy(model, rank)
    shared = make_engine(chunk_size=chunk_size).run(population, range(6), KEY)
    for tasks, ours, every in zip(
        own, make_engine(chunk_size=chunk_size).run(population, own, KEY), shared, strict=True
    ):
        assert [episode.tokens.tolist() for episode in ours] == [every[task].tokens.tolist() for task in tasks]
