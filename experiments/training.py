"""The one training loop. It knows no algorithm by name."""

import contextlib
import dataclasses
import functools
import math
import os
import sys
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import tqdm

from esopt.experiments import checkpoints, engines, report, signals
from esopt.experiments.config import Config
from esopt.experiments.presets import load_config
from esopt.experiments.startup import Run, open_run
from esopt.experiments.workdir import Workdir
from esopt.models.decoder import Params
from esopt.models.errors import UserError, within_memory
from esopt.rl import seeds, trajectory


def train(config: Config | str, workdir: str | os.PathLike[str]) -> dict[str, float]:
    """Trains in `workdir`, or resumes the run that is there, and returns the last step's metrics.

    On SIGTERM or Ctrl-C it saves the last finished step and raises a KeyboardInterrupt.
    """
    with open_run(load_config(config), Workdir(workdir)) as run, signals.stop_requests() as may_continue:
        run.train_engine = dataclasses.replace(run.train_engine, may_continue=may_continue)
        run.eval_engine = dataclasses.replace(run.eval_engine, may_continue=may_continue)
        try:
            with within_memory():
                _take_steps(run)
        except (UserError, signals.Stopped):
            # Keeps the finished steps, unless a half-done update has consumed the weights.
            if run.step > 0 and not any(tensor.is_deleted() for tensor in run.state.params.values()):
                _save(run)
                with contextlib.suppress(UserError):  # It must not hide why the run stopped.
                    report.write(run.workdir)
            raise
        _save(run)
        report.write(run.workdir)
        assert run.logbook.last_row is not None
        return run.logbook.last_row


class _Progress:
    """Standard error, except that a closed pipe or a full log file does not end the run."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            sys.stderr.write(text)
            sys.stderr.flush()

    def flush(self) -> None:
        self.write("")


def _take_steps(run: Run) -> None:
    with tqdm.tqdm(total=run.config.steps, initial=run.step, unit="step", dynamic_ncols=True, file=_Progress()) as bar:
        if run.logbook.last_row is None:
            _finish_step(run, bar)
        while run.step < run.config.steps:
            bar.unpause()
            _update(run)
            bar.set_postfix(reward=f"{run.metrics['train/reward']:.3f}", refresh=False)
            bar.update()
            _finish_step(run, bar)


def _update(run: Run) -> None:
    config, started = run.config, time.perf_counter()
    play = functools.partial(
        run.train_engine.run,
        seeds=seeds.training_tasks(config.seed, run.step, config.tasks_per_step),
        key=seeds.stream_key(config.seed, seeds.Stream.TRAINING_SAMPLES, run.step),
    )
    state, result = run.algorithm.step(run.state, run.step, play)
    if result.history is not None:
        run.logbook.add_history(result.history)  # First, so that no checkpoint is ever ahead of it.
    run.state, run.step = state, run.step + 1
    run.metrics = {
        **{f"train/{name}": value for name, value in trajectory.summarise(result.episodes).items()},
        **result.metrics,
        "time/step_seconds": time.perf_counter() - started,
    }
    if _is_due(run.step, config.checkpoint_every):
        _save(run)


def _finish_step(run: Run, bar: tqdm.tqdm) -> None:
    """Evaluates if that is due, and writes the step's row."""
    config = run.config
    row = {"step": run.step, **run.metrics}
    episodes: list[trajectory.Trajectory] = []
    if run.step in (0, config.steps) or _is_due(run.step, config.eval_every):
        started = time.perf_counter()
        scores, episodes = engines.run_evaluation(config, run.eval_engine, run.state.params)
        row |= scores | _distance(run.state.params, run.model.weights)
        row["time/eval_seconds"] = time.perf_counter() - started
        summary = f"step {run.step}: held-out success {scores['eval/success']:.1%}, reward {scores['eval/reward']:.3f}"
        bar.write(summary, file=bar.fp)
    run.logbook.finish_step(row, episodes[: config.transcripts])


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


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
