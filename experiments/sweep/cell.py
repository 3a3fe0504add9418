"""Runs one cell: the start, the tuning stage, the reported runs and the gradient variance.

As `python -m esopt.experiments.sweep.cell WORKDIR CELL start|all TOKENS`, it stops when its standard input is closed.
"""

import json
import logging
import os
import signal
import statistics
import sys
import threading
from collections.abc import Callable
from typing import Any

from esopt.core import faults, user_code
from esopt.core.errors import Diverged, Unreachable, UserError, within_memory
from esopt.experiments import evaluate, train
from esopt.experiments.configs.schema import GROUP_OF, Config
from esopt.experiments.run import budget, jsonl, manifest, memory, preemption, progress, scores, storage
from esopt.experiments.run.storage import AnyPath
from esopt.experiments.run.workdir import Workdir
from esopt.experiments.sweep import diagnostics, results, variance
from esopt.experiments.sweep import store as files
from esopt.experiments.sweep.plan import Cell
from esopt.experiments.sweep.store import Store
from esopt.rl.diagnostics import skill_audit
from esopt.rl.envs import device_protocol, registry

_UNTRUNCATED = {"eval_sampling.top_k": 0, "eval_sampling.top_p": 1.0, "eval_sampling.min_p": 0.0}


def is_done(store: Store, cell: Cell) -> bool:
    has_runs = all(store.result(store.run(cell, seed)).exists() for seed in cell.seeds)
    return has_runs and not _needs_variance(store, cell)


def _needs_variance(store: Store, cell: Cell) -> bool:
    return (store.read_note(cell, "variance") or {}).get("batches", 0) < cell.variance_batches


def record_failure(store: Store, cell: Cell, what: str, cause: str) -> None:
    path = store.note(cell, "failures")
    files.write(path, (files.read(path) or {}) | {what: cause})
    progress.say(f"{cell.name}, {what}, failed: {cause}")


def run(store: Store, cell: Cell, only_start: bool = False) -> bool:
    """Does what is not done yet. A failure is recorded, and what does not depend on it goes on.

    Returns whether a failure was an outage, which may be over at the next try.
    """
    outages = []

    def attempt(what: str, path: AnyPath, work: Callable[..., dict[str, Any]], *arguments: Any) -> Any:
        try:
            return _cached(path, work, *arguments)
        except Exception as error:
            outages.append(_is_outage(error))
            record_failure(store, cell, what, str(error) if isinstance(error, UserError) else user_code.describe(error))
            return None

    start = attempt("the start", store.note(cell, "start"), _describe_start, store, cell)
    if not start or only_start:
        return any(outages)
    path = store.note(cell, "tuning")
    tuning = attempt("tuning", path, _tune, store, cell)
    if tuning and tuning["chosen"] not in ({}, *cell.candidates):  # The folder may be someone else's.
        record_failure(store, cell, "tuning", f"{path} chose no candidate of this sweep. Delete it.")
        return False
    for seed in cell.seeds if tuning else ():
        folder, config = store.run(cell, seed), cell.config(tuning["chosen"] | {"seed": seed})
        is_new = not store.result(folder).exists()  # The weights of earlier runs were meant to be kept.
        if attempt(f"seed {seed}", store.result(folder), _train, config, folder) and is_new and not cell.keep_weights:
            storage.remove(Workdir(folder).checkpoints)
    if _needs_variance(store, cell):
        path = store.note(cell, "variance")
        path.unlink(missing_ok=True)
        # Untuned, so that only the horizon differs from cell to cell.
        attempt("the gradient variance", path, variance.measure, cell.config({}), cell.variance_batches)
    return any(outages)


def _is_outage(error: Exception) -> bool:
    return isinstance(error, Unreachable) if isinstance(error, UserError) else faults.is_passing_io(error)


def _cached(path: AnyPath, work: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    """`work(*arguments)`, which is stored at `path` and never done twice."""
    if not path.exists():
        with within_memory():
            files.write(path, work(*arguments))
    return files.read(path)


def _describe_start(store: Store, cell: Cell) -> dict[str, Any]:
    """The greedy and sampled scores before training, which show a gain that is only sharpening. One per horizon."""
    for other in map(store.cell, store.read_manifest()["cells"]):
        # A cell without runs may still have notes from earlier settings.
        is_shared = other.horizon == cell.horizon and store.has_runs(other)
        if is_shared and (described := store.read_note(other, "start")):
            return described
    config = cell.config({})
    on_device = registry.is_on_device(config.env)
    variant = getattr(device_protocol.load(config.env, "eval").env, "variant", None) if on_device else None
    return {
        "variant": variant and str(variant),
        "greedy": evaluate.evaluate(cell.config({"eval_sampling.temperature": 0.0})),
        "sampled": evaluate.evaluate(cell.config({"eval_sampling.temperature": 1.0, **_UNTRUNCATED})),
    }


def _train(config: Config, folder: AnyPath) -> dict[str, Any]:
    memory.reset_host_peak()
    workdir = Workdir(folder)
    train.run_to_end(config, workdir, quiet=True)
    rows = scores.without_guesses(jsonl.read(workdir.metrics))
    evaluated = [row for row in rows if "eval/reward" in row]
    keys = [key for key in ("success", "reward") if all(f"eval/{key}" in row for row in evaluated)]
    curve = [_spent(row) | {key: row[f"eval/{key}"] for key in keys} for row in evaluated]
    series = {
        name: points
        for name in diagnostics.TITLES
        if (points := [(_spent(row)[config.budget.unit], row[name]) for row in rows if name in row])
    }
    progress.say(f"{folder.parent.name}, {folder.name}: {scores.in_words(evaluated[-1])}")
    described = manifest.read(workdir)
    weights = (described["inputs"]["model.name"] or {}).get("weights", config.writer.model)
    sources = {name: digest for name, digest in described["conditions"].items() if "'s source" in name}
    return {
        "peak_memory_mb": round(memory.peak_bytes() / 1e6),
        "inputs": {"weights": weights, **sources},
        "curve": curve,
        "series": series,
        "audit": skill_audit.by_length(jsonl.read(workdir.reads)),
        **results.limits_of(rows, described),
    }


def _spent(row: dict[str, float]) -> dict[str, float]:
    return {unit: row.get(total, 0) for unit, (_, total) in budget.COSTS.items()}


def _tune(store: Store, cell: Cell) -> dict[str, Any]:
    """Picks the best candidate, on seeds and tasks that are not reported. A trial that diverges loses."""
    budgeted = cell.config({}).budget
    assert budgeted.amount is not None
    amount = budgeted.amount * cell.tuning_share
    shared = {"eval_split": "validation", "budget.amount": amount, "collapse.every": 0}
    if cell.tuning_tasks:
        shared["eval_tasks"] = cell.tuning_tasks
    if (target := budgeted.target_reward) is None:
        shared |= {"budget.evaluations": 0, "eval_every": 0}
    trials: list[dict[str, Any]] = []
    for number, candidate in enumerate(cell.candidates):
        trials.append({"overrides": candidate})
        try:
            ends, misses = [], 0
            for seed in cell.tuning_seeds:
                folder, config = store.trial(cell, number, seed), cell.config(candidate | shared | {"seed": seed})
                ends.append(_cached(store.result(folder), _train, config, folder)["curve"][-1])
                storage.remove(Workdir(folder).checkpoints)
                if target is not None and ends[-1]["reward"] < target:
                    ends[-1][budgeted.unit], misses = amount, misses + 1
                    if any(misses > other.get("misses", misses) for other in trials):
                        break  # It has lost, whatever the other seeds do.
            keys = [key for key in ends[0] if all(key in end for end in ends)]
            trials[-1] |= {key: statistics.fmean(end[key] for end in ends) for key in keys}
            trials[-1] |= {} if target is None else {"misses": misses}
        except Diverged as error:
            trials[-1]["failure"] = str(error)
            progress.say(f"{cell.name}, trial {number}, diverged.")
    finished = [trial for trial in trials if "failure" not in trial]
    if trials and not finished:
        raise UserError(trials[0]["failure"])
    if cell.settings["algorithm"] not in GROUP_OF and len(finished) == len(trials) > 1:
        _check_trials_differ(store, cell)

    def merit(trial: dict[str, Any]) -> tuple[float, ...]:
        if target is None:
            return trial["success"] if all("success" in each for each in finished) else 0, trial["reward"]
        # A miss might never have arrived, so no luck on another seed makes up for it.
        return -trial["misses"], -trial[budgeted.unit], trial["reward"]

    return {"chosen": max(finished, key=merit)["overrides"] if finished else {}, "trials": trials}


def _check_trials_differ(store: Store, cell: Cell) -> None:
    """A user's algorithm may not read the field that is tuned, and would then pass for tuned."""
    folders = (store.trial(cell, number, cell.tuning_seeds[0]) for number in range(len(cell.candidates)))
    distance, *others = {jsonl.read(Workdir(folder).metrics)[-1].get("weights/distance") for folder in folders}
    if distance and not others:
        raise UserError(
            f"All trials ended with the same weights, so {cell.method} does not read {', '.join(cell.candidates[-1])}. "
            "Give it a step_size_setting or sweep.candidates that it reads, and sweep in a new --workdir."
        )


def _stop_with_parent() -> None:
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def main(workdir: str, name: str, stage: str, tokens: str) -> int:
    storage.tokens.set(json.loads(tokens))  # The parent's bucket locks, so that a takeover stops us too.
    logging.basicConfig(format="%(message)s", level=logging.WARNING, force=True)  # Orbax has set a format.
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        store = Store(workdir)
        met_outage = run(store, store.cell(name), only_start=stage == "start")
    except KeyboardInterrupt:
        return preemption.STOPPED_STATUS
    except storage.TakenOver:  # The parent will report it.
        return 1
    except UserError as error:  # Not even the failure could be written.
        progress.say(str(error))
        return preemption.LOST_CONTACT_STATUS if _is_outage(error) else 1
    return preemption.LOST_CONTACT_STATUS if met_outage else 0


if __name__ == "__main__":
    status = 1
    try:
        sys.exit(status := main(*sys.argv[1:]))
    finally:
        preemption.exit_soon(status)
