"""Refuses settings that mean nothing together."""

from typing import TYPE_CHECKING

from esopt.core.errors import UserError
from esopt.experiments.configs.schema import GROUP_OF, PROMPT_LEARNERS, Config, eval_sets, parts
from esopt.rl.config import SANDBOX_TOOLS, TOOL_OF
from esopt.rl.envs import registry
from esopt.rl.envs.skills.skill_reads import READ_SKILL
from esopt.rl.policy_gradient.add_ons import ADD_ONS

if TYPE_CHECKING:
    from esopt.rl.algorithm import Algorithm

_WHAT_IT_DOES = {
    "cope": "adds a loss on predicted actions",
    "skillgate": "gives tokens different credit",
    "snr": "drops groups of rollouts from a gradient",
}


def check_algorithm(config: Config, algorithm: "Algorithm") -> None:
    """Checks the config against what the `algorithm` declares."""
    has = {getattr(add_on, "name", None) for add_on in algorithm.add_ons}
    for group in (group for group in ADD_ONS if getattr(config, group).switches):
        switch = f"{group}.{getattr(config, group).switches[0]}"
        if group not in has:
            remedy = (
                "give it esopt.algorithms.add_ons(config)"
                if algorithm.is_policy_gradient
                else "set --config.algorithm=grpo or ppo"
            )
            raise UserError(
                f"{switch} {_WHAT_IT_DOES[group]}, which {config.algorithm} does not do. Leave it out, or {remedy}."
            )
        compares = group == "skillgate" or (group == "snr" and config.snr.score.endswith("_std"))
        if compares and algorithm.episodes_per_task < 2:
            raise UserError(f"{switch} compares the rollouts of one task. Set --config.ppo.group_size to 2 or more.")
    if algorithm.is_policy_gradient and (config.sampling.temperature == 0 or config.sampling.top_k == 1):
        raise UserError(
            f"{config.algorithm} learns from differences between sampled replies, and greedy sampling "
            "(temperature 0, or top_k 1) gives none. Set --config.sampling.temperature=1; evaluation has its own "
            "eval_sampling.temperature."
        )
    if config.lora.rank and not algorithm.lora and config.algorithm not in GROUP_OF:
        raise UserError(f"{config.algorithm} trains no adapters. Leave out lora.rank, or give it lora=config.lora.")
    if not algorithm.episodes_per_task and config.budget.amount and config.budget.unit != "seconds":
        raise UserError(f"{config.algorithm} plays no episodes in training. Give its budget in seconds, or set steps.")
    _check_skills(config)


def check_environment(config: Config) -> None:
    for part in parts(config).values():
        if registry.is_problem(part.env) or registry.is_on_device(part.env):
            raise UserError(
                f"Only text environments can be mixed, and {part.env.name} is none. Take it out of env.mix."
            )
    for part in parts(config).values() or [config]:
        _check_one_environment(part)
        registry.factory(part.env, "eval" if config.algorithm == "sft" else "train")
    for name, each in eval_sets(config).items():
        try:
            _check_one_environment(each)
        except UserError as error:
            raise UserError(f"In env.eval_sets.{name}: {error}") from error


def _check_one_environment(config: Config) -> None:
    name, algorithm = config.env.name, config.algorithm
    if registry.is_problem(config.env) and algorithm != "eoh":
        raise UserError(
            f"{name} is a problem of heuristic design. Start from --config=eoh_tsp, and set env.name there."
        )
    if algorithm == "eoh" and not registry.is_problem(config.env):
        raise UserError(
            f"eoh writes heuristics, and {name} takes none. Set --config.env.name to {registry.problems()}."
        )
    if config.env.tools and (algorithm == "eoh" or registry.is_on_device(config.env)):
        raise UserError(f"Only the agent of a text environment can call env.tools, and {name} is none. Leave them out.")
    if READ_SKILL in config.env.tools and config.env.skills is None:
        raise UserError(f"{READ_SKILL} has no skills to read. Set --config.env.skills=FOLDER, or leave the tool out.")
    if TOOL_OF.get(name.lower()) == "sandbox" and set(config.env.tools) & set(SANDBOX_TOOLS):
        raise UserError(f"{name} has its own python and shell. For native calls, set --config.env.args.native=true.")
    if algorithm == "eoh" and (config.env.prompt_file or config.env.skills):
        raise UserError(
            "eoh has no agent to read env.prompt_file or env.skills. To start from programs, set eoh.programs."
        )
    if algorithm in PROMPT_LEARNERS and config.writer.plays and config.env.skills:
        raise UserError(
            "env.skills needs the agent's token ids, which an endpoint does not give. Leave one of them out."
        )
    if registry.is_on_device(config.env) and (algorithm in (*PROMPT_LEARNERS, "sft") or config.env.prompt_file):
        raise UserError(f"{name} is a device environment, whose agent reads no prompt. Name a text one in env.name.")


def _check_skills(config: Config) -> None:
    """Makes no environment, since that would start a backend. A user's environment is checked once it is open."""
    if not config.skillgate.switches or any(env.skills is not None for env in config.env.by_prefix.values()):
        return
    if not registry.is_on_device(config.env):
        check_skill_reads(config, None)
    elif config.env.name.lower() in registry.BUILT_IN:
        check_skill_reads(config, registry.factory(config.env, "train").func)


def check_skill_reads(config: Config, device_env: object) -> None:
    if config.skillgate.switches and not hasattr(device_env, "skill_read"):
        raise UserError(
            f"skillgate.weight gives credit for reading the right skill, and {config.env.name} has none to read. Give "
            "a text environment --config.env.skills=FOLDER, or start from --config=skills."
        )
