"""The one training loop. It knows no algorithm by name."""

import contextlib
import math
import os
import sys
import time
from collections.abc import Mapping

import jax
import numpy as np

from esopt.experiments import budget, checkpoints, engines, progress, report, signals
from esopt.experiments.config import Config
from esopt.experiments.loading import load_config
from esopt.experiments.startup import Run, open_run
from esopt.experiments.workdir import Workdir
from esopt.models.decoder import Params
from esopt.models.errors import UserError, within_memory
from esopt.rl import trajectory
from esopt.rl.algorithm import Clock


def train(config: Config | str, workdir: str | os.PathLike[str]) -> dict[str, float]:
    """Trains in `workdir`, or resumes the run that is there, and returns the last step's metrics.

    On SIGTERM or Ctrl-C it saves the last finished step and raises a KeyboardInterrupt.
    """
    return run_to_end(load_config(config), Workdir(workdir))


def run_to_end(config: Config, workdir: Workdir, quiet: bool = False) -> dict[str, float]:
    """A `quiet` run, as in a sweep, leaves no progress lines and writes no report."""
    with open_run(config, workdir) as run, signals.stop_requests() as may_continue:
        run.train_engine = engines.stoppable(run.train_engine, may_continue)
        run.eval_engine = engines.stoppable(run.eval_engine, may_continue)
        try:
            with within_memory():
                _take_steps(run, quiet)
        except (UserError, signals.Stopped):
            # Keeps the finished steps, unless a half-done update has consumed part of the state.
            if run.step > 0 and not any(tensor.is_deleted() for tensor in jax.tree.leaves(run.state)):
                _save(run)
                with contextlib.suppress(UserError):  # It must not hide why the run stopped.
                    report.write(run.workdir)
            raise
        _save(run)
        if not quiet:
            report.write(run.workdir)
        assert run.logbook.last_row is not None
        return run.logbook.last_row


def _take_steps(run: Run, quiet: bool) -> None:
    planned = budget.planned_steps(run.config, run.step, run.metrics)
    with progress.bar(
        total=planned, initial=run.step, leave=not quiet, disable=quiet and not sys.stderr.isatty()
    ) as bar:
        row = run.logbook.last_row or _finish_step(run, quiet)
        while not budget.is_finished(run.config, row):
            _update(run)
            bar.total = budget.planned_steps(run.config, run.step, run.metrics)
            bar.set_postfix(reward=f"{run.metrics['train/reward']:.3f}", refresh=False)
            bar.update()
            row = _finish_step(run, quiet)


def _update(run: Run) -> None:
    config = run.config
    clock = Clock(run.step, budget.planned_steps(config, run.step, run.metrics))
    with budget.stopwatch() as seconds:
        state, result = run.algorithm.step(run.state, clock, engines.player(config, run.train_engine, run.step))
        scores = {f"train/{name}": value for name, value in trajectory.summarise(result.episodes).items()}
        metrics = scores | result.metrics | seconds()
    if result.history is not None:
        run.logbook.add_history(result.history)  # First, so that no checkpoint is ever ahead of it.
    run.state, run.step, run.metrics = state, run.step + 1, metrics | budget.totals(run.metrics, metrics)
    if budget.is_due(run.step, config.checkpoint_every):
        _save(run)


def _finish_step(run: Run, quiet: bool) -> dict[str, float]:
    """Evaluates if that is due, and writes and returns the step's row."""
    config = run.config
    row = {"step": run.step, **run.metrics}
    episodes: list[trajectory.Trajectory] = []
    if budget.is_evaluated(config, run.step, run.metrics):
        started = time.perf_counter()
        scores, episodes = engines.run_evaluation(config, run.eval_engine, run.state.params)
        row |= scores | _distance(run.state.params, run.model.weights)
        row["time/eval_seconds"] = time.perf_counter() - started
        if not quiet:
            progress.say(
                f"step {run.step}: held-out success {scores['eval/success']:.1%}, reward {scores['eval/reward']:.3f}"
            )
    run.logbook.finish_step(row, episodes[: config.transcripts])
    return row


def _save(run: Run) -> None:
    # A save that failed is not tried again: Orbax's threads may still be writing it.
    if run.step not in (run.last_save, *checkpoints.saved_steps(run.workdir.checkpoints)):
        run.last_save = run.step
        checkpoints.save(run.workdir.checkpoints, run.step, run.state, run.metrics, run.config.keep_checkpoints)


def _distance(params: Params, start: Mapping[str, np.ndarray]) -> dict[str, float]:
    """The L2 distance over all tensors. `start` is read from disk, one tensor at a time."""
    moved = norm = 0.0
    for name, stored in start.items():
        original = stored.astype(np.float32, copy=False)
        moved += np.square(np.array(params[name], np.float32) - original).sum(dtype=np.float64)
        norm += np.square(original).sum(dtype=np.float64)
    return {"weights/distance": math.sqrt(moved), "weights/relative_distance": math.sqrt(moved / norm)}
