import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from esopt.core import target
from esopt.models.config import SamplingConfig
from esopt.models.decoder import Weights
from esopt.models.sampler import buckets, decode_loop, stopping
from esopt.models.sampler.scheduler import Batch, Sampler
from tests.support import tiny

KEYS = jax.random.split(jax.random.key(0), 4)
RNG = np.random.default_rng(0)
PREFIX = RNG.integers(272, size=40).tolist()


def make_batch(model, stop_ids=(), max_context=512, longest=6, **settings):
    config, table = (
        SamplingConfig(max_new_tokens=longest, **settings),
        jnp.asarray(stopping.stop_table(272, stop_ids)),
    )
    return Batch(Sampler(model.architecture, config, table, max_context), Weights(model.weights.load()), (2, 2))


def slow_greedy(model, context, stop_ids=(), longest=6, presence_penalty=0.0, repetition_penalty=1.0):
    reply, params = [], dict(model.weights)
    while len(reply) < longest and not set(reply) & set(stop_ids):
        logits = tiny.slow_logits(model.architecture, params, context + reply)[-1]
        for token in set(context + reply):
            logits[token] *= 1 / repetition_penalty if logits[token] > 0 else repetition_penalty
        logits[list(set(reply))] -= presence_penalty
        reply.append(int(logits.argmax()))
    return reply


@pytest.fixture
def tokens_read(monkeypatch):
    counts, prefill = [], decode_loop.prefill

    def counting(architecture, weights, chunks, states):
        counts.append((chunks.tokens >= 0).sum())
        return prefill(architecture, weights, chunks, states)

    monkeypatch.setattr(decode_loop, "prefill", counting)
    return counts


@pytest.mark.parametrize(
    ("name", "penalties"),
    [("model", {}), ("model", {"presence_penalty": 1.5, "repetition_penalty": 1.3}), ("hybrid", {})],
)
def test_turns_on_a_kept_and_growing_cache_match_recomputing_everything(request, name, penalties):
    model, stop_ids = request.getfixturevalue(name), range(0, 272, 4)
    batch = make_batch(model, stop_ids, **penalties)
    contexts, lengths = dict.fromkeys(np.ndindex(2, 2), PREFIX), set()
    for turn in range(3):
        contexts = {row: ids + RNG.integers(272, size=RNG.integers(30, 50)).tolist() for row, ids in contexts.items()}
        for row, reply in batch.reply(contexts, KEYS).items():
            assert reply.tokens == slow_greedy(model, contexts[row], stop_ids, **penalties)
            assert reply.stopped == (reply.tokens[-1] in stop_ids)
            contexts[row] = contexts[row] + reply.tokens
            lengths.add(len(reply.tokens))
        del contexts[0 if turn < 2 else 1, turn % 2]
    assert len(lengths) > 2 and max(map(len, contexts.values())) > 128


@pytest.mark.parametrize("way", ["fused", "in_bursts"])
def test_an_accelerators_ways_of_writing_match_recomputing_everything(each_model, monkeypatch, way):
    architecture = dataclasses.replace(each_model.architecture, attention="fused" if way == "fused" else "plain")
    monkeypatch.setattr(
        buckets, "CPU", buckets.Sizes(buckets.Block(4, 8), buckets.Block(2, 4), fewest_decoding=2, span=64)
    )
    monkeypatch.setattr(buckets, "ACCELERATOR", buckets.CPU)
    stop_ids, rng = range(0, 272, 6), np.random.default_rng(0)
    sampler = Sampler(architecture, SamplingConfig(max_new_tokens=10), stopping.stop_table(272, stop_ids), 120)
    contexts = {row: PREFIX + rng.integers(272, size=rng.integers(1, 30)).tolist() for row in np.ndindex(2, 2)}
    with target.compiling_for(target.current() if way == "fused" else target.Target("gpu", 9)):
        batch = Batch(sampler, Weights(each_model.weights.load()), (2, 2))
        for _ in range(3):
            for row, reply in batch.reply(contexts, KEYS).items():
                assert reply.tokens == slow_greedy(each_model, contexts[row], stop_ids, 10)
                contexts[row] = [*contexts[row], *reply.tokens, 5, 6, 7]


def test_a_dialogue_reads_each_token_once(each_model, tokens_read):
    batch, contexts = make_batch(each_model), {row: [*PREFIX, 10 + row[1], 5, 6] for row in np.ndindex(2, 2)}
    replies = batch.reply(contexts, KEYS)
    assert sum(tokens_read) == 2 * 40 + 4 * 2
    tokens_read.clear()
    batch.reply({row: ids + replies[row].tokens + [7, 8, 9] for row, ids in contexts.items()}, KEYS)
    assert sum(tokens_read) == 4 * 3


def test_fresh_prompts_read_only_what_their_member_has_not_read(model, tokens_read):
    batch = make_batch(model)
    for turn, (shared, expected) in enumerate([(40, 2 * 40 + 4), (40, 4), (20, 4), (40, 2 * 20 + 4), (0, 4)]):
        tokens_read.clear()
        contexts = {row: [*PREFIX[:shared], 10 * turn + row[1], 3] for row in np.ndindex(2, 2)}
        for row, reply in batch.reply(contexts, KEYS).items():
            assert reply.tokens == slow_greedy(model, contexts[row])
        assert sum(tokens_read) == expected


def test_a_recurrent_model_reads_a_fresh_prompt_from_its_start_once_for_each_member(hybrid, tokens_read):
    batch = make_batch(hybrid)
    for turn, (shared, expected) in enumerate([(40, 2 * 40 + 4), (40, 2 * 40 + 4), (0, 4)]):
        tokens_read.clear()
        contexts = {row: [*PREFIX[:shared], 10 * turn + row[1], 3] for row in np.ndindex(2, 2)}
        for row, reply in batch.reply(contexts, KEYS).items():
            assert reply.tokens == slow_greedy(hybrid, contexts[row])
        assert sum(tokens_read) == expected
    assert batch.reply({(1, 0): [5]}, KEYS)[1, 0].tokens == slow_greedy(hybrid, [5])


def test_a_recurrent_model_writes_in_fewer_slots_than_rows(hybrid):
    sampler = Sampler(hybrid.architecture, SamplingConfig(max_new_tokens=12), stopping.stop_table(272, ()), 512)
    contexts = {(0, row): [*PREFIX[: row + 1], row] for row in (1, 6, 15)}
    batch = Batch(sampler, Weights(hybrid.weights.load()), (1, 16))
    replies = batch.reply(contexts, jax.random.split(KEYS[0], 16))
    assert {row: reply.tokens for row, reply in replies.items()} == {
        row: slow_greedy(hybrid, context, longest=12) for row, context in contexts.items()
    }


def test_the_rollouts_of_a_task_read_its_prompt_once(model, tokens_read):
    sampler = Sampler(model.architecture, SamplingConfig(max_new_tokens=6), stopping.stop_table(272, ()), 512)
    contexts = {(0, row): [*PREFIX[:10], row % 2, *PREFIX] for row in range(4)}
    for row, reply in Batch(sampler, Weights(model.weights.load()), (1, 4)).reply(contexts, KEYS).items():
        assert reply.tokens == slow_greedy(model, contexts[row])
    assert sum(tokens_read) == 10 + 2 * 40


def test_the_longest_replies_go_on_while_the_others_take_their_next_turn(model):
    stop_ids, penalties = range(0, 272, 8), {"presence_penalty": 1.5, "repetition_penalty": 1.3}
    batch, rng, calls = make_batch(model, stop_ids, longest=20, **penalties), np.random.default_rng(1), []
    contexts = {row: rng.integers(272, size=9).tolist() for row in np.ndindex(2, 2)}
    for _ in range(4):
        replies = batch.reply(contexts, KEYS)
        calls.append(len(replies))
        for row, reply in replies.items():
            assert reply.tokens == slow_greedy(model, contexts[row], stop_ids, 20, **penalties)
            contexts[row] = [*contexts[row], *reply.tokens, 5]
    assert min(calls) == 3


def test_a_reply_ends_at_the_context_limit(model):
    replies = make_batch(model, max_context=42).reply({(0, 0): PREFIX, (1, 1): PREFIX[:1]}, KEYS)
    assert replies[0, 0].tokens == slow_greedy(model, PREFIX)[:2]
    assert replies[1, 1].tokens == slow_greedy(model, PREFIX[:1])
    assert not replies[0, 0].stopped
