import base64
import json
import re
import shutil

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import esopt
from esopt.experiments.run import jsonl
from esopt.rl.envs.text import sudoku_grids
from tests.support import runs, tiny
from tests.support.runs import ENVS


@pytest.fixture(scope="module")
def finished(model_folder, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("finished") / "run"
    esopt.train(runs.config(model_folder, steps=5), workdir)
    return workdir


def test_the_metrics_of_a_run(finished, model):
    rows = jsonl.read(finished / "metrics.jsonl")
    assert [row["step"] for row in rows] == [0, 1, 2, 3, 4, 5]
    assert [row["step"] for row in rows if {"eval/success", "eval/reward", "weights/distance"} <= row.keys()] == [
        0,
        2,
        4,
        5,
    ]
    always = {
        "train/reward",
        "train/generated_tokens",
        "train/truncations",
        "train/env_errors",
        "time/step_seconds",
    }
    assert all(always | {"es/tied_populations"} <= row.keys() for row in rows[1:])
    assert (rows[1]["es/sigma"], rows[5]["es/sigma"], rows[0]["weights/distance"]) == (0.5, 0.2, 0)
    trained = runs.exported(finished)
    moved = np.concatenate([(trained[name] - start).ravel() for name, start in model.weights.items()])
    assert rows[5]["weights/distance"] == pytest.approx(np.linalg.norm(moved), rel=1e-5)
    assert all((trained[name] != start).any() for name, start in model.weights.items())
    assert sorted(path.name for path in (finished / "checkpoints").iterdir()) == ["4", "5"]


def test_tensorboard_has_the_scalars_and_transcripts(finished):
    events = EventAccumulator(str(finished / "tensorboard")).Reload()
    expected = [row["train/reward"] for row in runs.metrics(finished)[1:]]
    assert [event.value for event in events.Scalars("train/reward")] == pytest.approx(expected)
    assert [event.step for event in events.Tensors("transcripts/0")] == [0, 2, 4, 5]


def test_eval_gives_the_runs_own_figures(finished, model_folder):
    rows, config = runs.metrics(finished), runs.config(model_folder)
    for row, scores in ((rows[0], esopt.evaluate(config)), (rows[-1], esopt.evaluate(config, finished))):
        assert scores == {name: value for name, value in row.items() if name.startswith("eval/")}


@pytest.mark.parametrize("rank", [0, 1])
def test_training_raises_the_held_out_reward(model_folder, tmp_path, rank):
    settings = {"steps": 20, "eval_every": 0, "checkpoint_every": 0, "eval_tasks": 32, "tasks_per_step": 2}
    config = runs.config(
        model_folder, es__rank=rank, es__population=16, es__step_size=0.3, sampling__temperature=0, **settings
    )
    esopt.train(config, tmp_path)
    first, *_, last = runs.metrics(tmp_path)
    assert last["eval/reward"] > first["eval/reward"] + 0.8


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"es__rank": 0, "es__antithetic": False, "es__shaping": "centered_rank", "es__scale": "absolute"},
        {
            "model__dtype": "bfloat16",
            "es__optimizer": "adam",
            "es__decay_to_start": 0.1,
            "es__trainable": "mlp|norm",
        },
    ],
)
def test_replay_rebuilds_the_weights_from_the_seed_log_alone(model_folder, tmp_path, changes):
    assert esopt.train(runs.config(model_folder, **changes), tmp_path / "run")["weights/distance"] > 0
    (tmp_path / "log").mkdir()
    shutil.copy(tmp_path / "run" / "history.jsonl", tmp_path / "log")
    for step in (None, 2):
        replayed = runs.exported(tmp_path / "log", esopt.replay, step=step)
        tiny.assert_identical(replayed, runs.exported(tmp_path / "run", step=step))


def test_a_base_model_may_move_but_not_change(tmp_path):
    esopt.train(runs.config(tiny.write_model(tmp_path / "base")), tmp_path / "run")
    (tmp_path / "base").rename(tmp_path / "moved")
    replayed = runs.exported(tmp_path / "run", esopt.replay, model=tmp_path / "moved")
    tiny.assert_identical(replayed, runs.exported(tmp_path / "run"))
    assert esopt.train(runs.config(tmp_path / "moved"), tmp_path / "run")["step"] == 4
    tiny.write_model(tmp_path / "base", seed=1)
    with pytest.raises(esopt.UserError, match="not those that this run started from"):
        esopt.replay(tmp_path / "run", tmp_path / "out")
    with pytest.raises(esopt.UserError, match=r"contents of model\.name"):
        esopt.train(runs.config(tmp_path / "base"), tmp_path / "run")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda lines: lines[1:], "not a seed log"),
        (lambda lines: [lines[0].replace('"version": 2', '"version": 3'), *lines[1:]], "version 3.*Upgrade"),
        (lambda lines: lines[:2] + lines[3:], "damaged at step 2"),
        (lambda lines: [lines[0], lines[1][:30], *lines[2:]], "Line 2"),
        (lambda lines: [lines[0], json.dumps({"step": 1, "weights": [1]})], "4 finite weights"),
    ],
)
def test_a_damaged_seed_log_is_refused(finished, tmp_path, damage, message):
    (tmp_path / "history.jsonl").write_text("\n".join(damage((finished / "history.jsonl").read_text().splitlines())))
    with pytest.raises(esopt.UserError, match=message):
        esopt.replay(tmp_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("rule", ["zscore", "centered_rank", "none"])
def test_a_constant_reward_moves_nothing_and_says_why(model, tmp_path, caplog, rule):
    config = runs.config(model.folder, env__name=f"{ENVS}:Constant", es__shaping=rule, es__antithetic=False, steps=2)
    assert esopt.train(config, tmp_path / "run")["es/tied_populations"] == 1
    tiny.assert_identical(runs.exported(tmp_path / "run"), model.weights)
    assert "rewards were tied" in caplog.text


def test_excluded_episodes_are_counted_and_the_weights_stay_finite(model_folder, tmp_path):
    faulty = {"env__name": f"{ENVS}:Faulty", "env__args": {"fault": "nan"}, "env__on_error": "exclude"}
    last = esopt.train(runs.config(model_folder, **faulty), tmp_path)
    assert (last["train/env_errors"], last["eval/env_errors"]) == (4, 2)
    assert 0 < last["weights/distance"] < np.inf
    assert "NaN" not in "".join(path.read_text() for path in tmp_path.glob("*.jsonl"))


def test_a_run_compiles_nothing_after_its_first_steps(finished, model_folder, tmp_path, compilations):
    esopt.train(runs.config(model_folder, steps=9, seed=1, es__sigma_start=0.3, es__step_size=0.07), tmp_path)
    assert not compilations


@pytest.mark.draws
def test_text_stays_text_in_the_report(model_folder, tmp_path):
    workdir = tmp_path / "<b>run"
    esopt.train(runs.config(model_folder, env__name=f"{ENVS}:Chatty", steps=1), workdir)
    page = (workdir / "report.html").read_text()
    assert "&lt;script&gt;alert" in page and "<script" not in page and "<b>" not in page
    sources = [source.partition(",") for source in re.findall('(?:src|href)="([^"]*)"', page)]
    assert {kind for kind, _, _ in sources} == {"data:image/svg+xml;base64"}
    assert b"Reward" in base64.b64decode(sources[1][2])


def test_the_papers_sudoku_preset_runs_on_a_puzzle_file(tmp_path):
    for name, seeds in (("train", (0, 1, 2)), ("eval", (3, 4))):
        (tmp_path / name).write_text("\n".join("".join(map(str, sudoku_grids.generate(seed, 1))) for seed in seeds))
    files = {"env.train_file": tmp_path / "train", "env.eval_file": tmp_path / "eval"}
    small = {"steps": 1, "tasks_per_step": 2, "es.population": 2, "sampling.max_new_tokens": 2}
    roomy = tiny.write_model(tmp_path / "base", max_position_embeddings=2048)
    config = esopt.load_config("sudoku_paper", {"model.name": roomy, **files, **small})
    last = esopt.train(config, tmp_path / "run")
    assert (last["eval/episodes"], last["eval/turns"], last["train/truncations"]) == (2, 3, 4)
    with (tmp_path / "train").open("a") as file:
        file.write("\n" + "." * 81)
    with pytest.raises(esopt.UserError, match=r"contents of env\.train_file"):
        esopt.train(config, tmp_path / "run")
