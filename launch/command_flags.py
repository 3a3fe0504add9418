"""A command's absl flags. They are kept out of the global FLAGS, which belong to the user's program."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from absl import flags

from esopt.core.errors import UserError, did_you_mean
from esopt.experiments.configs import overrides
from esopt.experiments.configs.schema import Config, fields

HELP_FLAGS = {"-h", "--help", "--helpfull", "--helpshort"}
_FIELD_PREFIX = "config."
_HELP = {
    "config": "A preset (see `esopt configs`), a .py file that defines get_config(), or a run's config.json.",
    "workdir": "The folder of the run, sweep or `bench learn`. Runs and sweeps may use gs://BUCKET/FOLDER. For eval, "
    "it supplies the newest checkpoint, and also the config unless you give --config.",
    "out": "The folder to write the model to, which must be new or empty and on a disk. For eval, a new file that gets "
    "a line of JSON for each episode.",
    "samples": "How often each task is played, for pass@k. By default 1. Above that, a greedy evaluation is sampled at "
    "temperature 1.",
    "adapter": "Write only LoRA's adapters, as a folder that PEFT loads.",
    "dtype": "The weights' type: float32 (the default) or bfloat16. generate and bench also take auto, which is "
    "generate's default.",
    "step": "A step with a checkpoint, 0, any step of an ES run, or best for the one that keep_best chose. By default "
    "the newest checkpoint, or for replay the last step in the seed log.",
    "model": "The model's hub id or folder. With --workdir, give it only if the run's base model has moved.",
    "algorithm": "The run's FILE.py:Factory. Needed only to replay a run whose code supplied its own optax optimiser.",
    "prompt": "The user message that the model replies to.",
    "max_new_tokens": "The most tokens in the reply. By default 64.",
    "repeats": "The number of timed runs after the warm-up, by default 3; or of seeds for `bench learn`, by default 5.",
    "tasks": "The tasks of `bench learn`, with commas between them. By default the whole suite.",
    "sides": "The methods of `bench learn`, with commas between them. By default es,es_0_1,grpo.",
    "minutes": "The time limit of `bench device`, after which it skips the remaining parts. By default 7.5.",
    "part": "I/N runs only cells I, I + N and so on, counted from 1. Parts may run at the same time. Each writes the "
    "whole sweep's results so far, but its exit status covers only its own cells.",
    "question_column": "The column with the question. By default question, prompt or problem.",
    "answer_column": "The column with the answer. By default answer, answers or target.",
    "context_column": "The column with a passage to read, or - for none. By default context, passage or similar.",
    "checker": "As env.checker, which decides whether the file needs answers.",
    "choices_column": "The column with the possible answers, or - for none. By default choices, options or similar.",
    "device": "The GPU to compile for: a100 (80 GB), h100 or h200. It need not be present. For other hardware, give "
    "only --memory_gb: the CPU's compiler then gives a rougher estimate, in float32 with plain attention, and needs "
    "no extra.",
    "devices": "The number of devices, over all hosts. By default 1.",
    "memory_gb": "The memory that JAX may use on each device, in units of 10^9 bytes. By default 75% of the --device, "
    "which is what JAX takes unless XLA_CLIENT_MEM_FRACTION is set.",
    "processes": "The number of processes that divide the devices. By default 1.",
}
_WHOLE_NUMBERS = ("samples", "max_new_tokens", "repeats", "devices", "processes")
_KINDS: dict[str, type] = {**dict.fromkeys(_WHOLE_NUMBERS, int), "memory_gb": float, "minutes": float, "adapter": bool}


class Flag(NamedTuple):
    help: str
    kind: type  # str, int, float, bool, or tuple for text that may be given many times.


class Command(NamedTuple):
    run: Callable[..., str]  # Takes the flags that were given and returns what goes to standard output.
    summary: str
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    argument: str | None = None  # A word after the command, as the usage line shows it. With dots, any number of them.
    described: Mapping[str, Flag] | None = None  # All its flags, if they are not the common ones of `_HELP`.


def _flags(command: Command) -> Mapping[str, Flag]:
    names = (*command.required, *command.optional)
    return command.described or {name: Flag(_HELP[name], _KINDS.get(name, str)) for name in names}


def usage(name: str, command: Command) -> str:
    described = _flags(command)
    spelt = {flag: f"--{flag}" if kind is bool else f"--{flag}={flag.upper()}" for flag, (_, kind) in described.items()}
    words = [word if flag in command.required else f"[{word}]" for flag, word in spelt.items()]
    lines = [f"  --{flag:16} {help}" for flag, (help, _) in described.items()]
    if "config" in described:
        words.append("[--config.FIELD=VALUE ...]")
        lines.append(f"  --{'config.FIELD':16} Overrides a field; `esopt configs PRESET` lists them.")
    first = " ".join(filter(None, ["usage: esopt", name, command.argument, *words]))
    return "\n".join([first, "", command.summary, "", *lines]).rstrip()


def _define(described: Mapping[str, Flag], argv: Sequence[str]) -> flags.FlagValues:
    values = flags.FlagValues()
    definers = {
        int: flags.DEFINE_integer,
        float: flags.DEFINE_float,
        bool: flags.DEFINE_boolean,
        tuple: flags.DEFINE_multi_string,
    }
    for name, (help, kind) in described.items():
        define: Any = definers.get(kind, flags.DEFINE_string)
        define(name, None, help, flag_values=values)
    if "config" in values:
        for name, field, _ in fields(Config()):
            define = flags.DEFINE_boolean if field.type is bool else flags.DEFINE_string
            define(_FIELD_PREFIX + name, None, field.metadata["help"], flag_values=values)
        for flag in {word.lstrip("-").partition("=")[0] for word in argv}:  # Such as config.env.args.size.
            if flag.startswith(_FIELD_PREFIX) and overrides.dictionary_of(flag.removeprefix(_FIELD_PREFIX)):
                flags.DEFINE_string(flag, None, "An entry of a dictionary.", flag_values=values)
    return values


def parse(name: str, command: Command, argv: Sequence[str]) -> dict[str, Any]:
    """The keyword arguments of `command.run`."""
    described = _flags(command)
    values, see_help = _define(described, argv), f"See `esopt {name} --help`."
    try:
        _, *words = values([name, *argv])
    except flags.UnrecognizedFlagError as error:
        if "config" in values and error.flagname.startswith(_FIELD_PREFIX):
            raise overrides.unknown_field(error.flagname.removeprefix(_FIELD_PREFIX)) from error
        hint = did_you_mean(f"--{error.flagname}", (f"--{flag}" for flag in values))
        raise UserError(f"`esopt {name}` has no flag --{error.flagname}.{hint} {see_help}") from error
    except (flags.Error, UnicodeError) as error:
        raise UserError(f"{error}. {see_help}") from error

    given = {flag: values[flag].value for flag in values if values[flag].present}
    arguments = {flag: value for flag, value in given.items() if not flag.startswith(_FIELD_PREFIX)}
    for flag in (*command.required, *arguments):
        if arguments.get(flag, "") == "":
            raise UserError(f"`esopt {name}` needs a value for --{flag}. {described[flag].help}")
    if "config" in values:
        arguments["overrides"] = {
            flag.removeprefix(_FIELD_PREFIX): value for flag, value in given.items() if flag not in arguments
        }
    if "..." in (command.argument or ""):
        arguments["argument"], words = words, []
    elif command.argument and words:
        arguments["argument"] = words.pop(0)
    if words:
        raise UserError(f"Unexpected argument {words[0]!r}. Flags are written --name=value. {see_help}")
    return arguments
