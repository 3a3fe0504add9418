"""Native tool calls: their formats, schemas, faults and limits."""

import asyncio
import contextlib
import functools
import json
import sqlite3
import threading
from typing import Literal

import pydantic
import pytest

import esopt
from esopt.core import user_code
from esopt.experiments.build import engines
from esopt.rl import trajectory
from esopt.rl.config import EnvConfig
from esopt.rl.envs import protocol
from esopt.rl.envs.skills.skill_files import Skill
from esopt.rl.envs.skills.with_skills import WithSkills
from esopt.rl.envs.tools import calls, tool, with_tools
from esopt.rl.policy_gradient import cope
from esopt.rl.policy_gradient.add_ons import CoPEConfig
from tests.support import runs, scripted

ADD, ECHO = '{"name": "add", "arguments": {"a": 1, "b": 2}}', '{"name": "echo", "arguments": {"text": "x\ny"}}'


def add(a: int, b: float = 0.5):
    """Adds two numbers.

    Args:
        a: The first.
    """
    return {"sum": a + b}


async def echo(text: str, times: int | None = None, case: Literal["upper", "same"] = "same"):
    await asyncio.sleep(0)
    return (text.upper() if case == "upper" else text) * (times or 1)


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def xml(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


class Asker:
    max_turns = 1
    tools = (add, echo)

    def reset(self, *, seed):
        return "Go.", {}

    def step(self, reply):
        return "", float(reply == "done"), True, False, {"length": len(reply)}


@pytest.fixture
def equip(stack):
    def equip(make=Asker, **settings):
        env = stack.enter_context(contextlib.closing(with_tools.factory(make, EnvConfig(**settings), None)()))
        env.reset(seed=0)
        return env

    return equip


def results(env, reply):
    return [message["content"] for message in env.step(reply)[0]]


@pytest.mark.parametrize(
    "reply",
    [
        f"Let me see.\n<tool_call>\n{ADD}\n</tool_call>\n<tool_call>\n{ECHO}\n</tool_call>",
        f"<think>{call('add', a=9)}</think>\n\n<tool_call>{ADD}<tool_call>{ECHO}",
        xml("add", a=1, b=2) + "\n" + xml("echo", text="x\ny"),
        f"<tool_call>\n{ADD}\n{ECHO}\n</tool_call>",
        f"<tool_call>[\n{ADD},\n{ECHO}\n]</tool_call>",
        f"{ADD}; {ECHO}".replace("arguments", "parameters"),
        f"[TOOL_CALLS] [{ADD}, {ECHO}]",
        '[TOOL_CALLS]add[CALL_ID]abcdefghi[ARGS]{"a": 1, "b": 2}[TOOL_CALLS]echo[ARGS]{"text": "x\\ny"}',
        '<tool_call>{"name": "add", "arguments": "{\\"a\\": 1, \\"b\\": \\"2\\"}"}</tool_call>'
        + call("echo", text="x\ny"),
    ],
    ids=[
        "Qwen",
        "unclosed",
        "Qwen3.5",
        "one tag",
        "SmolLM2",
        "Llama 3",
        "Mistral",
        "newer Mistral",
        "arguments as text",
    ],
)
def test_two_calls_in_each_familys_format(equip, reply):
    assert results(equip(), reply) == ['{"sum": 3.0}', "x\ny"]


@pytest.mark.parametrize(
    "reply", ["It is 3.", '{"name": "Bob", "age": 3}', f"<think>{call('add', a=1)}", "<tool_call>[]</tool_call>"]
)
def test_what_is_no_call_goes_to_the_environment(equip, reply):
    assert equip().step(reply)[4]["length"] == len(reply)


def test_an_argument_may_spell_the_tags():
    (parsed,) = calls.parse(call("echo", text="</tool_call><tool_call>"))
    assert parsed.arguments == {"text": "</tool_call><tool_call>"}


def test_untyped_arguments_follow_the_schema(equip):
    assert results(equip(), xml("echo", text="007", times=2) + xml("echo", text="[1]", times=None)) == ["007007", "[1]"]


def test_a_functions_schema():
    assert tool.make(add, None).schema == {
        "name": "add",
        "description": "Adds two numbers.",
        "parameters": {
            "type": "object",
            "properties": {
                "a": {"type": "integer", "description": "The first."},
                "b": {"default": 0.5, "type": "number"},
            },
            "required": ["a"],
        },
    }


class Point(pydantic.BaseModel):
    x: int


def test_a_partials_keywords_stay_hidden_and_its_own_and_models_go_in_and_out_as_json(equip):
    def note(point: "Point", label: "str | None" = "?", *, store, key) -> "NotImported":  # noqa: F821
        store.append((point.x, label, key))
        return point

    store = []
    env = equip(type("Noting", (Asker,), {"tools": [functools.partial(note, store=store, key="secret")]}))
    noted, refused = results(env, xml("note", point='{"x": 1}', label=None) + call("note", point={"x": 2}, key="mine"))
    assert (noted, store) == ('{"x": 1}', [(1, None, "secret")]) and "key: Unexpected" in refused
    assert "secret" not in json.dumps(env.reset(seed=0)[1][protocol.TOOLS])


def test_an_environment_keeps_its_thread_after_an_endless_loop_and_is_replaced_after_a_blocked_call(equip, stack):
    release, made = threading.Event(), []
    stack.callback(release.set)

    class Stuck(Asker):
        def __init__(self):
            self.tools, self.thread = [self.spin, self.block, self.is_at_home], threading.current_thread()
            made.append(self)

        def spin(self):
            while not release.is_set():
                pass

        def block(self):
            release.wait()

        def is_at_home(self):
            return threading.current_thread() is self.thread

    env = equip(Stuck, tool_timeout=0.3)
    answers = results(env, "".join(map(call, ["spin", "is_at_home", "block", "is_at_home"])))
    before = len(made)
    env.reset(seed=1)
    assert answers[1::2] == ["true", "false"] and results(env, call("is_at_home")) == ["true"] and len(made) > before


def test_each_fault_is_a_message_and_a_count_and_the_other_calls_go_on(equip, stack):
    release = threading.Event()
    stack.callback(release.set)

    class Faulty(Asker):
        def __init__(self):
            self.tools = [add, echo, self.divide, self.hang]

        def divide(self, by: int):
            return 1 / by

        def hang(self):
            release.wait()

    env = equip(Faulty, tool_timeout=0.3)
    faults = ['<tool_call>{"name": "add"</tool_call>', call("sub"), call("add", a="one", c=1), call("divide", by=0)]
    *errors, last = results(
        env, "".join([*faults, call("echo", text="a", case="lower"), call("hang"), call("add", a=1)])
    )
    expected = [
        "cannot be read",
        "no tool 'sub', only add, echo",
        "a: Input should be",
        "ZeroDivision",
        "case:",
        "in time",
    ]
    assert all(error.startswith("Error: ") and text in error for error, text in zip(errors, expected, strict=True))
    assert last == '{"sum": 1.5}'
    counts = {"calls": 7, "malformed": 3, "unknown": 1, "raised": 1, "timed_out": 1, "over_limit": 0}
    assert env.step("done")[1:] == (1, True, True, {"length": 4, "success": None, "tools": counts})


def test_a_turns_calls_stay_within_the_environments_timeout(equip):
    async def wait():
        await asyncio.sleep(1000)

    env = equip(type("Waiting", (Asker,), {"tools": [wait]}), timeout=0.3)
    assert ["in time" in text for text in results(env, 3 * call("wait"))] == [True, False, False]


def test_tools_share_the_thread_of_their_environment_and_schemas_go_to_call_tool(equip):
    class Database(Asker):
        tools = ({"type": "function", "function": {"name": "sql", "parameters": {"required": ["query"]}}},)

        def __init__(self):
            self.connection = sqlite3.connect(":memory:")
            self.close = self.connection.close

        def call_tool(self, name, arguments):
            return self.connection.execute(arguments["query"]).fetchall()

    answered, refused = results(equip(Database), call("sql", query="select 1") + call("sql"))
    assert answered == "[[1]]" and "query: Missing" in refused


@pytest.mark.parametrize(
    ("tools", "named", "message"),
    [
        ([{"name": "sql"}], (), "Nothing runs the tool sql"),
        ([{"title": "sql"}], (), "neither a function nor a JSON schema"),
        ([add], (f"{__file__}:add",), "same name"),
        ([lambda *numbers: 0], (), "numbers cannot be given by name"),
        ([], ("bash",), "Unknown tool 'bash'"),
    ],
)
def test_a_mistake_is_named(equip, tools, named, message):
    with pytest.raises(esopt.UserError, match=message):
        equip(type("Mine", (Asker,), {"tools": tools}), tools=named)


def test_tool_turns_come_on_top_of_the_environments_and_their_end_is_announced_and_counted(equip, model):
    episode = scripted.play(equip(tool_turns=2), model.chat, 3 * [call("add", a=1)])
    assert ["No more tools" in seen[0]["content"] for seen in episode.observations[1:3]] == [False, True]
    summary = trajectory.summarise([episode])
    assert (episode.outcome, summary["info/tools/calls"], summary["info/tools/over_limit"]) == ("terminated", 2, 1)


def test_a_template_without_tools_gets_them_in_the_system_prompt_and_cope_sees_them(equip, model, caplog):
    episode = scripted.play(equip(), model.chat, [call("echo", text="<|im_end|>"), "done"])
    text = model.chat.decode(episode.tokens.tolist(), keep_control=True)
    assert text.startswith("<|im_start|>system\nYou can call") and '"description": "Adds two numbers."' in text
    assert episode.tokens.tolist().count(1) == 5 and "<|im_start|>tool\n<|im_end|><|im_end|>" in text
    (example,) = cope.forecast_examples([episode], CoPEConfig(weight=1.0, k=1), model.chat, 0)
    assert model.chat.decode(example.history[: example.branches[0].fork, 0].tolist()).endswith("user\nGo.\n")


def test_a_fresh_prompt_shows_the_calls_so_far(equip):
    env = equip(type("Fresh", (Asker,), {"context": "fresh"}))
    assert results(env, call("echo", text="a")) == ["Go.", call("echo", text="a"), "a"]


def test_a_skill_is_read_by_a_native_call(equip, model):
    library = {"sums": Skill(name="sums", description="Helps.", role="oracle", body="Count.")}
    reading = call("read_skill", name="sums")
    episode = scripted.play(equip(lambda: WithSkills(Asker, library)), model.chat, [call("add", a=1) + reading, "done"])
    (read,), written = episode.reads, episode.tokens[episode.action_mask].tolist()
    assert "call read_skill" in episode.observations[0] and episode.observations[1][1]["content"].endswith("Count.")
    assert (read.role, model.chat.decode(written[read.name.start : read.name.stop])) == ("oracle", "sums")
    assert model.chat.decode(written[read.call.start : read.call.stop]) == reading and episode.success


def test_read_skill_can_be_the_only_tool(tmp_path):
    (tmp_path / "SKILL.md").write_text("---\nname: sums\ndescription: Helps.\n---\nCount.")
    config = esopt.load_config("quickstart", {"env.tools": "read_skill"})
    with pytest.raises(esopt.UserError, match="read_skill has no skills"):
        esopt.train(config, tmp_path / "run")
    with engines.open_env(esopt.load_config(config, {"env.skills": tmp_path}), "train") as pool:
        assert [each["function"]["name"] for each in pool.reset({0: 0})[0].tools] == ["read_skill"]
        (read,) = pool.step({0: call("read_skill", name="sums")})[0].observation
        assert read["content"].endswith("Count.")


@pytest.mark.parametrize(
    "changes", [{"env.name": "qa", "env.tools": "python,shell"}, {"env.args.native": True}], ids=str
)
@pytest.mark.needs("sandbox")
def test_the_sandboxed_tools_share_a_folder_for_one_episode(tmp_path, changes):
    (tmp_path / "sums").write_text("question,answer\n" + "".join(f"Say 42 ({n}),42\n" for n in range(5)))
    config = esopt.load_config("math", changes | {"env.train_file": tmp_path / "sums"})
    with engines.open_env(config, "train") as pool:
        assert [each["function"]["name"] for each in pool.reset({0: 0})[0].tools] == ["python", "shell"]
        reply = call("python", code="print(6 * 7, file=open('x', 'w'))") + call("shell", command="cat x")
        assert [turn["content"] for turn in pool.step({0: reply})[0].observation] == ["(no output)", "42"]
        assert pool.step({0: "Final answer: 42"})[0].reward == 1
        pool.reset({0: 1})
        assert "No such file" in pool.step({0: call("shell", command="cat x")})[0].observation[0]["content"]


def test_what_would_make_calls_useless_is_named(equip, caplog):
    equip(type("Brief", (Asker,), {"reply_prefix": "My guess:"}))
    assert "no way to call a tool" in caplog.text
    with pytest.raises(esopt.UserError, match=r"env\.args\.native=true"):
        esopt.evaluate(esopt.load_config("math", {"env.tools": "python"}))


def test_a_run_with_tools_from_its_config(model_folder, tmp_path):
    config = runs.config(model_folder, env__tools=f"{__file__}:add", steps=1, rollout__max_context=1024)
    last = esopt.train(config, tmp_path)
    assert last["train/info/tools/calls"] == last["eval/info/tools/malformed"] == last["eval/truncations"] == 0


def test_the_calculator_of_the_examples_computes_and_runs_nothing():
    calculate = user_code.load(f"{runs.ROOT}/examples/calculator.py:calculate")
    assert calculate(" (3 + 4) * -2.5 / 7") == "-2.5" and calculate("0.1 + 0.2") == "0.3"
    for text in ("9 ** 9", "print(1)", "'a' * 3"):
        with pytest.raises(ValueError, match="only numbers"):
            calculate(text)
