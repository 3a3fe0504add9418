"""Writes a Hugging Face model folder."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from esopt.models import hub
from esopt.models.config import DTYPES
from esopt.models.decoder import Params
from esopt.models.errors import UserError, writing_to

_SHARD_BYTES = 2 * 10**9  # The host holds one shard at a time.


def check_destination(out: Path, dtype: str) -> None:
    if dtype not in DTYPES:
        raise UserError(f"--dtype must be one of {', '.join(DTYPES)}; not {dtype!r}.")
    if out.resolve() == Path.cwd():
        raise UserError("--out is the current folder, which an export would replace. Name a new folder inside it.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder. Choose another --out, or remove it.")


def copy_side_files(source: Path, destination: Path) -> None:
    """The config and tokenizer files."""
    for name in hub.SIDE_FILES:
        if (source / name).exists():
            shutil.copyfile(source / name, destination / name)


def save_model(params: Params, side_files: Path, out: Path, dtype: str) -> None:
    """Saves `params` with the config and tokenizer found in `side_files`. `out` appears whole or not at all."""
    check_destination(out, dtype)
    out = out.resolve()
    with writing_to(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.") as scratch:
            staged = Path(scratch, "model")
            staged.mkdir()
            copy_side_files(side_files, staged)
            config = hub.read_json(side_files / "config.json") | {"dtype": dtype}
            if "torch_dtype" in config:
                config["torch_dtype"] = dtype
            _write_json(staged / "config.json", config)
            _write_tensors(params, staged, jnp.dtype(dtype))
            staged.replace(out)


def _write_json(path: Path, content: Mapping[str, object]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _write_tensors(params: Params, folder: Path, dtype: np.dtype) -> None:
    shards: list[list[str]] = []
    room = 0
    for name in sorted(params):
        size = params[name].size * dtype.itemsize
        if size > room:
            shards.append([])
            room = _SHARD_BYTES
        shards[-1].append(name)
        room -= size
    file_of: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = "model.safetensors" if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        # safetensors would scramble an array that is not contiguous.
        tensors = {name: np.ascontiguousarray(params[name], dtype) for name in names}
        safetensors.numpy.save_file(tensors, folder / file, metadata={"format": "pt"})
        shutil.copymode(folder / "config.json", folder / file)  # safetensors ignores the umask.
        file_of |= dict.fromkeys(names, file)
    if len(shards) > 1:
        total = sum(tensor.size for tensor in params.values()) * dtype.itemsize
        _write_json(
            folder / "model.safetensors.index.json",
            {"metadata": {"total_size": total}, "weight_map": file_of},
        )
