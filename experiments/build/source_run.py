"""What Trace2Skill takes from an earlier run, its `trace2skill.source`: settings, traces and weights."""

from typing import Any

from esopt.core.errors import UserError
from esopt.distributed import multihost
from esopt.experiments.configs import load
from esopt.experiments.configs.schema import EVALUATION, Config, needs_model
from esopt.experiments.run import checkpoints, jsonl, manifest
from esopt.experiments.run.workdir import Workdir
from esopt.models.config import AUTO
from esopt.models.decoder import Params
from esopt.models.model import Model
from esopt.rl.rollout import transcripts
from esopt.rl.rollout.transcripts import Transcript

_INHERITED = (*EVALUATION, "sampling.")


def _source(config: Config) -> Workdir | None:
    source = config.trace2skill.source if config.algorithm == "trace2skill" else None
    return Workdir(source) if source else None


def _manifest(source: Workdir) -> dict[str, Any]:
    try:
        return multihost.on_process_zero(lambda: manifest.read(source))
    except UserError as error:
        raise UserError(f"trace2skill.source: {str(error).replace('--workdir', 'workdir')}") from error


def inherit(config: Config) -> Config:
    """Defaults to the source's model, task and evaluation, and to one step without ES. The user's choices win."""
    if not (source := _source(config)):
        return config
    stored = _manifest(source)
    settings = {name: value for name, value in stored["config"].items() if name.startswith(_INHERITED)}
    settings |= {"model.revision": stored.get("model_revision"), "steps": 1, "trace2skill.es": False}
    if "parent" in stored:  # The parent may no longer have the step that the source began with.
        start = source.local_start(stored["inputs"]["model.name"]["weights"])
        settings |= {"model.name": str(start), "model.revision": None}
    chosen = load.choices(config)
    if chosen.get("model.dtype") == AUTO:
        del chosen["model.dtype"]  # Keep the dtype of the source's weights.
    if config.writer.plays:
        settings = {name: value for name, value in settings.items() if not name.startswith(("model.", "rollout."))}
    return load.load_config(config, settings | chosen)


def read(config: Config) -> tuple[list[Transcript], bool]:
    """The source's traces, and whether it has weights to give."""
    if not (source := _source(config)):
        return [], False
    saved = multihost.on_process_zero(lambda: jsonl.read(source.traces))
    if not saved:
        raise UserError(
            f"{source.path} has no training episodes in {source.traces.name}. Name a run on a text environment that "
            "has made a step with traces above 0. Its episodes.jsonl will not do, since those are held out."
        )
    for number, trace in enumerate(saved, 1):
        try:
            transcripts.as_text(trace)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"Trace {number} of {source.traces} is damaged ({error!r}). Restore or remove it."
            ) from error
    return saved, _gives_weights(config)


def _gives_weights(config: Config) -> bool:
    source = _source(config) if needs_model(config) else None
    return source is not None and manifest.trains_weights(_manifest(source))


def starting_params(config: Config, model: Model) -> Params:
    """The source's newest weights if there are any, and else the model's."""
    from esopt.experiments.run import snapshots  # It makes algorithms, some of which are made with this module.

    if not (source := _source(config)) or not _gives_weights(config):
        return model.weights.load()
    if _manifest(source)["inputs"]["model.name"]["weights"] != model.weights.fingerprint:
        raise UserError(
            f"The run in {source.path} did not start from {config.model.name}, so the two cannot be compared. "
            "Leave out model.name and model.dtype, or name the original."
        )
    if not (saved := checkpoints.shared_steps(source.checkpoints)):
        raise UserError(
            f"The run in {source.path} has no checkpoint. Train it further or, in a sweep, set sweep.keep_weights."
        )
    model.weights.release()
    snapshot = snapshots.at(source, _manifest(source), model.config, saved[-1], model.folder)
    merged = snapshot.merged(list(model.abstract_params))
    return {name: tensor.astype(model.config.dtype) for name, tensor in merged.items()}
