"""Settings of the environment, its browsers, the rollout engine and the collapse diagnostics."""

import dataclasses
import re
from typing import Any

from esopt.core.errors import UserError, did_you_mean
from esopt.core.options import Options, option

# The built-in environments that read a group of settings for their tool, and those that read files of questions.
TOOL_OF = {"math": "sandbox", "docvqa": "sandbox", "miniwob": "web", "webarena": "web", "reasoning_gym": "limits"}
WITH_QUESTIONS = ("qa", "math", "docvqa")
SANDBOX_TOOLS = ("python", "shell")

_OF_ONE_ENVIRONMENT: dict[str, Any] = {"args": {}, "eval_args": {}, "train_file": None, "eval_file": None}
_WEIGHT = r"(?:(-?(?:\d+\.?\d*|\.\d+)(?:e-?\d{1,2})?)\s*\*\s*)?"
# A path may have commas, so a term ends only after a built-in's or a function's name.
_TERM = re.compile(rf"\s*{_WEIGHT}(exact|math|anls_ascii|anls|.+?:\w+|.+)\s*(?:,|\Z)", re.IGNORECASE)


def checker_terms(checker: str) -> list[tuple[float, str]]:
    """The weight and the name of each term of `env.checker`."""
    return [(float(weight or 1), name) for weight, name in _TERM.findall(checker)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnvConfig(Options):
    name: str = option(
        "running_total", "A built-in environment, path/to/file.py:Factory or module:Factory.", takes_code=True
    )
    horizon: int | None = option(None, "Task length, passed as Factory(horizon=...).", at_least=0)
    max_turns: int | None = option(None, "Turns before truncation. Unset: the environment's, else 50.", at_least=1)
    train_file: str | None = option(
        None, "Training tasks: a file, a folder or a pattern. Passed as Factory(task_file=...)."
    )
    eval_file: str | None = option(None, "Evaluation tasks, passed in the same way.")
    question_column: str | None = option(None, "The column of the questions. Unset: question, prompt or problem.")
    answer_column: str | None = option(None, "The column of the answers. Unset: answer, answers or target.")
    context_column: str | None = option(None, "The column of a passage to read. Unset: the usual names. - for none.")
    choices_column: str | None = option(None, "The column of the options. Unset: the usual names. - for none.")
    checker: str | None = option(
        None,
        "exact, math, anls, anls_ascii or FILE.py:function, or a weighted list such as math,0.1*my.py:format. Unset: "
        "the environment's.",
        takes_code=True,
    )
    tools: tuple[str, ...] = option(
        (),
        "Tools for a text environment's agent: python, shell (both sandboxed), read_skill or FILE.py:function.",
        takes_code=True,
    )
    tool_turns: int = option(20, "Turns with tool calls that an episode may take beyond max_turns.", at_least=1)
    tool_timeout: float = option(60.0, "Seconds until the model is told that a tool hangs.", above=0, resumable=True)
    skills: str | None = option(None, "A folder of NAME/SKILL.md files, which a text environment's agent may read.")
    prompt_file: str | None = option(
        None, "Markdown, such as a playbook, for the agent's system prompt. A prompt learner starts from it."
    )
    args: dict[str, Any] = option({}, "Further keyword arguments of the factory, as JSON.")
    eval_args: dict[str, Any] = option({}, "Keyword arguments that differ in evaluation.")
    mix: dict[str, Any] = option(
        {}, 'Several environments, each with a weight and its own env fields: {"a": {"name": "sudoku", "weight": 2}}.'
    )
    eval_sets: dict[str, Any] = option(
        {}, 'Further evaluations, each with its own env fields and eval_tasks: {"long": {"horizon": 6}}.'
    )
    on_error: str = option(
        "raise",
        "What to do with an episode that raises, hangs or has no finite reward.",
        choices=("raise", "exclude"),
        resumable=True,
    )
    timeout: float = option(120.0, "Seconds that one call to the environment may take.", above=0, resumable=True)
    start_timeout: float = option(1800.0, "Seconds that making an instance may take.", above=0, resumable=True)
    workers: int = option(64, "Environments that may step at the same time.", at_least=1, resumable=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.parts, self.sets

    @property
    def needs_sandbox(self) -> bool:
        return TOOL_OF.get(self.name.lower()) == "sandbox" or any(name in SANDBOX_TOOLS for name in self.tools)

    @property
    def parts(self) -> dict[str, "EnvConfig"]:
        """The environments of the mix, by name."""
        return {name: self._part("mix", name, "weight") for name in sorted(self.mix, key=str)}

    @property
    def sets(self) -> dict[str, "EnvConfig"]:
        """The environments of `eval_sets`, by name."""
        return {name: self._part("eval_sets", name, "eval_tasks") for name in sorted(self.eval_sets, key=str)}

    @property
    def title(self) -> str:
        return f"the mix of {', '.join(self.mix)}" if self.mix else self.name

    @property
    def weights(self) -> dict[str, float]:
        return {name: given.get("weight", 1) for name, given in self.mix.items()}

    @property
    def by_prefix(self) -> dict[str, "EnvConfig"]:
        """Each environment that a run plays, by the prefix of its fields."""
        return {f"env.mix.{name}": part for name, part in self.parts.items()} or {"env": self}

    @property
    def with_sets(self) -> dict[str, "EnvConfig"]:
        """`by_prefix`, and the environments that are only evaluated."""
        return self.by_prefix | {f"env.eval_sets.{name}": each for name, each in self.sets.items()}

    def passes_on(self, field: str, given: dict[str, Any]) -> bool:
        """Whether a part of the mix or an evaluation set, with the `given` fields, inherits the `field`."""
        is_another = str(given.get("name", self.name)).lower() != self.name.lower()
        return field not in given and not (is_another and field in _OF_ONE_ENVIRONMENT)

    def _part(self, group: str, name: str, size: str) -> "EnvConfig":
        """The entry `name` of the field `group`. Beside env fields, it may have a number under the key `size`."""
        given = getattr(self, group)[name]
        if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name) and isinstance(given, dict)):
            raise UserError(
                f'{group} must map plain names to fields, as in {{"a": {{"{size}": 2}}}}; not so for {name!r}.'
            )
        known = {size, *(field.name for field in dataclasses.fields(self))} - {"mix", "eval_sets", "prompt_file"}
        if unknown := sorted(map(str, given.keys() - known)):
            hint = did_you_mean(unknown[0], known)
            raise UserError(f"{group}.{name} has {unknown[0]!r}, which is not an env field that a part can set.{hint}")
        own, kinds = dict(given), (int, float) if size == "weight" else (int,)
        if type(number := own.pop(size, 1)) not in kinds or not 0 < number < 1e30:
            raise UserError(f"{group}.{name}.{size} must be a number above 0, not {number!r}.")
        own = {field: unset for field, unset in _OF_ONE_ENVIRONMENT.items() if not self.passes_on(field, given)} | own
        try:
            return dataclasses.replace(self, mix={}, eval_sets={}, **own)
        except UserError as error:
            raise UserError(f"{group}.{name}.{error}") from error


@dataclasses.dataclass(frozen=True, kw_only=True)
class WebConfig(Options):
    hosts: tuple[str, ...] = option((), "The only hosts that webarena's browsers may visit, each as HOST or HOST:PORT.")
    chromium: str | None = option(None, "The browser's program. Unset: the one on PATH.", resumable=True)
    judge: str | None = option(
        None, "The model that judges WebArena's free answers, at OpenAI or OPENAI_BASE_URL.", resumable=True
    )
    browsers: int = option(2, "Browsers, each of which serves one episode at a time.", at_least=1, resumable=True)
    seconds: float = option(30.0, "Time that a page may take to load.", above=0, at_most=3600, resumable=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for host in self.hosts:
            if not re.fullmatch(r"(\w[\w.-]*|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?", host):
                raise UserError(f"hosts must each be HOST or HOST:PORT, as in localhost:7770; not {host!r}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CollapseConfig(Options):
    every: int | None = option(
        None, "Steps between measurements; 0 is off. Unset: 5 with an snr filter, else 0.", at_least=0, resumable=True
    )
    tasks: int = option(8, "Tasks played for each measurement.", at_least=2, at_most=1024, resumable=True)
    samples: int = option(
        64, "Episodes in each. Scoring them costs the square of this.", at_least=2, at_most=1024, resumable=True
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RolloutConfig(Options):
    max_context: int | None = option(None, "Tokens before truncation. Unset: the model's own limit.", at_least=2)
    chunk_size: int | None = option(
        None, "Episodes on a population shard at once. Unset: as many as fit.", at_least=1, resumable=True
    )
