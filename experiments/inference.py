"""Uses a model without training it."""

import dataclasses
import os

import jax
import jax.numpy as jnp

from esopt.experiments import engines, manifest
from esopt.experiments.config import Config
from esopt.experiments.exporting import trained_model
from esopt.experiments.presets import load_config
from esopt.experiments.workdir import Workdir
from esopt.models.config import ModelConfig, SamplingConfig
from esopt.models.decoder import Weights
from esopt.models.errors import UserError
from esopt.models.generation import Batch, Sampler
from esopt.models.pretrained import Pretrained


def evaluate(config: Config | str | None = None, workdir: str | os.PathLike[str] | None = None) -> dict[str, float]:
    """The `eval/` metrics of the config's model or, given a `workdir`, of that run's newest checkpoint.

    Without a `config`, the run's own is used.
    """
    if workdir is not None:
        stored = manifest.read(Workdir(workdir))
        config = load_config(config or manifest.stored_config(stored))
        manifest.note_evaluation_changes(stored, config)
    elif config is None:
        raise UserError("An evaluation needs --config, --workdir or both.")
    config = load_config(config)
    with engines.open_pool(config, "eval") as pool:
        if workdir is None:
            model = Pretrained.find(config.model)
            params = model.weights.load()
        else:
            model, params = trained_model(Workdir(workdir), config.model, None)
        engine = engines.build_engine(config, "eval", pool, model, weight_copies=1)
        return engines.run_evaluation(config, engine, params)[0]


def generate(model: str | os.PathLike[str], prompt: str, *, max_new_tokens: int = 64, dtype: str = "float32") -> str:
    """The greedy reply of `model`, a hub id or folder, to one chat message."""
    sampling = SamplingConfig(max_new_tokens=max_new_tokens)
    found = Pretrained.find(ModelConfig(name=os.fspath(model), dtype=dtype))
    architecture, context = found.architecture, found.chat.opening(prompt)
    if len(context) >= architecture.max_positions:
        raise UserError(
            f"The prompt has {len(context)} tokens, and the model takes {architecture.max_positions} with the "
            "reply. Shorten it."
        )
    sampling = dataclasses.replace(sampling, max_new_tokens=min(max_new_tokens, architecture.max_positions))
    stops = jnp.asarray(found.chat.stop_table(architecture.vocab_size, (), ()))
    batch = Batch(
        Sampler(architecture, sampling, stops, architecture.max_positions),
        Weights(found.weights.load()),
        (1, 1),
    )
    reply = batch.reply({(0, 0): context}, jax.random.split(jax.random.key(0), 1))[0, 0]
    return found.chat.decode(reply.tokens)
