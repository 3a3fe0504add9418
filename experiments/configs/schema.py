"""The config of a run."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from esopt.config import ESConfig
from esopt.core.errors import UserError
from esopt.core.options import Options, option
from esopt.experiments.configs.presets.preset import GRADIENTS
from esopt.experiments.sweep.config import SweepConfig
from esopt.models.config import SMALL, LoRAConfig, MeshConfig, ModelConfig, SamplingConfig, SmallConfig
from esopt.prompts.config import CombeeConfig, EoHConfig, Trace2SkillConfig, WriterConfig
from esopt.rl.config import TOOL_OF, WITH_QUESTIONS, CollapseConfig, EnvConfig, RolloutConfig, WebConfig, checker_terms
from esopt.rl.envs.tools.sandbox import SandboxConfig
from esopt.rl.policy_gradient.add_ons import ADD_ONS, CoPEConfig, SkillGateConfig, SNRConfig
from esopt.rl.policy_gradient.config import GRPOConfig, PPOConfig, SFTConfig

PROMPT_LEARNERS = ("combee", "trace2skill", "eoh")
# The built-in algorithms. Each reads one group of fields, and a function of that name in `build/` makes it.
GROUP_OF = {"es": "es", "grpo": "grpo", "dr_grpo": "grpo", "dapo": "grpo", "ppo": "ppo", "sft": "sft"}
GROUP_OF |= {name: name for name in PROMPT_LEARNERS}
# The fields that decide what an evaluation measures. It borrows the last two from training.
EVALUATION: tuple[str, ...] = ("model.", "env.", "eval_sampling.", "eval_tasks", "eval_split", "rollout.max_context")
EVALUATION += ("sampling.max_new_tokens", "sampling.stop_tokens")
WITH_LORA = (*GRADIENTS, "sft")
VALIDATION = "validation"  # The evaluation set by which keep_best chooses.
_MAY_ADD_ES = ("trace2skill", "eoh")  # Each has a field `es` that turns it on.
_NOT_FOR_EOH = {"sampling", "eval_sampling", "rollout", "tasks_per_step", "es.population"}
_SENT_TO_ENDPOINTS = ("temperature", "top_p", "max_new_tokens")
_UNITS = ("episodes", "tokens", "seconds")


@dataclasses.dataclass(frozen=True, kw_only=True)
class BudgetConfig(Options):
    amount: float | None = option(None, "Ends the run before `steps` once another step would exceed this.", above=0)
    unit: str = option("episodes", "Only generated tokens count, and compile time does not.", choices=_UNITS)
    evaluations: int = option(0, "Also evaluate this many times, evenly spaced over the budget.", at_least=0)
    target_reward: float | None = option(None, "Ends the run at the first evaluation with this reward.")


class Defaults(NamedTuple):
    """The values of all fields that a command does not set. Plain data by dotted name, so that a run can store it."""

    preset: str | None
    algorithm: str  # Unless the user names one.
    fields: dict[str, Any]  # The defaults of `Config`.
    settings: dict[str, Any]  # The preset's settings.
    policy_gradients: dict[str, Any]  # The preset's changes for GRPO and PPO.
    variants: dict[str, dict[str, Any]]  # As in `catalog.VARIANTS`.

    def over_fields(self, algorithm: str, is_policy_gradient: bool = False) -> dict[str, Any]:
        """What the preset and the algorithm change in `fields`. The flag is for the user's own algorithm."""
        variant = self.variants.get(algorithm, {})
        if not (is_policy_gradient or GROUP_OF.get(algorithm) in GRADIENTS):
            return variant | self.settings
        return self.variants.get("policy_gradients", {}) | self.settings | self.policy_gradients | variant


class Origin(NamedTuple):
    """How a config was made, so that it can be made again with other defaults, such as another algorithm's."""

    algorithm: str = "es"  # Whose defaults it holds.
    chosen: frozenset[str] = frozenset()  # The fields that the user has set.
    run: str | None = None  # The `config.json` that it came from. Such a file does not tell choices from defaults.
    defaults: Defaults | None = None  # None means the current defaults, without a preset.
    is_policy_gradient: bool = False  # Whether it holds the preset's settings for policy gradients.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(Options):
    """The settings of a run, as a frozen dataclass. Make one with `load_config`."""

    algorithm: str = option(
        "es",
        "The training method, which brings its own defaults. Your own is FILE.py:Factory.",
        choices=tuple(GROUP_OF),
        takes_code=True,
    )
    algorithm_args: dict[str, Any] = option({}, "Keyword arguments of your own algorithm's factory, as JSON.")
    seed: int = option(0, "Fixes the noise, the training tasks and the sampling.", at_least=0, at_most=2**31 - 1)
    steps: int = option(100, "Updates; for ES, generations. Raise it to extend a run.", at_least=0)
    tasks_per_step: int = option(
        1,
        "Tasks that each member of ES plays in a step. For policy gradients and Combee, the step's tasks. It is 4 by "
        "default for those, for Trace2Skill, and if all members share their tasks. For SFT, dialogues.",
        at_least=1,
    )
    eval_tasks: int | None = option(
        None,
        "Tasks in an evaluation. Unset: all of env.eval_file, up to 1,000 of another task list, or 64 generated ones.",
        at_least=1,
        at_most=10**6,
    )
    eval_split: str = option(
        "eval",
        "Tune on validation, which draws training tasks from other seeds. Collect episodes for SFT on train.",
        choices=("eval", "validation", "train"),
    )
    eval_every: int = option(10, "Steps between evaluations; 0 is first and last only.", at_least=0, resumable=True)
    checkpoint_every: int = option(10, "Steps between checkpoints; 0 is last only.", at_least=0, resumable=True)
    keep_checkpoints: int = option(2, "How many of the newest checkpoints stay.", at_least=1, resumable=True)
    keep_best: bool = option(
        False, "Also evaluate on validation tasks, and keep the checkpoint with the highest reward on those."
    )
    trackers: tuple[str, ...] = option(
        (), "Each gets every step's metrics: wandb, or FILE.py:function.", resumable=True, takes_code=True
    )
    transcripts: int = option(16, "Episodes saved from each evaluation.", at_least=0, resumable=True)
    traces: int = option(8, "Training episodes saved from each step, for Trace2Skill.", at_least=0, resumable=True)
    budget: BudgetConfig = dataclasses.field(default_factory=BudgetConfig)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    mesh: MeshConfig = dataclasses.field(default_factory=MeshConfig)
    small: SmallConfig = dataclasses.field(default_factory=SmallConfig)
    env: EnvConfig = dataclasses.field(default_factory=EnvConfig)
    rollout: RolloutConfig = dataclasses.field(default_factory=RolloutConfig)
    sampling: SamplingConfig = dataclasses.field(default_factory=SamplingConfig)
    eval_sampling: SamplingConfig = dataclasses.field(default_factory=SamplingConfig)
    es: ESConfig = dataclasses.field(default_factory=ESConfig)
    grpo: GRPOConfig = dataclasses.field(default_factory=GRPOConfig)
    ppo: PPOConfig = dataclasses.field(default_factory=PPOConfig)
    sft: SFTConfig = dataclasses.field(default_factory=SFTConfig)
    lora: LoRAConfig = dataclasses.field(default_factory=LoRAConfig)
    cope: CoPEConfig = dataclasses.field(default_factory=CoPEConfig)
    skillgate: SkillGateConfig = dataclasses.field(default_factory=SkillGateConfig)
    snr: SNRConfig = dataclasses.field(default_factory=SNRConfig)
    collapse: CollapseConfig = dataclasses.field(default_factory=CollapseConfig)
    writer: WriterConfig = dataclasses.field(default_factory=WriterConfig)
    combee: CombeeConfig = dataclasses.field(default_factory=CombeeConfig)
    trace2skill: Trace2SkillConfig = dataclasses.field(default_factory=Trace2SkillConfig)
    eoh: EoHConfig = dataclasses.field(default_factory=EoHConfig)
    sandbox: SandboxConfig = dataclasses.field(default_factory=SandboxConfig)
    web: WebConfig = dataclasses.field(default_factory=WebConfig)
    sweep: SweepConfig = dataclasses.field(default_factory=SweepConfig)
    _origin: Origin = dataclasses.field(default=Origin(), compare=False, repr=False)


def uses_es(config: Config) -> bool:
    if config.algorithm in _MAY_ADD_ES:
        return getattr(config, config.algorithm).es
    return config.algorithm == "es"


def es_settings(config: Config) -> ESConfig | None:
    if not uses_es(config):
        return None
    return dataclasses.replace(config.es, population=config.eoh.mutants) if config.algorithm == "eoh" else config.es


def needs_model(config: Config) -> bool:
    """False if an endpoint does all the generating."""
    is_remote = config.writer.plays or (config.algorithm == "eoh" and config.writer.url is not None)
    return config.algorithm not in PROMPT_LEARNERS or not is_remote


def parts(config: Config) -> dict[str, Config]:
    """For each environment of env.mix, by name, the config of a run that plays it alone."""
    return {name: dataclasses.replace(config, env=env) for name, env in config.env.parts.items()}


def eval_sets(config: Config) -> dict[str, Config]:
    """For each of env.eval_sets, by name, the config of a run that is evaluated on it."""
    configs = {}
    for name, env in config.env.sets.items():
        given = config.env.eval_sets[name]
        # Without a file of its own, validation would get the held-out tasks.
        split = VALIDATION if name == VALIDATION and not given.get("eval_file") else "eval"
        count = given.get("eval_tasks", config.eval_tasks)
        configs[name] = dataclasses.replace(config, env=env, eval_split=split, eval_tasks=count)
    return configs


def _env_field(config: Config, prefix: str, name: str) -> str:
    """The field from which the environment with that `prefix` has its setting `name`."""
    _, *path = prefix.split(".")
    is_inherited = bool(path) and config.env.passes_on(name, getattr(config.env, path[0])[path[1]])
    return f"{'env' if is_inherited else prefix}.{name}"


def env_files(config: Config) -> dict[str, str | None]:
    """The paths of the tasks, skills and prompt of all environments, by field."""
    return {
        _env_field(config, prefix, name): getattr(env, name)
        for prefix, env in config.env.with_sets.items()
        for name in ("train_file", "eval_file", "skills", "prompt_file")
    }


def named_files(config: Config) -> list[tuple[str, str]]:
    """(field, path) of the files and folders that a run reads, other than its model and its code."""
    settings = run_settings(config)
    paths = env_files(config) | {"trace2skill.source": settings.get("trace2skill.source")}
    named = [(name, path) for name, path in paths.items() if path and "://" not in path]
    return named + [("eoh.programs", path) for path in config.eoh.program_files if "eoh.programs" in settings]


def named_code(config: Config) -> list[tuple[str, str]]:
    """(field, address) of the user's own code that a run reads."""
    named = [(name, value) for name, field, value in fields(config) if field.metadata["takes_code"]]
    named = [pair for pair in named if not (pair[0].startswith(("env.", "trackers")) or why_ignored(config, pair[0]))]
    named += [("trackers", tracker) for tracker in config.trackers]
    for prefix, env in config.env.with_sets.items():
        checkers = checker_terms(env.checker or "") if env.name.lower() in WITH_QUESTIONS else []
        own = [("name", env.name), *(("tools", tool) for tool in env.tools), *(("checker", to) for _, to in checkers)]
        named += [(_env_field(config, prefix, name), address) for name, address in own]
    return [(name, value) for name, value in dict.fromkeys(named) if ":" in (value or "")]


def named_code_files(config: Config) -> list[tuple[str, str, str]]:
    """(field, path, name in that file) of the `named_code` that is in a file rather than a module."""
    split = ((field, address.rpartition(":")) for field, address in named_code(config))
    return [(field, source, name) for field, (source, _, name) in split if source.endswith(".py")]


def collapse_every(config: Config) -> int:
    if config.algorithm in (*PROMPT_LEARNERS, "sft"):
        return 0
    return 5 * bool(config.snr.switches) if config.collapse.every is None else config.collapse.every


def fields(config: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field, Any]]:
    """(dotted name, field, value) of every setting."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            yield from fields(value, f"{prefix}{field.name}.")
        elif not field.name.startswith("_"):
            yield prefix + field.name, field, value


def why_ignored(config: Config, name: str) -> str | None:
    """Why a run of `config` does not read the field `name`; None if it does."""
    group, _, field = name.rpartition(".")
    algorithm, is_learner = config.algorithm, config.algorithm in PROMPT_LEARNERS
    is_built_in = algorithm in GROUP_OF
    # Nothing tells which of these groups the user's own algorithm reads.
    read = {GROUP_OF[algorithm], "es"} if is_built_in else {"es", "grpo", "ppo", "algorithm_args"}
    unread = {*GROUP_OF.values(), "algorithm_args", "collapse" if is_learner else "writer"} - read
    unread |= _NOT_FOR_EOH if algorithm == "eoh" else set()
    unread |= {"collapse", "traces"} if algorithm == "sft" else set()
    unread |= {"lora"} if is_built_in and GROUP_OF[algorithm] not in WITH_LORA else set()
    if unread & {group, name}:
        return f"the algorithm is {algorithm}"
    envs = config.env.with_sets.values()
    names = {env.name.lower() for env in envs}
    tools = set(map(TOOL_OF.get, names))
    has_sandbox = algorithm == "eoh" or "limits" in tools or any(env.needs_sandbox for env in envs)
    if not {"sandbox": has_sandbox, "web": "web" in tools}.get(group, True):
        return f"{config.env.title} has no use for it"
    of_questions = ("checker",) if algorithm == "sft" else ("_column", "checker")
    if group == "env" and field.endswith(of_questions) and names.isdisjoint(WITH_QUESTIONS):
        return f"env.name is none of {', '.join(WITH_QUESTIONS)}"
    if group == "env" and config.env.mix and field not in ("name", "mix", "eval_sets"):
        is_taken = any(config.env.passes_on(field, given) for given in config.env.mix.values())
        return None if is_taken else "no part of env.mix takes it"
    if group == "es" and is_built_in and not uses_es(config):
        return f"{algorithm}.es is false" if algorithm in _MAY_ADD_ES else f"the algorithm is {algorithm}"
    if group == "es" and is_built_in and (reason := config.es.why_ignored(field)):
        return reason
    if group in ("model", "rollout") and not needs_model(config):
        return "the endpoint does all the work"
    if group.endswith("sampling") and not needs_model(config) and field not in _SENT_TO_ENDPOINTS:
        return "an endpoint is not sent it; see writer.args"
    if group in ADD_ONS and not getattr(config, group).switches:
        return f"{group} is off"
    if group == "lora" and not config.lora.rank:
        return "lora.rank is 0"
    if group == "small" and config.model.name != SMALL:
        return f"model.name is not {SMALL}"
    return "this is one run and not `esopt sweep`" if group == "sweep" else None


def as_dict(config: Config) -> dict[str, Any]:
    """All settings, by dotted name."""
    return {name: value for name, _, value in fields(config)}


def as_json(settings: dict[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(settings))
    except TypeError as error:
        raise UserError(
            f"The config cannot be saved: {error}. Put only JSON values in fields such as env.args."
        ) from error


def run_settings(config: Config) -> dict[str, Any]:
    """The part of `as_dict` that a run reads."""
    return {name: value for name, value in as_dict(config).items() if not why_ignored(config, name)}
