import copy
import dataclasses
import itertools
import types

import jax
import numpy as np
import pytest

from esopt.core.errors import UserError
from esopt.models import small
from esopt.models.architecture import read_architecture
from esopt.models.config import SmallConfig
from esopt.rl.policy_gradient import cope
from esopt.rl.policy_gradient.add_ons import CoPEConfig
from tests.support import tiny
from tests.support.scripted import play

K2 = CoPEConfig(weight=1, k=2, instruction="Next {count}?")
TAGGED = read_architecture(small.describe(SmallConfig(layers=2, width=16, heads=2), 9, 6), "small")
target_losses = jax.jit(cope.target_losses, static_argnums=(0, 3))


class Scripted:
    system_prompt, reply_prefix = "S", "<think>"

    def __init__(self, observations="vwxyz", context="dialogue", invalid=""):
        self.observations, self.context, self.invalid = observations, context, invalid

    def reset(self, seed):
        self.left = [*self.observations, ""]
        return self.left.pop(0), {}

    def step(self, reply):
        info = {"success": True, "invalid_action": any(action in reply for action in self.invalid)}
        return self.left.pop(0), 1, not self.left, False, info


def text_episode(chat, **arguments):
    return play(Scripted(**arguments), chat, [f"hm</think><answer>{action}</answer>" for action in "12345"])


def device_episode(observations, actions=(1, 2, 3, 4, 5), success=True):
    """A turn is two observed tokens and an action, which has the tag before it."""
    tagged = np.array([[(8, 0), (7, tag), (action, tag)] for tag, action in zip(observations, actions, strict=False)])
    tokens, tags = tagged.reshape(-1, 2).T
    places = np.arange(len(tokens))
    parts = {"tokens": tokens, "tags": tags[:, None], "positions": places, "turns": places // 3}
    plain = {"error": None, "foreign": None, "invalid_turns": ()}
    return types.SimpleNamespace(**parts, **plain, action_mask=places % 3 == 2, success=success)


def losses(architecture, params, rows):
    """By branch, each target's loss; and the weighted sum."""
    by_branch, total = [], 0
    for row in rows:
        ((sequences, weights),) = cope.micro_batches([row], 1)
        actual = np.asarray(target_losses(architecture, params, sequences, False))
        by_branch += np.split(actual[weights > 0], np.cumsum([len(branch.targets) for branch in row.branches])[:-1])
        total += (weights * actual).sum()
    return by_branch, total


def slow_losses(architecture, params, tokens, targets, tags=()):
    logits = tiny.slow_logits(architecture, params, tokens, tags)[-len(targets) :]
    return -np.asarray(jax.nn.log_softmax(logits))[np.arange(len(targets)), targets]


def test_five_turns_and_two_more_actions_give_twelve_targets(model):
    (row,) = cope.forecast_examples([device_episode([1, 2, 3, 4, 5])], K2, None, 6)
    assert [branch.targets for branch in row.branches] == [[1, 2, 3], [2, 3, 4], [3, 4, 5], [4, 5], [5]]
    (row,) = cope.forecast_examples([text_episode(model.chat)], K2, model.chat, 0)
    written = [model.chat.decode(branch.targets, keep_control=True) for branch in row.branches]
    assert written == [f"{actions}<|im_end|>" for actions in ("1\n2\n3", "2\n3\n4", "3\n4\n5", "4\n5", "5")]


def test_a_reply_that_never_stops_reasoning_is_no_target(model):
    episode = play(Scripted("vw"), model.chat, ["Well, on the one hand", "hm</think> Up"])
    (row,) = cope.forecast_examples([episode], K2, model.chat, 0)
    assert [model.chat.decode(branch.targets) for branch in row.branches] == ["Up", "Up"]


@pytest.mark.parametrize(
    ("name", "context", "config"),
    [
        ("model", "dialogue", K2),
        ("model", "fresh", K2),
        ("hybrid", "dialogue", K2),
        ("model", "dialogue", dataclasses.replace(K2, own_turn=False, reduction="mean")),
    ],
)
def test_text_branches_equal_a_prompt_of_their_own_for_each_turn(request, name, context, config):
    model = request.getfixturevalue(name)
    asking = "<|im_end|>\n<|im_start|>user\nNext 3?" if config.own_turn else "\n\nNext 3?"
    rows = cope.forecast_examples([text_episode(model.chat, context=context)], config, model.chat, 0)
    rows = cope.unbranched(*rows) if name == "hybrid" else rows
    actual, total = losses(model.architecture, model.weights.load(), rows)
    history, slow = "<|im_start|>system\nS<|im_end|>\n", []
    for turn, observation in enumerate("vwxyz"):
        prompt = f"{history}<|im_start|>user\n{observation}{asking}<|im_end|>\n<|im_start|>assistant\n"
        targets = model.chat.whole_reply("\n".join("12345"[turn : turn + 3]))
        tokens = model.chat._encode(prompt) + targets[:-1]
        if context == "dialogue":  # The sampled replies spell "er" as two tokens.
            history = prompt.replace(asking, "") + f"<think>hm</think><answe\0r>{turn + 1}</answe\0r><|im_end|>\n"
            tokens = [token for token in tokens if token not in model.chat._encode("\0")]
        slow.append(slow_losses(model.architecture, model.weights, tokens, targets))
        np.testing.assert_allclose(actual[turn], slow[-1], atol=1e-4)
    reduce = getattr(np, config.reduction)
    assert total == pytest.approx(reduce([reduce(turn_losses) for turn_losses in slow]), rel=1e-5)


def test_a_template_whose_roles_must_alternate_gets_the_instruction_in_the_observation(model):
    chat = copy.copy(model.chat)

    def render(dialogue, *rest):
        if any(one["role"] == other["role"] for one, other in itertools.pairwise(dialogue)):
            raise UserError("Roles must alternate.")
        return model.chat._template.render(dialogue, *rest)

    vars(chat).pop("takes_two_user_turns", None)
    chat._template = types.SimpleNamespace(render=render)
    (row,) = cope.forecast_examples([text_episode(chat)], K2, chat, 0)
    assert chat.decode(row.branches[0].tokens[:, 0], keep_control=True).startswith("\n\nNext 3?<|im_end|>")


def test_forecasts_can_look_past_invalid_actions(model):
    episode = text_episode(model.chat, invalid="25")

    def forecasts(skip_invalid):
        (row,) = cope.forecast_examples([episode], dataclasses.replace(K2, skip_invalid=skip_invalid), model.chat, 0)
        return [model.chat.decode(branch.targets).replace("\n", "") for branch in row.branches]

    assert episode.invalid_turns == (1, 4) and not episode.info
    assert forecasts(False) == ["123", "234", "345", "45", "5"]
    assert forecasts(True) == ["134", "34", "34", "4"]


def test_with_tools_each_action_is_a_reply_of_its_own_and_only_replies_are_scored(model):
    episode = dataclasses.replace(text_episode(model.chat), tools=({"function": {"name": "f"}},))
    (row,) = cope.forecast_examples([episode], dataclasses.replace(K2, k=1), model.chat, 0)
    branch, chat, actual = row.branches[1], model.chat, losses(model.architecture, model.weights.load(), [row])[0][1]
    assert chat.decode(branch.targets, keep_control=True) == "2<|im_end|>3<|im_end|>"
    between = "<|im_end|>\n<|im_start|>user\nAnd after that?<|im_end|>\n<|im_start|>assistant\n"
    assert chat.decode(branch.tokens[:, 0], keep_control=True).endswith(f"assistant\n2{between}3")
    tokens = [*row.history[: branch.fork, 0], *branch.tokens[:, 0]]
    first = tokens[: -len(chat._encode(f"{between}3"))]
    slow = [slow_losses(model.architecture, model.weights, first, chat.whole_reply("2"))]
    slow.append(slow_losses(model.architecture, model.weights, tokens, chat.whole_reply("3")))
    np.testing.assert_allclose(actual, np.concatenate(slow), atol=1e-4)


def test_imitation_scores_the_replies_as_they_were_written(model):
    episode = text_episode(model.chat)
    rows = cope.forecast_examples([episode], dataclasses.replace(K2, imitate=True), model.chat, 0)
    slow = slow_losses(model.architecture, model.weights, episode.tokens[:-1], episode.tokens[1:])
    total = losses(model.architecture, model.weights.load(), rows)[1]
    assert total == pytest.approx(slow[episode.action_mask[1:]].sum(), rel=1e-5)


def test_device_branches_equal_a_sequence_of_their_own_for_each_turn():
    episode, params = device_episode([1, 2, 3, 4, 5]), small.random_params(TAGGED, 0)
    actual, _ = losses(TAGGED, params, cope.forecast_examples([episode], K2, None, 6))
    instructed = cope.with_instruction_tag(TAGGED, params, 2)
    for turn in range(5):
        seen, targets = 3 * turn + 2, list(range(1, 6))[turn : turn + 3]
        tags = [*episode.tags[: seen - 1].tolist(), [turn + 1, 6], *[[6]] * (len(targets) - 1)]
        slow = slow_losses(*instructed, [*episode.tokens[:seen], *targets[:-1]], targets, tags)
        np.testing.assert_allclose(actual[turn], slow, atol=1e-4)


def test_a_later_observation_changes_no_earlier_loss(model):
    params = {True: small.random_params(TAGGED, 0), False: model.weights.load()}

    def of(on_device, observations):
        if on_device:
            return losses(TAGGED, params[True], cope.forecast_examples([device_episode(observations)], K2, None, 6))[0]
        episode = text_episode(model.chat, observations=list(map(str, observations)))
        return losses(model.architecture, params[False], cope.forecast_examples([episode], K2, model.chat, 0))[0]

    for on_device in (True, False):
        before = of(on_device, [1] * 5)
        for changed in range(1, 5):
            after = of(on_device, [1 + (turn == changed) for turn in range(5)])
            same = [np.array_equal(*pair) for pair in zip(before, after, strict=True)]
            assert same[: changed + 1] == [True] * changed + [False]


def test_the_loss_is_a_mean_over_the_successes():
    params = small.random_params(TAGGED, 0)
    one, other, failure = device_episode([1] * 5), device_episode([2] * 4), device_episode([3] * 5, success=False)

    def loss(*group):
        batches = cope.micro_batches(cope.forecast_examples(group, K2, None, 6), 32)
        return sum((weights * target_losses(TAGGED, params, batch, False)).sum() for batch, weights in batches)

    assert loss(one, failure, other, one) == pytest.approx((2 * loss(one) + loss(other)) / 3)
    assert loss(failure, failure) == 0


def test_the_tokens_grow_in_line_with_the_turns():
    def tokens(turns):
        (row,) = cope.forecast_examples(
            [device_episode([1] * turns, [2] * turns)], dataclasses.replace(K2, k=3), None, 6
        )
        return sum(row.sizes[:2])

    assert tokens(30) - tokens(20) == tokens(20) - tokens(10) == 10 * (3 + 4)
