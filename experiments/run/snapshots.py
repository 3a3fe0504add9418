"""A run's weights at one of its steps: from a checkpoint, from the seed log, or the starting ones."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import optax
from absl import logging

from esopt.core.errors import UserError
from esopt.distributed import multihost
from esopt.experiments.build import factory
from esopt.experiments.configs.load import from_settings
from esopt.experiments.configs.schema import PROMPT_LEARNERS
from esopt.experiments.run import checkpoints, jsonl, manifest
from esopt.experiments.run.workdir import Workdir
from esopt.models import lora
from esopt.models.config import LoRAConfig, ModelConfig
from esopt.models.decoder import Params
from esopt.models.hf.export import Source
from esopt.models.model import Model
from esopt.seed_log import SeedLog

BEST = "best"
Step = int | str | None  # A number, best, or the newest checkpoint.
Location = str | os.PathLike[str] | None


class Snapshot(NamedTuple):
    model: Model  # With the run's own config and tokenizer files.
    read: Source  # The tensors, without any adapters.
    adapters: Params

    def params(self) -> Params:
        return dict(self.read(list(self.model.abstract_params))) | self.adapters

    def merged(self, names: Sequence[str]) -> Params:
        params = {**self.read(names), **self.adapters}
        return {name: lora.merged(params, name) for name in names}


def check_has_weights(workdir: Workdir, stored: dict[str, Any]) -> None:
    if not manifest.trains_weights(stored):
        result = next((path.name for path in workdir.documents if path.exists()), "text")
        raise UserError(f"The run in {workdir.path} trains no weights, so it has none to give. Its result is {result}.")


def step_number(workdir: Workdir, step: int | str) -> int:
    if str(step).lower() == BEST:
        rows = multihost.on_process_zero(lambda: jsonl.read(workdir.metrics))
        if not (chosen := [row["best/step"] for row in rows if "best/step" in row]):
            raise UserError(f"The run in {workdir.path} has no best checkpoint. Train with --config.keep_best.")
        return int(chosen[-1])
    if not str(step).removeprefix("-").isdecimal():
        raise UserError(f"A run's step is a whole number or {BEST}, not {step!r}.")
    return int(step)


def find_step(workdir: Workdir, stored: dict[str, Any], wanted: Step) -> int:
    saved = checkpoints.shared_steps(workdir.checkpoints)
    if wanted is None and not saved:
        raise UserError(
            f"{workdir.path} has no checkpoint. Train further or, for ES, use `esopt replay`. A sweep's finished run "
            "keeps one only with sweep.keep_weights."
        )
    if (step := saved[-1] if wanted is None else step_number(workdir, wanted)) in saved:
        logging.warning("Using the checkpoint of step %d.", step)
        return step
    logged = multihost.on_process_zero(lambda: len(jsonl.read(workdir.history)[1:]))
    has_text = stored["config"].get("algorithm") in PROMPT_LEARNERS  # Only checkpoints hold that.
    if has_text or not 0 <= step <= logged:
        others = "" if has_text else f" Steps 0 to {logged} can be rebuilt." if logged else " Step 0 is the start."
        raise UserError(f"{workdir.path} has checkpoints of steps {saved}, not of {step}.{others}")
    return step


def find_base(workdir: Workdir, config: ModelConfig, fingerprint: str, moved_to: Location) -> Model:
    """The model that the run started from. `config` has its name, commit and type."""
    if moved_to is not None:
        return Model.find(dataclasses.replace(config, name=os.fspath(moved_to), revision=None))
    return Model(config, workdir.local_start(fingerprint)) if workdir.has_start() else Model.find(config)


def base_model(workdir: Workdir, stored: dict[str, Any], moved_to: Location = None) -> Model:
    config = dataclasses.replace(manifest.stored_config(stored).model, revision=stored.get("model_revision"))
    fingerprint = stored["inputs"]["model.name"]["weights"]
    remedy = "Name it with --model."
    try:
        base = find_base(workdir, config, fingerprint, moved_to)
    except UserError as error:
        raise UserError(f"{error} This needs the model that the run started from. {remedy}") from error
    if base.weights.fingerprint != fingerprint:
        raise UserError(
            f"The run in {workdir.path} did not start from {base.address}, and its base is needed. {remedy}"
        )
    return base


def custom_optimizer(workdir: Workdir, log: SeedLog, algorithm: str | None) -> optax.GradientTransformation | None:
    """Only the user's code can make it. The folder may be someone else's, so it does not choose what is run."""
    if not log.optimizer_trace:
        return None
    settings = manifest.read(workdir)["config"]
    if algorithm is None:
        raise UserError(
            f"This run has an optimizer from the code {settings['algorithm']}, which a replay must run. If you trust "
            "that code, name it with --algorithm."
        )
    return getattr(factory.make(from_settings(settings | {"algorithm": algorithm})), "custom_optimizer", None)


def lora_of(stored: dict[str, Any]) -> LoRAConfig | None:
    settings = stored.get("lora")
    return settings and LoRAConfig(**settings | {"target_modules": tuple(settings["target_modules"])})


def at(
    workdir: Workdir,
    stored: dict[str, Any],
    config: ModelConfig,
    step: int,
    moved_to: Location = None,
    algorithm: str | None = None,
) -> Snapshot:
    """In the type of `config`, on the current mesh. A checkpoint of whole weights needs no base model."""
    if damaged := manifest.damaged_model_file(workdir, stored):
        raise UserError(
            f"{workdir.model_files / damaged} is not the file that the run began with. Restore it from the base model, "
            "or run the same `esopt train` again, which does that."
        )
    model, adapted = Model(config, workdir.local_model_files()), lora_of(stored)
    like, is_saved = model.abstract_params, step in checkpoints.shared_steps(workdir.checkpoints)
    restore = functools.partial(checkpoints.restore_params, workdir.checkpoints, step)
    if is_saved and not adapted:
        return Snapshot(model, lambda names: restore({name: like[name] for name in names}), {})
    base, replayed = base_model(workdir, stored, moved_to), None
    if step and not is_saved:
        log = SeedLog.parse(multihost.on_process_zero(lambda: jsonl.read(workdir.history)), str(workdir.history))
        logging.warning("Replaying %d steps of the seed log.", step)
        replayed = log.replay(base, step, custom_optimizer(workdir, log, algorithm))

    def read(names: Sequence[str]) -> Params:
        tensors = replayed(names) if replayed else {name: base.weights.on_devices(name) for name in names}
        return {name: tensors[name].astype(model.config.dtype) for name in names}

    return Snapshot(model, read, restore(lora.abstract(adapted, like)) if adapted and is_saved else {})
