"""Builds the rollout engine that a config describes, and plays and evaluates with it."""

import contextlib
import dataclasses
import functools
import itertools
import numbers
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp

from esopt.core import machine
from esopt.core.errors import UserError
from esopt.distributed import multihost
from esopt.experiments.configs.schema import Config, needs_model, parts
from esopt.models.config import SMALL, SamplingConfig
from esopt.models.decoder import Params
from esopt.models.hf.behaviour import Behaviour
from esopt.models.hf.chat import Chat
from esopt.models.model import Model
from esopt.models.sampler.scheduler import Sampler
from esopt.prompts.backends.endpoint import Endpoint
from esopt.prompts.backends.remote_engine import RemoteEngine
from esopt.rl import pass_rates, seeds, trajectory
from esopt.rl.algorithm import RolloutFn
from esopt.rl.config import TOOL_OF, WITH_QUESTIONS
from esopt.rl.envs import device_protocol, registry
from esopt.rl.envs.device_protocol import CheckedEnv
from esopt.rl.envs.pool import EnvPool
from esopt.rl.envs.skills import skill_files
from esopt.rl.envs.skills.with_skills import WithSkills
from esopt.rl.envs.tools import with_tools
from esopt.rl.envs.tools.sandbox import Sandbox
from esopt.rl.envs.web.browsers import Browsers
from esopt.rl.rollout import chunking, instructions, mixed_engine, thinking
from esopt.rl.rollout.device_engine import DeviceEngine
from esopt.rl.rollout.engine import Engine, Population, Tasks, Unperturbed
from esopt.rl.rollout.episode import Codec
from esopt.rl.rollout.mixed_engine import MixedEngine
from esopt.rl.rollout.program_engine import ProgramEngine
from esopt.rl.rollout.text_engine import TextEngine
from esopt.rl.trajectory import Groups, Trajectory

_ENDLESS_SAMPLE, _LARGEST_SAMPLE = 64, 1000  # Default eval_tasks: for generated tasks, and at most for a list.

Opened = EnvPool | CheckedEnv | ProgramEngine | RemoteEngine | dict[str, "Opened"]  # The last is a mix.


@contextlib.contextmanager
def open_env(config: Config, split: registry.Split) -> Iterator[Opened]:
    if config.algorithm == "sft" and config.env.name.lower() not in WITH_QUESTIONS:  # Its file holds no tasks.
        config = dataclasses.replace(config, env=dataclasses.replace(config.env, train_file=None))
    if config.env.mix:
        with contextlib.ExitStack() as stack:
            opened: dict[str, Opened] = {}
            for name, part in parts(config).items():
                try:
                    opened[name] = stack.enter_context(open_env(part, split))
                except UserError as error:
                    raise UserError(f"In env.mix.{name}: {error}") from error
            yield opened
        return
    sampling = sampling_of(config, split)
    split = split if config.eval_split == "eval" else "train"
    if registry.is_on_device(config.env):
        yield device_protocol.load(config.env, split)
        return
    make, env = registry.factory(config.env, split), config.env
    if registry.is_problem(env):
        problem = make()
        yield ProgramEngine(problem, Sandbox(config.sandbox), problem.program(problem.baseline))
        return
    with contextlib.ExitStack() as stack:
        sandbox = Sandbox(config.sandbox) if env.needs_sandbox else None
        if (tool := TOOL_OF.get(env.name.lower())) == "sandbox":
            make = functools.partial(make, sandbox=sandbox)
        elif tool == "limits":
            make = functools.partial(make, limits=config.sandbox)
        elif tool == "web":
            make = functools.partial(make, web=stack.enter_context(contextlib.closing(Browsers(config.web))))
        if tool or sandbox:  # Too many concurrent calls would queue, and run into env.timeout.
            served = config.web.browsers if tool == "web" else machine.cores()
            env = dataclasses.replace(env, workers=min(env.workers, 2 * served))
        if env.skills is not None:
            library = skill_files.read_library(env.skills)
            make = functools.partial(WithSkills, make, library, env.max_turns, has_tools=bool(env.tools))
            env = dataclasses.replace(env, max_turns=None)  # The wrapper adds the turns for reading.
        pool = stack.enter_context(contextlib.closing(EnvPool(with_tools.factory(make, env, sandbox), env)))
        if needs_model(config):
            yield pool
            return
        endpoint = stack.enter_context(contextlib.closing(Endpoint(config.writer)))
        at_once = _within(pool, max(env.workers, config.writer.concurrency))
        yield RemoteEngine(endpoint, pool, sampling, at_once, document=instructions.read(env.prompt_file))


def _within(pool: EnvPool, episodes: int) -> int:
    return min(episodes, pool.rules.max_instances or episodes)


def sampling_of(config: Config, split: registry.Split) -> SamplingConfig:
    asked, trained = config.sampling if split == "train" else config.eval_sampling, config.sampling
    return dataclasses.replace(
        asked,
        max_new_tokens=asked.max_new_tokens or trained.max_new_tokens,
        stop_tokens=asked.stop_tokens or trained.stop_tokens,
    )


def build_engine(
    config: Config, split: registry.Split, env: Opened, model: Model | None, weight_copies: float
) -> Engine:
    if isinstance(env, ProgramEngine | RemoteEngine):
        return env
    if isinstance(env, dict):
        built = {
            name: build_engine(part, split, env[name], model, weight_copies) for name, part in parts(config).items()
        }
        return MixedEngine(built, config.env.weights)
    assert model is not None
    sampling = sampling_of(config, split)
    architecture, dtype = model.architecture, model.config.dtype
    memory = min(multihost.gather(machine.device_memory()))  # All processes batch alike.

    def fitting(context: int) -> int:
        fit = chunking.fitting_chunk_size(architecture, context, dtype, weight_copies, memory)
        return chunking.capped(fit, is_on_device=isinstance(env, CheckedEnv))

    if isinstance(env, CheckedEnv):
        _check_fit(config, env, model, sampling)
        chunk_size = config.rollout.chunk_size or fitting(env.tokens)
        return DeviceEngine(architecture, sampling, env, config.env, chunk_size, config.transcripts * (split == "eval"))

    longest_reply, limit = sampling.max_new_tokens or env.rules.max_new_tokens, architecture.max_positions
    sampling = dataclasses.replace(sampling, max_new_tokens=longest_reply)
    stops = model.chat.stop_table(architecture.vocab_size, sampling.stop_tokens, env.rules.stop_strings)
    in_training = config.sampling.max_new_tokens or env.rules.max_new_tokens  # Evaluation must think as training does.
    chat, reply_prefix = thinking.arranged(model.chat, env.rules.reply_prefix, in_training)
    limit = min(config.rollout.max_context or limit, limit)
    context = chunking.first_context(config.rollout.max_context, longest_reply, limit)
    first = chunking.Stage(context, config.rollout.chunk_size or _within(env, fitting(context)))
    return TextEngine(
        Sampler(architecture, sampling, jnp.asarray(stops), context),
        chat,
        env,
        first.chunk_size,
        document=instructions.read(config.env.prompt_file),
        reply_prefix=reply_prefix,
        later_stages=chunking.later_stages(first, limit, fitting),
    )


def codec_of(engine: Engine | None) -> Codec | None:
    if isinstance(engine, MixedEngine):
        engine = next(iter(engine.parts.values()))
    return engine.codec if isinstance(engine, TextEngine) else None


def behaviour(config: Config, evaluation: Engine | None = None) -> Behaviour:
    """The chat arguments and sampling that an export must keep. Without the engine, they come from the config."""
    chat = codec_of(evaluation)
    return Behaviour(chat.arguments if isinstance(chat, Chat) else config.model.chat_args, sampling_of(config, "eval"))


def _check_fit(config: Config, env: CheckedEnv, model: Model, sampling: SamplingConfig) -> None:
    has, needs = (model.architecture.vocab_size, model.architecture.tags), (env.sizes.vocab_size, env.sizes.num_tags)
    if has != needs:
        raise UserError(
            f"The device environment {config.env.name} has {needs[0]} tokens and {needs[1]} tags, but the model "
            f"{config.model.name} has {has[0]} and {has[1]}. Set --config.model.name={SMALL}, or start from "
            "--config=sudoku_small or --config=lock."
        )
    if sampling.repetition_penalty != 1:
        raise UserError("A device environment takes no repetition_penalty. Set it to 1.")


def stoppable(engine: Engine, check_stop: Callable[[], None]) -> Engine:
    if isinstance(engine, MixedEngine):
        return engine.map(lambda part: stoppable(part, check_stop))
    assert isinstance(engine, TextEngine | DeviceEngine | RemoteEngine | ProgramEngine)
    return dataclasses.replace(engine, check_stop=check_stop)


def _with_document(engine: Engine, document: str | None) -> Engine:
    if document is None:
        return engine
    if isinstance(engine, MixedEngine):
        return engine.map(lambda part: _with_document(part, document))
    assert isinstance(engine, TextEngine | RemoteEngine | ProgramEngine)
    return dataclasses.replace(engine, document=document)


def sampling_plainly(engine: Engine) -> Engine:
    """An engine that samples from the unmodified policy: temperature 1, and no top-k, top-p or penalties."""
    if isinstance(engine, MixedEngine):
        return engine.map(sampling_plainly)
    assert isinstance(engine, TextEngine | DeviceEngine)
    current = engine.sampling
    plain = SamplingConfig(temperature=1.0, max_new_tokens=current.max_new_tokens, stop_tokens=current.stop_tokens)
    if isinstance(engine, DeviceEngine):
        return dataclasses.replace(engine, sampling=plain)
    return dataclasses.replace(engine, sampler=dataclasses.replace(engine.sampler, config=plain))


def play(engine: Engine, policy: Params | Population, tasks: Tasks, key: jax.Array, group_size: int) -> Groups:
    """For params, a list of episodes for each task. For a population, a list for each member."""
    if not isinstance(policy, dict):
        return engine.run(policy, tasks, key, group_size)
    (episodes,) = engine.run(Unperturbed(policy), tasks, key, group_size)
    return in_groups(episodes, group_size)


def in_groups(episodes: list[Trajectory], size: int) -> Groups:
    return [episodes[first : first + size] for first in range(0, len(episodes), size)]


def rollout_fn_at(config: Config, engine: Engine, step: int) -> RolloutFn:
    """Plays the training tasks of the zero-based `step`."""
    key = seeds.stream_key(config.seed, seeds.Stream.TRAINING_SAMPLES, step)

    def rollout_fn(
        policy: Params | Population,
        group_size: int = 1,
        draw: int = 0,
        *,
        document: str | None = None,
        tasks: Tasks | None = None,
    ) -> Groups:
        if not isinstance(group_size, numbers.Integral) or group_size < 1:
            raise UserError(f"The algorithm asked for a group_size of {group_size!r}. Give it a whole number above 0.")
        if group_size > 1 and config.sampling.temperature == 0:
            raise UserError(
                f"At temperature 0, a task's {group_size} rollouts would all be the same. Give your algorithm "
                "is_policy_gradient = True, or set --config.sampling.temperature=1."
            )
        tasks = tasks or seeds.training_tasks(config.seed, step, config.tasks_per_step, draw)
        return play(_with_document(engine, document), policy, tasks, key, group_size)

    return rollout_fn


def run_evaluation(
    config: Config, engine: Engine, params: Params, document: str | None = None, samples: int = 1
) -> tuple[dict[str, float], list[Trajectory]]:
    """The `eval/` metrics and their episodes, by task. Every evaluation of a run has the same tasks and randomness.

    Each part of a mix is evaluated as it would be alone. Their tasks alternate, so that the first ones show all.
    """
    metrics: dict[str, float] = {}
    if isinstance(engine, MixedEngine):
        of_parts, available = [], 0
        for name, part in parts(config).items():
            own, episodes = run_evaluation(part, engine.parts[name], params, document, samples)
            of_parts.append(in_groups(mixed_engine.labelled(episodes, name), samples))
            metrics |= {f"env/{name}/{key.removeprefix('eval/')}": value for key, value in own.items()}
            available += int(own.get("eval/available_tasks", len(episodes) // samples))
        episodes = [each for row in itertools.zip_longest(*of_parts, fillvalue=()) for task in row for each in task]
    else:
        tasks, available = evaluation_tasks(config, engine), engine.num_tasks or 0
        key = seeds.stream_key(config.seed, seeds.Stream.EVALUATION_SAMPLES, 0)
        (episodes,) = _with_document(engine, document).run(Unperturbed(params), tasks, key, samples)
    is_sample = len(episodes) < available * samples
    metrics |= trajectory.summarise(episodes) | ({"available_tasks": available} if is_sample else {})
    metrics |= pass_rates.summarise(episodes, samples, knows_success="success" in metrics)
    return {f"eval/{name}": value for name, value in metrics.items()}, episodes


def evaluation_tasks(config: Config, engine: Engine) -> Sequence[int]:
    available, split = engine.num_tasks, config.eval_split
    is_shuffled = isinstance(engine, TextEngine | RemoteEngine) and engine.pool.rules.is_shuffled
    if config.env.eval_file and split == "eval" and not (available or config.eval_tasks):
        raise UserError(
            f"{config.env.name} does not say how many tasks env.eval_file has, so some could go unplayed. Give it the "
            "attribute num_tasks, or set --config.eval_tasks."
        )
    return seeds.evaluation_tasks(most_evaluated(config, bool(available)), available, split, is_shuffled)


def most_evaluated(config: Config, has_list: bool) -> int:
    """The number of tasks in an evaluation, unless the environment's list is shorter."""
    is_whole_file = config.env.eval_file and config.eval_split == "eval"
    of_list = seeds.FIRST_TRAINING_SEED if is_whole_file else _LARGEST_SAMPLE
    return config.eval_tasks or (of_list if has_list else _ENDLESS_SAMPLE)
