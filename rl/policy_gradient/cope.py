"""CoPE: on a successful episode, the policy learns to predict each action and the next K from the history so far.

Every turn's prediction is a branch off the episode's own tokens, which are computed once for all of them.
Axes: U tokens of a history, T of its branches, A targets, C = 1 + tags of a token.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging

from esopt.core.errors import UserError
from esopt.distributed import mesh, multihost
from esopt.models import logprobs
from esopt.models.architecture import Architecture
from esopt.models.decoder import PAD, Params
from esopt.models.hf.chat import Chat
from esopt.models.hf.messages import Observation, as_messages, with_text
from esopt.rl.algorithm import RunContext
from esopt.rl.policy_gradient import packing
from esopt.rl.policy_gradient.add_ons import COPE_WEIGHT, CoPEConfig
from esopt.rl.policy_gradient.batch import AddOn, SupervisedLoss, TrainBatch
from esopt.rl.rollout import reply_format
from esopt.rl.trajectory import Trajectory, Turn, split_turns

_TOKENS, _TAGS = "model.embed_tokens.weight", "model.embed_tags.weight"
_NEXT = "And after that?"  # Between two tool calls of a forecast.


@dataclasses.dataclass(frozen=True, kw_only=True)
class CoPE(CoPEConfig, AddOn):
    """Adds a loss for predicting the next actions of successful episodes. Its fields are `cope.*` of a config.

    The loss is cross-entropy, summed over target tokens and turns, and averaged over successes and then groups. It
    shares the policy's optimiser step, and uses all groups, even tied or dropped ones, except during PPO's warm-up.

    In text, `cope.instruction` follows the observation, and the targets are the actions, one to a line, and the end
    token. With tools, each action is a reply of its own, or the policy would learn to chain its calls. An action is
    the content of the `<answer>` tags, or else the reply after any `</think>`. On the device it is one token, and the
    instruction is a fixed random vector that is added to the inputs.

    If episodes succeed independently with probability p, a group of G has a signal with probability 1 - (1 - p)^G;
    see `cope/successes_per_task` and `cope/groups_without_signal`.

    It costs one more pass over the distinct successes. All predictions branch off one computation of the history, so
    tokens grow linearly with turns. That pass holds an episode with all its branches, which `esopt plan` leaves out.
    """

    name = "cope"
    weight: float = dataclasses.field(default=COPE_WEIGHT, metadata=CoPEConfig.__dataclass_fields__["weight"].metadata)

    def edit(self, batch: TrainBatch, run: RunContext) -> TrainBatch:
        """Uses every group that was played, since a group of only successes is tied but still has targets."""
        if self.skip_invalid and run.is_on_device:
            raise UserError("A device environment does not mark invalid actions. Unset cope.skip_invalid.")
        architecture, chat = run.model.architecture, None if run.is_on_device else run.model.chat
        examples = [forecast_examples(group, self, chat, architecture.tags) for group in batch.played]
        if architecture.delta_net:
            examples = [[row for example in group for row in unbranched(example)] for group in examples]
        successes = np.array([sum(bool(each.success) and not each.error for each in group) for group in batch.played])
        if not successes.any() and any(episode.success is None for episode in itertools.chain(*batch.played)):
            logging.log_first_n(
                logging.WARNING,
                'CoPE learns from successes, which shaped rewards do not tell. Return info["success"].',
                1,
            )
        metrics = {"cope/successes_per_task": successes.mean(), "cope/groups_without_signal": np.mean(successes == 0)}
        has_examples = multihost.sum_replicas(sum(map(len, examples))) > 0
        return batch._replace(
            supervised=SupervisedLoss("cope/loss", self.weight, examples, micro_batches, target_losses),
            has_other_signal=batch.has_other_signal or has_examples,
            metrics=batch.metrics | metrics,
        )


class Branch(NamedTuple):
    fork: int  # How many tokens of the history it sees.
    tokens: np.ndarray  # [., C]
    targets: Sequence[int]
    sources: Sequence[int]  # For each target, which of the `tokens` predicts it.
    weight: float = 1.0  # Of each target.


class ForecastExample(NamedTuple):
    """One context of a success, with the predictions of its turns."""

    history: np.ndarray  # [U, C]
    branches: list[Branch]

    @property
    def sizes(self) -> tuple[int, int, int]:
        """(U, T, A)"""
        tokens = sum(len(branch.tokens) for branch in self.branches)
        return len(self.history), tokens, sum(len(branch.targets) for branch in self.branches)


def forecast_examples(
    group: Sequence[Trajectory], config: CoPEConfig, chat: Chat | None, tag: int
) -> list[ForecastExample]:
    """Weighted to average over the `group`'s successes. Without a `chat`, `tag` stands in for the instruction."""
    successes = [episode for episode in group if episode.success and not episode.error and not episode.foreign]
    alike = collections.defaultdict(list)  # A policy that has learnt a task repeats itself.
    for episode in successes:
        alike[episode.tokens.tobytes(), episode.tags.tobytes(), episode.invalid_turns].append(episode)
    examples = []
    for episode, *copies in alike.values():
        turns = split_turns(episode)
        if config.imitate:
            branches: Iterable[Branch | None] = map(_own_reply, turns)
        else:
            branches = _text_branches(episode, turns, config, chat) if chat else _device_branches(turns, config.k, tag)
        by_context, share = collections.defaultdict(list), (1 + len(copies)) / len(successes)
        for turn, branch in zip(turns, branches, strict=True):
            if branch:
                count = len(turns) * len(branch.targets) if config.reduction == "mean" else 1
                by_context[turn.start].append((turn, branch._replace(weight=share / count)))
        for pairs in by_context.values():
            history = pairs[-1][0].context[: max(branch.fork for _, branch in pairs)]
            examples.append(ForecastExample(history, [branch for _, branch in pairs]))
    return examples


def unbranched(example: ForecastExample) -> list[ForecastExample]:
    """A history for each branch, since a recurrent model cannot go back to a fork."""
    return [ForecastExample(example.history[: branch.fork], [branch]) for branch in example.branches]


def _own_reply(turn: Turn) -> Branch:
    tokens = np.full((len(turn.reply), turn.context.shape[1]), PAD)
    tokens[0], tokens[1:, 0] = turn.context[-1], turn.reply[:-1]
    return Branch(len(turn.context) - 1, tokens, turn.reply, range(len(tokens)))


def _device_branches(turns: Sequence[Turn], k: int, tag: int) -> Iterator[Branch]:
    """The observation's last token and the actions after it. Those lose their tags, which are of later observations."""
    actions = [turn.reply[0] for turn in turns]
    for index, turn in enumerate(turns):
        targets = actions[index : index + k + 1]
        tokens = np.full((len(targets), turn.context.shape[1] + 1), PAD)
        tokens[0, :-1], tokens[1:, 0], tokens[:, -1] = turn.context[-1], targets[:-1], tag
        yield Branch(len(turn.context) - 1, tokens, targets, range(len(targets)))


def _text_branches(
    episode: Trajectory, turns: Sequence[Turn], config: CoPEConfig, chat: Chat
) -> Iterator[Branch | None]:
    """Each turn's prompt with the instruction after its observation, and then the actions. None if none is left."""
    instruction = config.instruction.replace("{count}", str(config.k + 1))
    actions = [reply_format.action(reply) for reply in episode.replies]
    skipped = episode.invalid_turns if config.skip_invalid else ()
    for index, turn in enumerate(turns):
        ahead = [actions[later] for later in range(index, len(actions)) if later not in skipped][: config.k + 1]
        if not ahead:
            yield None
            continue
        context, observation = turn.context[:, 0].tolist(), episode.observations[index]
        if config.own_turn and chat.takes_two_user_turns:
            asked: Observation = (*as_messages(observation), {"role": "user", "content": instruction})
        else:
            asked = with_text(observation, after=instruction)
        if index and turns[index - 1].start == turn.start:
            earlier = context[: len(turns[index - 1].context) + len(turns[index - 1].reply)]
            prompt = earlier + chat.continuation(earlier[-1], asked, episode.system_prompt, "")
        else:
            prompt = chat.opening(asked, episode.system_prompt, "", episode.tools)
        shared = min(len(context), len(prompt) - 1)
        fork = int(np.cumprod(np.equal(context[:shared], prompt[:shared])).sum())
        tokens, sources = prompt[fork:], list[int]()
        for reply in map(chat.whole_reply, ahead if episode.tools else ["\n".join(filter(None, ahead))]):
            tokens += chat.continuation(tokens[-1], _NEXT, episode.system_prompt, "") if sources else []
            sources += range(len(tokens) - 1, len(tokens) - 1 + len(reply))
            tokens += reply
        yield Branch(fork, np.array(tokens[:-1])[:, None], [tokens[source + 1] for source in sources], sources)


def micro_batches(
    rows: Sequence[ForecastExample], tokens_at_once: int
) -> Iterator[tuple[logprobs.Sequences, np.ndarray]]:
    """This replica's part of each micro-batch, with the targets' weights [P, 1, A]. Shapes match across replicas.

    Successes differ widely in length, so each batch has a size of its own.
    """
    sizes = [(*(packing.bucket(size, 1) for size in row.sizes), row.branches[0].tokens.shape[1]) for row in rows]
    queues = multihost.gather_replicas(dict(sorted(enumerate(sizes), key=lambda pair: -sum(pair[1]))))
    while any(queues):
        largest = max((size for queue in queues for size in queue.values()), key=sum)
        room = mesh.local_shards() * max(tokens_at_once // (largest[0] + largest[1]), 1)
        taken = [[row for row, size in queue.items() if np.less_equal(size, largest).all()][:room] for queue in queues]
        yield _fill([rows[index] for index in taken[mesh.replica_index()]], room, *largest)
        for queue, indices in zip(queues, taken, strict=True):
            for index in indices:
                del queue[index]


def _fill(
    rows: Sequence[ForecastExample], count: int, history: int, tokens: int, targets: int, columns: int
) -> tuple[logprobs.Sequences, np.ndarray]:
    prefix, rest = (np.full((count, 1, length, columns), PAD, np.int32) for length in (history, tokens))
    forks, weights = np.zeros((count, 1, tokens, 2), np.int32), np.zeros((count, 1, targets), np.float32)
    sources, ids = np.zeros((2, count, 1, targets), np.int32)
    for index, row in enumerate(rows):
        prefix[index, 0, : len(row.history), : row.history.shape[1]] = row.history
        end = scored = 0
        for branch in row.branches:
            length, wanted = len(branch.tokens), len(branch.targets)
            span, its_targets = (index, 0, slice(end, end + length)), (index, 0, slice(scored, scored + wanted))
            rest[span], forks[span][:, 0], forks[span][:, 1] = branch.tokens, branch.fork, range(length)
            sources[its_targets], ids[its_targets] = np.add(end, branch.sources), branch.targets
            weights[its_targets], end, scored = branch.weight, end + length, scored + wanted
    return logprobs.Sequences(prefix, rest, sources, ids, sources, forks), weights  # type: ignore[arg-type]


def with_instruction_tag(architecture: Architecture, params: Params, columns: int) -> tuple[Architecture, Params]:
    """One more tag, whose vector is random, fixed and about as large as the sum of a token's `columns` others.

    A small policy cannot read a text instruction. A fixed tag gives it one without adding a parameter.
    """
    size = jax.lax.stop_gradient(jnp.sqrt(jnp.mean(jnp.square(params[_TOKENS])))) * math.sqrt(columns)
    vector = (size * np.random.RandomState(0).standard_normal((architecture.width, 1))).astype(params[_TOKENS].dtype)
    tags = jnp.concatenate([params[_TAGS], vector], axis=1) if architecture.tags else vector
    return dataclasses.replace(architecture, tags=architecture.tags + 1), params | {_TAGS: tags}


def target_losses(architecture: Architecture, params: Params, sequences: logprobs.Sequences, remat: bool) -> jax.Array:
    """[P, 1, A] cross-entropies."""
    if columns := sequences.rest.shape[-1] - 1:
        architecture, params = with_instruction_tag(architecture, params, columns)
    return -logprobs.plain_logprobs(architecture, params, sequences, remat)
