"""Orbax checkpoints. A step's folder counts only once it is whole."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import logging
from orbax.checkpoint import v1 as ocp

from esopt.distributed import mesh
from esopt.experiments import storage
from esopt.experiments.storage import AnyPath
from esopt.models import hosts
from esopt.models.decoder import Params
from esopt.models.errors import UserError, check_for_outage, is_out_of_memory, within_memory
from esopt.prompts.state import Learned, PromptState

_COMMIT = "commit_success.txt"  # Orbax writes it last.

# Each of Orbax's threads logs a traceback for a failure that also reaches us, and that we report once.
logging.get_absl_logger().addFilter(lambda record: not (record.exc_info and "orbax" in Path(record.pathname).parts))


def saved_steps(folder: AnyPath) -> list[int]:
    return sorted(
        int(path.name) for path in folder.glob("*") if path.name.isdecimal() and storage.is_whole(path, _COMMIT)
    )


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _parts(state: Any) -> dict[str, Any]:
    """The weights apart from the rest, so that they load without knowing the algorithm."""
    rest = jax.tree.leaves_with_path(state._replace(params=None))
    parts = {"params": state.params, "algorithm": {_name(path): leaf for path, leaf in rest}}
    return {name: part for name, part in parts.items() if part}


def save(folder: AnyPath, step: int, state: Any, metrics: dict[str, float], keep: int) -> None:
    """`metrics` are those of the step's training, for a resume that finds its row of the log unwritten.

    All processes call it, and each writes a part.
    """
    context = ocp.Context()
    context.array.saving.use_compression = False  # Weights hardly compress.
    hosts.from_first(lambda: _tidy(folder))
    try:
        with hosts.all_at_once(), storage.writing(folder), context:
            # Orbax wants some array, even of a state that is all text.
            parts = mesh.to_whole(_parts(state)) or {"step": {"step": np.array(step)}}
            text = {"learned": dataclasses.asdict(state.learned)} if isinstance(state, PromptState) else {}
            ocp.save_checkpointables(str(folder / str(step)), parts, custom_metadata={"metrics": metrics, **text})
    except UserError:
        if hosts.count() == 1:  # Else another process may still be writing.
            _tidy(folder)
        raise
    hosts.from_first(lambda: _tidy(folder, keep))


def _tidy(folder: AnyPath, keep: int = 0) -> None:
    """Removes what is unfinished, and given `keep`, all but so many checkpoints."""
    with storage.writing(folder):
        for path in folder.glob("*"):
            if path.name.endswith("-tmp") or (path.name.isdecimal() and not storage.is_whole(path, _COMMIT)):
                storage.remove(path)
        for old in saved_steps(folder)[:-keep]:
            storage.remove_whole(folder / str(old), _COMMIT)


def restore(folder: AnyPath, step: int, like: Any) -> tuple[Any, dict[str, float]]:
    """The state and metrics that `save` was given. `like` has the shardings to load into, on any mesh."""
    with _reading(folder / str(step)) as path:
        parts: dict[str, Any] = {"params": {}, "algorithm": {}} | (_load(path, _parts(like)) if _parts(like) else {})
        metrics = ocp.checkpointables_metadata(path).custom_metadata["metrics"]
    rest = jax.tree.map_with_path(lambda keys, _: parts["algorithm"][_name(keys)], like._replace(params=None))
    if isinstance(like, PromptState):
        rest = rest._replace(learned=restore_learned(folder, step))
    return rest._replace(params=parts["params"]), metrics


def restore_learned(folder: AnyPath, step: int) -> Learned:
    with _reading(folder / str(step)) as path:
        return Learned(**ocp.checkpointables_metadata(path).custom_metadata["learned"])


def restore_params(folder: AnyPath, step: int, like: Mapping[str, Any]) -> Params:
    """Only the tensors in `like` are read."""
    context = ocp.Context()
    context.pytree.loading.partial_load = True
    with _reading(folder / str(step)) as path, context:
        return _load(path, {"params": dict(like)})["params"]


def _load(path: str, like: dict[str, Any]) -> dict[str, Any]:
    with hosts.all_at_once():
        loaded = ocp.load_checkpointables(path, mesh.to_whole(like))
    return jax.tree.map(lambda leaf, wanted: mesh.to_local(leaf) if mesh.is_local(wanted) else leaf, loaded, like)


@contextlib.contextmanager
def _reading(path: AnyPath) -> Iterator[str]:
    with within_memory():
        try:
            yield str(path)
        except Exception as error:  # Orbax and TensorStore report damage with many types.
            if isinstance(error, UserError) or is_out_of_memory(error) or hosts.is_lost_contact(error):
                raise
            check_for_outage(error, path)
            path.exists()  # If a bucket is out of reach, this says so.
            raise UserError(
                f"The checkpoint {path} cannot be read ({str(error).partition(chr(10))[0][:200]}). Move that folder "
                "away to fall back on the one before it, or rebuild the weights of an ES run with `esopt replay`."
            ) from error
