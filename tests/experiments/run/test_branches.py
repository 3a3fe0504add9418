import json
import shutil

import pytest

import esopt
from esopt.experiments.run import jsonl
from tests.support import buckets, runs, tiny

RUN = {"es__trainable": "up_proj", "es__step_size": 1.0, "keep_checkpoints": 1, "eval_sampling__temperature": 1.0}
RUN["eval_tasks"] = 32  # Enough for other weights to score differently.


@pytest.fixture(scope="module")
def trained(model_folder, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("trained") / "run"
    esopt.train(runs.config(model_folder, **RUN, steps=2), workdir)
    return workdir


@pytest.fixture
def parent(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "parent")


def evaluation(row):
    return {name: value for name, value in row.items() if name.startswith("eval/")}


def tasks(workdir):
    return {trace["task_seed"] for trace in jsonl.read(workdir / "traces.jsonl")}


@pytest.mark.parametrize("algorithm", ["es", "grpo"])
def test_a_branch_begins_where_its_parent_ended_with_fresh_noise_and_tasks(parent, tmp_path, algorithm):
    child = tmp_path / "child"
    esopt.train(runs.config(parent, **RUN, steps=2, algorithm=algorithm), child)
    assert evaluation(runs.metrics(child)[0]) == evaluation(runs.metrics(parent)[-1])
    assert evaluation(runs.metrics(child)[0]) != evaluation(runs.metrics(parent)[0])
    tiny.assert_identical(runs.exported(child, step=0), runs.exported(parent))
    recorded = json.loads((child / "config.json").read_text())["parent"]
    assert (recorded["workdir"], recorded["step"]) == (str(parent), 2) and not tasks(child) & tasks(parent)
    if algorithm == "es":
        assert jsonl.read(child / "history.jsonl")[0]["seed"] != jsonl.read(parent / "history.jsonl")[0]["seed"]


def test_it_survives_its_parents_later_training_and_removal(model_folder, parent, tmp_path, monkeypatch):
    config, child, unbroken = runs.config(parent, **RUN), tmp_path / "child", tmp_path / "unbroken"
    esopt.train(config, unbroken)
    with monkeypatch.context() as patch, pytest.raises(esopt.UserError, match="tripped"):
        patch.setenv("TRIP_SEED", str(max(tasks(unbroken))))
        patch.setenv("TRIP_ACTION", "raise")
        esopt.train(config, child)
    esopt.train(runs.config(model_folder, **RUN, steps=3), parent)
    with pytest.raises(esopt.UserError, match=r"contents of model\.name"):
        esopt.train(runs.config(parent, **RUN, model__revision="3"), child)
    shutil.rmtree(parent)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    esopt.train(config, child)
    runs.assert_same_run(child, unbroken)
    assert esopt.train(child / "config.json", child)["step"] == 4
    tiny.assert_identical(runs.exported(child, esopt.replay), runs.exported(child))


def test_the_revision_names_a_step_and_other_commands_take_a_run_too(parent):
    model = esopt.load_model(parent, revision="1")
    tiny.assert_identical(dict(model.weights), runs.exported(parent, esopt.replay, step=1))
    assert esopt.evaluate(runs.config(parent, **RUN)) == esopt.evaluate(workdir=parent)


def test_parent_and_branch_may_be_in_a_bucket(model_folder, parent, tmp_path):
    bucket = buckets.create()
    esopt.train(runs.config(model_folder, **RUN, steps=2), bucket.url("parent"))
    for name, workdir in [(bucket.url("parent"), bucket.url("child")), (parent, tmp_path / "child")]:
        esopt.train(runs.config(name, **RUN, steps=1), workdir)
    for name in bucket.files("parent"):
        del bucket.objects[f"parent/{name}"]
    for name, workdir in [(bucket.url("parent"), bucket.url("child")), (parent, tmp_path / "child")]:
        esopt.train(runs.config(name, **RUN, steps=2), workdir)
    copy = bucket.download("child", tmp_path / "copy")
    assert runs.metrics(copy) == runs.metrics(tmp_path / "child")
    tiny.assert_identical(runs.exported(copy, esopt.replay), runs.exported(tmp_path / "child"))
    scores = esopt.evaluate(workdir=bucket.url("child"), step=1, out=bucket.url("scores/episodes.jsonl"))
    assert scores["eval/reward"] == runs.metrics(tmp_path / "child")[1]["eval/reward"]
    assert bucket.files("scores")["episodes.jsonl"].count(b"\n") == RUN["eval_tasks"]
    esopt.report([bucket.url("child"), tmp_path / "child"], out=bucket.url("scores/page.html"))
    assert b"step 2 of a run of es" not in bucket.files("scores")["page.html"]  # Their parents are alike.


def test_a_branch_takes_neither_its_parents_stop_tokens_nor_its_revision(parent, tmp_path):
    child = tmp_path / "child"
    esopt.train(runs.config(parent, **RUN, steps=2, model__revision="1", sampling__stop_tokens=["7"]), child)
    model = esopt.load_model(esopt.load_config(child / "config.json", {"model.name": child}))
    assert model.revision == "2" and model.chat.stop_ids(()) == [tiny.END]


def test_questions_that_the_parent_trained_on_are_not_called_held_out(model_folder, tmp_path):
    for name, numbers in [("train", range(20)), ("test", range(20, 24))]:
        (tmp_path / f"{name}.csv").write_text("question,answer\n" + "".join(f"{n}+1?,{n + 1}\n" for n in numbers))
    settings = {"env.name": "qa", "env.train_file": tmp_path / "train.csv", "steps": 0, "sampling.max_new_tokens": 1}
    esopt.train(runs.config(model_folder, **settings, env__eval_file=tmp_path / "test.csv"), tmp_path / "parent")
    for name, file in [("same", tmp_path / "test.csv"), ("fifth", None)]:
        esopt.train(runs.config(tmp_path / "parent", **settings, env__eval_file=file), tmp_path / name)
        assert json.loads((tmp_path / name / "config.json").read_text())["held_out"] == (name == "same")


def test_all_runs_of_a_sweep_start_from_one_step_of_the_parent(tmp_path):
    settings = {"sweep.methods": ["es"], "sweep.horizons": [3], "sweep.trials": 0, "sweep.variance_batches": 0}
    settings |= {"sweep.isolate": False, "steps": 1, "model.name": tmp_path / "parent"}
    for seeds in ([0], [0, 1]):
        esopt.train(runs.small(steps=len(seeds)), tmp_path / "parent")
        esopt.sweep(runs.small(**settings, sweep__seeds=seeds), tmp_path / "sweep")
    stored = [json.loads(path.read_text()) for path in (tmp_path / "sweep").glob("cells/*/seed-*/config.json")]
    assert [each["parent"]["step"] for each in stored] == [1, 1]
