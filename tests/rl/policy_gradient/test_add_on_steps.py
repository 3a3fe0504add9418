"""CoPE, SkillGate and the filter inside real steps of GRPO and PPO."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

from esopt.rl.policy_gradient import cope, packing, update
from tests.support import tiny
from tests.support.runs import ENVS
from tests.support.stepping import ASCENT, Stepper, assert_moved_against, plain_pass, slow_gradient, z_scores

PLAIN = ASCENT | {"kl_weight": 0.0, "reduction": "token_mean"}


@pytest.fixture
def make(stack, model_folder):
    return functools.partial(Stepper, stack, model_folder, tasks_per_step=4, sampling__max_new_tokens=2)


def cope_gradient(stepper, episodes):
    """Of the mean over groups of three, one success at a time."""
    architecture, params = stepper.model.architecture, stepper.model.weights.load()
    total = optax.tree.zeros_like(params)
    for index, episode in enumerate(episodes):
        successes = sum(other.success for other in episodes[index - index % 3 :][:3])
        for batch, weights in cope.micro_batches(
            cope.forecast_examples([episode], stepper.config.cope, stepper.model.chat, 0), 1
        ):
            gradient = _cope_gradient(architecture, params, batch, weights)
            total = optax.tree.add_scale(total, 3 / len(episodes) / successes, gradient)
    return total


@functools.partial(jax.jit, static_argnums=0)
def _cope_gradient(architecture, params, batch, weights):
    return jax.grad(lambda params: (weights * cope.target_losses(architecture, params, batch, False)).sum())(params)


def part(logprobs, tokens):
    return logprobs[tokens.start : tokens.stop].sum()


def selector_weights(episodes):
    """For a token of each episode's one name: its advantage, over its length and the number of names with any."""
    clean = np.array([episode.reads[0].role == "oracle" for episode in episodes]).reshape(4, 3)
    lengths = np.array([len(episode.reads[0].name) for episode in episodes])
    gains = (clean - clean.mean(axis=1, keepdims=True)).ravel() * (lengths > 0)
    return gains / np.maximum(lengths, 1) / np.count_nonzero(gains)


def test_the_loss_and_the_step_are_equation_5_of_the_paper(make):
    """Each forecast is a sequence of its own here, made without any of CoPE's code."""
    changes = {"env__name": f"{ENVS}:Planning", "cope__weight": 0.01, "cope__instruction": "!"}
    stepper = make("grpo", settings=PLAIN, sampling__max_new_tokens=1, **changes)
    report, chat = stepper.step(), stepper.model.chat
    groups = [report.episodes[first : first + 3] for first in range(0, 12, 3)]
    assert len({sum(episode.success for episode in group) for group in groups}) > 1
    opening = chat._encode("<|im_start|>assistant\n")
    asking = chat._encode("<|im_start|>user\n!<|im_end|>\n") + opening

    def forecast_loss(params, episode, turn):
        history = episode.tokens[: np.flatnonzero(episode.action_mask)[turn] - len(opening)].tolist()
        actions = [reply.strip() for reply in episode.replies[turn : turn + 3] if reply.strip()]
        targets = chat.whole_reply("\n".join(actions))
        tokens = np.array(history + asking + targets)
        logprobs, _ = plain_pass(stepper.model.architecture, params, np.pad(tokens, (0, 128 - len(tokens))))
        return -logprobs[len(tokens) - 1 - len(targets) : len(tokens) - 1].sum()

    def equation_5(params):
        by_group = [
            sum(forecast_loss(params, episode, turn) for episode in group if episode.success for turn in range(4))
            / max(1, sum(episode.success for episode in group))
            for group in groups
        ]
        return sum(by_group) / len(groups)

    loss, forecast = jax.value_and_grad(equation_5)(stepper.model.weights.load())
    scores = z_scores(report.episodes)
    grpo = slow_gradient(stepper, report.episodes, lambda index, logprobs, _: -scores[index] * logprobs.sum() / 48)
    assert report.metrics["cope/loss"] == pytest.approx(float(loss), rel=1e-5)
    assert_moved_against(stepper, {name: grpo[name] + 0.01 * forecast[name] for name in grpo})


def test_all_three_together_are_the_slow_gradient(make):
    stepper = make(
        "grpo",
        settings=PLAIN | {"entropy_weight": 0.1},
        env__name=f"{ENVS}:Reading",
        cope__weight=0.3,
        cope__reduction="mean",
        cope__instruction="!",
        skillgate__weight=0.5,
        snr__top_k=3,
        snr__scaling="linear",
        collapse__every=1,
    )
    report = stepper.step()
    episodes = report.episodes
    spreads = np.array([episode.total_reward for episode in episodes]).reshape(4, 3).std(axis=1)
    kept = np.isin(np.arange(4), np.argsort(-spreads, kind="stable")[:3]).repeat(3)
    choices = selector_weights(episodes)
    lengths = np.array([episode.action_mask.sum() for episode in episodes])
    calls = np.array([len(episode.reads[0].call) for episode in episodes])
    assert choices.any() and any(
        episode.success for episode, is_kept in zip(episodes, kept, strict=True) if not is_kept
    )

    def task_loss(index, logprobs, _):
        (read,) = episodes[index].reads
        outcome = (
            z_scores(episodes)[index] * (logprobs.sum() - part(logprobs, read.call)) / (lengths - calls)[kept].sum()
        )
        return -0.75 * kept[index] * outcome - 0.5 * choices[index] * part(logprobs, read.name)

    task = slow_gradient(stepper, episodes, task_loss)
    bonus = slow_gradient(
        stepper, episodes, lambda i, _, entropies: -0.1 * kept[i] * entropies.sum() / lengths[kept].sum()
    )
    predicted = cope_gradient(stepper, episodes)
    assert_moved_against(stepper, {name: task[name] + bonus[name] + 0.3 * predicted[name] for name in task})
    norms = [report.metrics[f"pg/grad_norm_{name}"] for name in ("task", "regularizer")]
    assert norms == pytest.approx([float(optax.tree.norm(dict(term))) for term in (task, bonus)], rel=1e-4)
    successes = np.array([episode.success for episode in episodes]).reshape(4, 3).sum(axis=1)
    assert report.metrics["cope/successes_per_task"] == successes.mean()
    assert report.metrics["cope/groups_without_signal"] == np.mean(successes == 0)


@pytest.mark.parametrize("algorithm", ["dapo", "ppo"])
def test_tied_successes_teach_by_cope_alone_and_acting_is_unaffected(make, algorithm):
    settings = PLAIN | ({"critic_warmup": 0, "entropy_weight": 0} if algorithm == "ppo" else {"max_draws": 2})
    shared = {"settings": settings, "env__name": f"{ENVS}:Constant", "cope__instruction": "!"}
    stepper, without = make(algorithm, cope__weight=0.3, snr__top_p=0.9, **shared), make(algorithm, **shared)
    episodes = stepper.step().episodes
    for ours, theirs in zip(episodes, without.step().episodes, strict=True):
        np.testing.assert_equal(dataclasses.asdict(ours), dataclasses.asdict(theirs))
    assert_moved_against(stepper, optax.tree.scale(0.3, cope_gradient(stepper, episodes)))
    assert stepper.state.params.keys() == without.state.params.keys() and stepper.state.tied == 0


@pytest.mark.parametrize(("algorithm", "pays"), [("grpo", False), ("ppo", False), ("ppo", True)])
def test_the_choice_of_a_skill_is_taught_whatever_the_rewards_and_the_filter(make, algorithm, pays):
    settings = PLAIN | ({"critic_warmup": 0, "whiten": False, "entropy_weight": 0} if algorithm == "ppo" else {})
    changes = {"env__name": f"{ENVS}:Reading", "env__args": {"pays": pays}, "snr__top_p": 1 if pays else 0.9}
    stepper = make(algorithm, settings=settings, skillgate__weight=1, **changes)
    episodes = stepper.step().episodes
    choices = selector_weights(episodes)
    executed = sum(episode.action_mask.sum() - len(episode.reads[0].call) for episode in episodes)

    def loss(index, logprobs, _):
        episode = episodes[index]  # The critic starts at 0, so an advantage is the reward to go.
        to_go = np.cumsum(episode.rewards[::-1])[::-1][episode.turns[episode.action_mask]] * logprobs
        outcome = (to_go.sum() - part(to_go, episode.reads[0].call)) / executed
        return -outcome - choices[index] * part(logprobs, episode.reads[0].name)

    assert_moved_against(stepper, slow_gradient(stepper, episodes, loss))


def test_minibatches_share_out_the_kept_groups_and_all_forecast_examples(make, monkeypatch):
    stepper = make(
        "grpo",
        settings={"minibatches": 2, "epochs": 2},
        tasks_per_step=6,
        env__name=f"{ENVS}:Faulty",
        env__args={"fault": "nan", "every": 3},
        env__on_error="exclude",
        cope__weight=1,
        snr__top_k=3,
    )
    calls = []
    monkeypatch.setattr(
        update.Updater, "update", lambda _, state, info, given, moves: (calls.extend(given) or state, {})
    )
    stepper.step()
    (batch, *_), groups, examples = zip(*calls, strict=True)
    for epoch in (slice(2), slice(2, 4)):
        assert sorted(np.concatenate(groups[epoch])) == np.flatnonzero(batch.kept).tolist()
        assert sorted(id(each) for part in examples[epoch] for each in part) == sorted(
            map(id, batch.supervised.examples)
        )
    assert list(map(len, examples)) == [3] * 4 and 0 < sum(map(bool, batch.supervised.examples)) <= 4


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_dropped_groups_cost_no_pass_and_no_compilation(make, algorithm, monkeypatch, compilations):
    settings = {"micro_batch_tokens": 1, "kl_weight": 0.0, "entropy_weight": 0.1}
    settings |= {"critic_warmup": 0} if algorithm == "ppo" else {}
    changes = {"settings": settings, "env__args": {"horizon": 1}, "collapse__every": 0}
    make(algorithm, **changes).step()
    steppers = [make(algorithm, snr__top_k=kept, **changes) for kept in (3, 2, 1)]
    passes, add = [], update.accumulate_grads
    monkeypatch.setattr(update, "accumulate_grads", lambda *given: passes.append(add) or add(*given))
    compilations.clear()
    for stepper in steppers:
        passes.clear()
        assert 4 * stepper.step().metrics["snr/kept"] == stepper.config.snr.top_k == len(passes) / 3
    assert not [each for each in compilations if "accumulate_grads" in each["fun_name"]]


def test_the_shape_does_not_depend_on_what_is_kept(make):
    episodes = make("grpo", settings={"learning_rate": 0, "kl_weight": 0}).step().episodes
    by_length = sorted(episodes, key=lambda episode: len(episode.tokens))
    groups = [[by_length[0]] * 3, [by_length[-1]] * 3]
    batches = [next(packing.Packed(groups, 2, 1024, 8).micro_batches([kept])) for kept in (0, 1)]
    assert batches[0].sequences.rest.shape == batches[1].sequences.rest.shape
    assert (batches[0].places >= 0).sum() < (batches[1].places >= 0).sum()


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_a_filter_that_keeps_nothing_moves_nothing(make, algorithm, caplog):
    settings = {"critic_warmup": 0} if algorithm == "ppo" else {}
    stepper = make(algorithm, settings=settings, snr__top_p=1e-6)
    metrics = stepper.step().metrics
    tiny.assert_identical(stepper.state.params, dict(stepper.model.weights))
    assert metrics["snr/kept"] == metrics["pg/tied_steps"] == 0 and np.isfinite(list(metrics.values())).all()
    assert "kept no group" in caplog.text
