"""Properties of the parsers, the masks and the seed log, on generated inputs that are the same in every run."""

import contextlib
import csv
import io
import itertools
import json
import math
import tempfile
from pathlib import Path

import hypothesis
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import esopt
from esopt import seed_log, shaping
from esopt.experiments.configs.schema import as_dict, fields
from esopt.experiments.run import jsonl
from esopt.launch import command_flags
from esopt.launch.commands import COMMANDS
from esopt.models.decoder import PAD
from esopt.prompts.combee.playbook import Playbook
from esopt.prompts.trace2skill import distillation
from esopt.prompts.writer import Completion
from esopt.rl import trajectory
from esopt.rl.envs.data import extraction, files, mathematics
from esopt.rl.envs.skills import skill_files
from esopt.rl.envs.skills.skill_reads import Read
from esopt.rl.envs.text import sudoku, sudoku_files
from esopt.rl.envs.tools import tool_loop
from esopt.rl.envs.web import actions
from esopt.rl.policy_gradient import cope, packing, skillgate
from esopt.rl.policy_gradient.add_ons import CoPEConfig
from esopt.rl.rollout import instructions
from tests.support.scripted import play

CELLS = st.text('ab0/ ,;|\t\n"é€{[', min_size=1, max_size=8).map(str.strip).filter(bool)
SYNTAX = (
    "question",
    "answer",
    "puzzle",
    "Action:",
    '"name"',
    '"arguments"',
    "\\boxed{",
    "Answer:",
    "<think>",
    "</think>",
)
SOUP = st.lists(st.sampled_from([*SYNTAX, "click", "type", "set", "1" * 80, *'{}[]":,;\t\n 1\\\0é'])).map("".join)


@contextlib.contextmanager
def saved(content, name="tasks"):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(content)
        yield str(Path(folder, name))


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4),
    st.sampled_from([",", ";", "\t", "json", "jsonl"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_any_saved_tasks_are_read_back(pairs, form, encoding, newline):
    objects = [{"question": question, "answer": answer} for question, answer in pairs]
    if form.startswith("json"):
        text = (
            json.dumps(objects, indent=1, ensure_ascii=False) if form == "json" else "\n".join(map(json.dumps, objects))
        )
    else:
        csv.writer(table := io.StringIO(), delimiter=form, lineterminator="\n").writerows([objects[0], *pairs])
        text = table.getvalue()
    with saved(text.replace("\n", newline).encode(encoding)) as path:
        assert files.read_tasks(path, files.Columns()) == tuple(files.Task(q, (a,)) for q, a in pairs)


@given(st.sampled_from(["", "question,answer\n", "puzzle\n", '{"question": ']), SOUP)
def test_any_file_gives_tasks_or_a_message_that_names_it(start, text):
    for read in (lambda path: files.read_tasks(path, files.Columns()), sudoku_files.read_puzzles):
        with saved((start + text).encode()) as path:
            try:
                assert read(path)
            except esopt.UserError as error:
                assert path in str(error)


@given(SOUP)
def test_any_reply_parses_to_nothing_or_to_what_parses_the_same_again(reply):
    if action := actions.parse(reply):
        assert actions.parse(str(action))[:2] == action[:2]
    if move := sudoku.parse_move(reply):
        assert sudoku.parse_move("set {} {} {}".format(*move)) == move
    assert extraction.final_answer(f"<think>{reply.replace('</think>', '')}") is None
    assert mathematics.equal(extraction.final_answer(reply) or "", "7") == 0
    call = json.dumps({"name": "bash", "arguments": {"command": reply}}).replace("<", "\\u003c")
    assert tool_loop.parse_command(f"Action: {call}") == reply


def from_flags(**spelt):
    given = command_flags.parse("eval", COMMANDS["eval"], [f"--config.{name}={text}" for name, text in spelt.items()])
    return esopt.load_config("quickstart", given["overrides"])


@given(
    st.lists(st.text("ab<>|_+é", min_size=1, max_size=4), min_size=1, max_size=3, unique=True),
    st.sampled_from(["", " ", "\n "]),
)
def test_a_list_on_the_command_line_may_have_commas_or_be_json_with_any_spacing(items, gap):
    as_json = f"{gap}[{gap}{f',{gap}'.join(map(json.dumps, items))}{gap}]"
    for text in (f",{gap}".join(items), as_json):
        assert from_flags(**{"sweep.methods": text}).sweep.methods == tuple(items)


@given(st.lists(st.text("a \n", min_size=1, max_size=3), min_size=1, max_size=3))
def test_stop_tokens_keep_their_white_space(items):
    assert from_flags(**{"sampling.stop_tokens": ",".join(items)}).sampling.stop_tokens == tuple(items)


VALUES = st.sampled_from(["", "none", "-1", "0", "1", "0.5", "1e999", "nan", "true", "[1]", "{}", '["a", 1]']) | SOUP


@hypothesis.settings(max_examples=300)
@given(st.sampled_from([name for name, _, _ in fields(esopt.Config())]), VALUES)
def test_any_flag_gives_a_config_that_can_be_stored_or_a_message_that_names_its_group(name, text):
    try:
        config = from_flags(**{name: text})
    except esopt.UserError as error:
        assert f"config.{name.partition('.')[0]}" in str(error)
    else:
        assert esopt.load_config(esopt.Config(), json.loads(json.dumps(as_dict(config), allow_nan=False))) == config


MARKDOWN = ["\n", "\n", "- ", "1. ", "# ", "```", "---", "a", "b", " ", "<!--", " <!-- helpful=2 harmful=1 -->"]
MARKDOWN += ["name: ", "description: ", "role: ", "oracle", '"', "[", "ADD: ", "DELETE 1", "REPLACE 2: ", "delete 9"]
DOCUMENTS = st.lists(st.sampled_from(MARKDOWN), max_size=12).map("".join)


@given(DOCUMENTS, DOCUMENTS.filter(str.strip))
def test_a_playbook_survives_saving_and_no_lesson_can_forge_its_votes(document, lesson):
    book = Playbook.parse(document)
    assert Playbook.parse(book.document).bullets == book.bullets
    (added,) = Playbook.parse(Playbook(()).extended([lesson]).document).bullets
    assert (added.helpful, added.harmful) == (0, 0)
    assert not instructions.COUNTS.search(instructions.for_agent(book.document))


@given(DOCUMENTS, st.booleans())
def test_a_patch_changes_only_the_lines_that_it_names(reply, finished):
    skill = ["# Title", "- one", "- two"]
    patch = distillation.parse_patch(Completion(reply, finished, 0, 0), skill) or ""
    named = {int(line.split()[1].rstrip(":")) for line in patch.splitlines() if not line.startswith("ADD")}
    assert named <= {1, 2, 3} and (finished or not named)
    kept = [line for line in distillation.apply(patch, skill) if line in skill]
    assert kept == [line for number, line in enumerate(skill, 1) if number not in named]


@given(st.sampled_from(["", "---\n", "---\ndescription: d\n"]), DOCUMENTS)
def test_any_skill_file_gives_a_skill_or_a_message_that_names_it(start, text):
    with saved(f"{start}{text}\n---\nBody".encode(), "SKILL.md") as path:
        try:
            (skill,) = skill_files.read_library(str(Path(path).parent)).values()
        except esopt.UserError as error:
            assert path in str(error)
        else:
            assert skill.name and skill.description and skill.body.endswith("Body")


class Listed:
    def __init__(self, observations, context):
        self.left, self.context = list(observations), context

    def reset(self, *, seed):
        return self.left.pop(0), {}

    def step(self, reply):
        return (self.left.pop(0), 0, False, False, {}) if self.left else ("", 1, True, False, {})


MESSAGES = st.lists(st.sampled_from(["a", "b", "é", " ", "\n", "<|im_end|>"]), max_size=4).map("".join)


TURNS, CONTEXTS = (
    st.lists(st.tuples(MESSAGES, MESSAGES), min_size=1, max_size=4),
    st.sampled_from(["dialogue", "fresh"]),
)


def played(model, turns, context):
    observations, replies = zip(*turns, strict=True)
    return play(Listed(observations, context), model.chat, replies)


@given(TURNS, CONTEXTS)
def test_the_action_mask_marks_the_replies_and_nothing_else(model, turns, context):
    episode = played(model, turns, context)
    marked = [episode.tokens[episode.action_mask & (episode.turns == turn)].tolist() for turn in range(len(turns))]
    assert [model.chat.decode(ids) for ids in marked] == [reply for _, reply in turns]
    assert [list(turn.reply) for turn in trajectory.split_turns(episode)] == marked
    assert np.array_equal(episode.logprobs != 0, episode.action_mask)


@given(st.lists(TURNS, min_size=4, max_size=4), CONTEXTS, st.sampled_from([1, 100, 1000]))
def test_packing_scores_each_action_once_after_the_tokens_that_it_was_sampled_after(model, dialogues, context, tokens):
    episodes = [played(model, turns, context) for turns in dialogues]
    packed = packing.Packed([episodes[:2], episodes[2:]], 2, tokens, 2)
    scored = []
    for sequences, places in packed.micro_batches([0, 1]):
        for slab, row, target in np.argwhere(places >= 0):
            at, prefix = (slab, row, target), sequences.prefix[slab, 0, :, 0]
            read = [*prefix[prefix != PAD], *sequences.rest[slab, row, : sequences.sources[at] + 1, 0]]
            scored.append((divmod(places[at], packed.mask.shape[1]), [*read, sequences.targets[at]]))
    assert sorted(scored) == [
        ((index, number), episode.tokens[place - episode.positions[place] : place + 1].tolist())
        for index, episode in enumerate(episodes)
        for number, place in enumerate(np.flatnonzero(episode.action_mask))
    ]


@given(TURNS, CONTEXTS, st.integers(0, 3))
def test_no_prediction_of_cope_sees_the_reply_that_it_predicts(model, turns, context, k):
    episode = played(model, turns, context)
    forecast_examples = cope.forecast_examples([episode], CoPEConfig(weight=1, k=k, reduction="mean"), model.chat, 0)
    branches = [(preview, branch) for preview in forecast_examples for branch in preview.branches]
    for (preview, branch), turn in zip(branches, trajectory.split_turns(episode), strict=True):
        assert branch.fork <= len(turn.context)
        assert np.array_equal(preview.history[: branch.fork], turn.context[: branch.fork])
    assert math.isclose(sum(branch.weight * len(branch.targets) for _, branch in branches), 1)


READS = st.lists(st.tuples(st.sampled_from(["oracle", "misleading"]), st.integers(1, 2)), max_size=3)


@given(st.lists(READS, min_size=2, max_size=4), st.sampled_from(["episode_mean", "token_mean"]))
def test_skillgate_credits_no_token_twice_and_gives_both_channels_one_weight(group, reduction):
    reads = [
        [
            Read(role, range(5 * n, 5 * n + 4), range(5 * n + 1, 5 * n + 1 + size))
            for n, (role, size) in enumerate(calls)
        ]
        for calls in group
    ]
    mask = np.arange(16) < np.array([[5 * len(calls) + 1] for calls in group])
    channels = skillgate.channels([reads], mask, "first_oracle")
    outcome, selector = skillgate.weights(channels, np.ones((len(group), 1), bool), reduction)
    assert not (outcome * selector).any() and not (outcome + selector)[~mask].any()
    assert np.count_nonzero(outcome, axis=1).tolist() == [len(calls) + 1 for calls in group]
    assert not selector.any() or math.isclose(selector.sum(), outcome.sum())
    assert abs((channels.shares * channels.advantages).sum()) < 1e-9


REWARDS = st.lists(st.floats(-1e6, 1e6, width=32) | st.just(np.nan), min_size=4, max_size=4)


@given(
    st.lists(REWARDS.map(np.array).filter(lambda row: np.isfinite(row).any()), max_size=3),
    st.sampled_from(["zscore", "centered_rank", "centered"]),
)
def test_a_seed_log_keeps_the_weights_bit_for_bit_and_they_follow_the_rewards(model, generations, rule):
    weights = [shaping.member_weights(fitness, shaping.load(rule)) for fitness in generations]
    rows = [seed_log.header(model, 7, {"population": 4, "shaping": rule}, {"a": 0.1})]
    rows += [
        seed_log.record(step, 0.1, *pair, 0.03) for step, pair in enumerate(zip(generations, weights, strict=True))
    ]
    log = seed_log.SeedLog.parse(json.loads(json.dumps(rows, allow_nan=False)), "log")
    assert [row.tobytes() for row in log.weights] == [row.tobytes() for row in weights]
    for fitness, row in zip(generations, weights, strict=True):
        assert all(row[i] <= row[j] for i, j in itertools.permutations(range(4), 2) if fitness[i] <= fitness[j])


@hypothesis.settings(max_examples=300)
@given(st.floats(0, 1), st.none() | st.sampled_from(["", "x", '"', "\n", "[", "-", "9", "null"]))
def test_a_cut_seed_log_gives_its_whole_steps_and_a_damaged_one_no_traceback(model, share, damage):
    weights = [np.array([step + 0.5, -1.25]) for step in range(3)]
    rows = [seed_log.header(model, 7, {"population": 2}, {"a": 0.1}) | {"model": {"name": "m"}}]
    rows += [seed_log.record(step, 0.1, row, row, 0.03) for step, row in enumerate(weights)]
    text = "".join(json.dumps(row) + "\n" for row in rows)
    place = round(share * len(text))
    left = text[:place] + ("" if damage is None else damage + text[place + 1 :])
    whole = text[: place + 1].count("\n")
    with saved(left.encode()) as path:
        try:
            log = seed_log.SeedLog.parse(jsonl.read(Path(path)), path)
        except esopt.UserError as error:
            assert path in str(error) and (damage is not None or not whole)
        else:
            assert damage is not None or np.array_equal(log.weights, weights[: whole - 1])
