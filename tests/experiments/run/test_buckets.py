"""Work directories in a bucket, against the stand-in in tests/support/buckets.py."""

import json
import signal
import threading

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import esopt
from esopt.experiments.build import engines
from esopt.experiments.run import checkpoints, jsonl, storage
from esopt.experiments.run.workdir import Workdir
from esopt.experiments.sweep import report as sweep_report
from tests.support import buckets, runs, tiny

# It shares its compiled programs with test_resume.py.
RUN = {"es__optimizer": "adam", "es__trainable": "up_proj", "keep_checkpoints": 1}
SWEEP = {
    "steps": 1,
    "sweep.methods": ["es"],
    "sweep.horizons": [1, 2],
    "sweep.seeds": [0],
    "sweep.trials": 0,
    "sweep.variance_batches": 0,
    "sweep.isolate": False,
}


@pytest.fixture
def bucket():
    return buckets.create()


@pytest.fixture(scope="module")
def config(model_folder):
    return runs.config(model_folder, **RUN)


@pytest.fixture(scope="module")
def on_disk(config, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("on_disk") / "run"
    esopt.train(config, workdir)
    return workdir


def saved(bucket):
    return checkpoints.saved_steps(Workdir(bucket.url("run")).checkpoints)


def folders_of_checkpoints(bucket):
    return {name.partition("/")[0] for name in bucket.files("run/checkpoints")}


def test_a_killed_run_resumes_and_serves_every_command(model_folder, config, on_disk, bucket, tmp_path):
    url, task = bucket.url("run"), runs.task_of(4)
    arguments = ["train", f"--workdir={url}", *runs.flags(model_folder, **RUN)]
    assert saved(bucket) == []  # A listing that is about to be stale.
    killed = runs.command(*arguments, TRIP_SEED=task, TRIP_ACTION="SIGKILL")
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert saved(bucket) == [2]
    esopt.train(config, url)
    copy = bucket.download("run", tmp_path / "run")
    runs.assert_same_run(copy, on_disk)
    assert folders_of_checkpoints(bucket) == {"4"}
    events = EventAccumulator(str(copy / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/reward")] == [1, 2, 3, 4]

    for write in (esopt.export, esopt.replay):
        tiny.assert_identical(tiny.read_tensors(write(url, tmp_path / write.__name__)), runs.exported(on_disk))
    assert esopt.evaluate(workdir=url).items() <= runs.metrics(on_disk)[-1].items()
    del bucket.objects["run/report.html"]
    assert str(esopt.report(url)) == f"{url}/report.html" and b"<img" in bucket.files("run")["report.html"]


@pytest.mark.parametrize(
    ("action", "part", "whole"),
    [("write", "4/params/", [2]), ("delete", "2/params/manifest", [4])],
)
def test_a_save_that_is_cut_off(config, on_disk, bucket, tmp_path, caplog, action, part, whole):
    cut = threading.Event()

    def fault(asked, name):
        if asked == action and f"checkpoints/{part}" in name:
            cut.set()
        return 403 if cut.is_set() and asked in ("write", "delete") else None  # As after a kill, nothing is tidied.

    bucket.fault = fault
    with pytest.raises(esopt.UserError, match=r"Cannot use gs://.*checkpoints.*gcloud auth"):
        esopt.train(config, bucket.url("run"))
    assert saved(bucket) == whole and "Traceback" not in caplog.text
    bucket.fault = lambda *_: None
    esopt.train(config, bucket.url("run"))
    assert saved(bucket) == [4]
    runs.assert_same_run(bucket.download("run", tmp_path / "run"), on_disk)


def test_half_of_the_model_files_is_none(bucket, tmp_path):
    config, url = runs.small(steps=1), bucket.url("run")
    bucket.fault = lambda action, name: 403 if action == "delete" or name.endswith("safetensors") else None
    with pytest.raises(esopt.UserError, match=r"model\.safetensors"):
        esopt.train(config, url)
    assert "config.json" in bucket.files("run") and not Workdir(url).has_model_files()
    bucket.fault = lambda *_: None
    esopt.train(config, url)
    assert Workdir(url).has_start()
    replayed, exported = (write(url, tmp_path / write.__name__) for write in (esopt.replay, esopt.export))
    tiny.assert_identical(tiny.read_tensors(replayed), tiny.read_tensors(exported))


@pytest.mark.parametrize(("module", "name"), [(engines, "run_evaluation"), (checkpoints, "save")])
def test_the_newest_command_takes_over(config, bucket, monkeypatch, module, name):
    original, left = getattr(module, name), {}

    def take_over():
        with storage.sole_use(Workdir(bucket.url("run")).path):
            left.update(bucket.objects)

    def overtaken(*arguments):
        if not left:
            (newer := threading.Thread(target=take_over)).start()
            newer.join()
        return original(*arguments)

    monkeypatch.setattr(module, name, overtaken)
    with pytest.raises(esopt.UserError, match="newer command has taken over"):
        esopt.train(config, bucket.url("run"))
    assert bucket.objects == left


@pytest.mark.parametrize("change", [{"seed": 1}, {"model.name": "nobody/nothing"}])
def test_a_command_that_is_refused_takes_nothing_over(config, on_disk, bucket, change):
    bucket.put("run/config.json", (on_disk / "config.json").read_bytes())
    bucket.put("run/.lock", b"another's")
    before = dict(bucket.objects)
    with pytest.raises(esopt.UserError, match=r"seed was 0|Cannot find the model"):
        esopt.train(esopt.load_config(config, change), bucket.url("run"))
    assert bucket.objects == before


def test_a_new_run_that_fails_leaves_nothing(config, bucket):
    bucket.put("run/notes.txt", b"mine")
    with pytest.raises(esopt.UserError, match="NaN"):
        esopt.train(esopt.load_config(config, {"es.optimizer_args": {"b2": 1}}), bucket.url("run"))
    assert bucket.files("run") == {"notes.txt": b"mine"}


@pytest.mark.parametrize(
    ("url", "status", "message"),
    [
        ("gs://absent/run", None, "no bucket gs://absent"),
        ("gs://{}/run", 401, "gcloud auth"),
        ("gs://{}/run", 403, "gcloud auth"),
        ("gs://{}", None, "gs://BUCKET/FOLDER"),
        ("gs://{}/run[1]", None, "gs://BUCKET/FOLDER"),
        ("gs://{}/a/../b", None, "gs://BUCKET/FOLDER"),
        ("ftp://127.0.0.1/run", None, "is a URL"),
    ],
)
def test_a_bucket_that_cannot_be_used(config, bucket, caplog, url, status, message):
    bucket.fault = lambda *_: status
    with pytest.raises(esopt.UserError, match=message):
        esopt.train(config, url.format(bucket.name))
    assert not bucket.objects and "Traceback" not in caplog.text


@pytest.mark.parametrize("write", [esopt.export, esopt.replay])
def test_a_url_is_no_destination(on_disk, bucket, write):
    with pytest.raises(esopt.UserError, match=r"--out=gs://.* is a URL"):
        write(on_disk, bucket.url("out"))


def test_a_log_that_cannot_be_read_is_not_overwritten(bucket):
    log = Workdir(bucket.url("run")).metrics
    jsonl.append(log, [{"step": 0}])
    bucket.fault = lambda action, _: 403 if action == "read" else None
    with pytest.raises(esopt.UserError, match=r"metrics\.jsonl"):
        jsonl.append(log, [{"step": 1}])
    assert bucket.files("run") == {"metrics.jsonl": b'{"step": 0}\n'}


def test_a_local_copy_is_named_after_its_files():
    copy = storage.local_copy({"a": b"1", "b": b"2"})
    assert runs.snapshot(copy) == {copy / "a": b"1", copy / "b": b"2"}
    assert storage.local_copy({"b": b"2", "a": b"1"}) == copy != storage.local_copy({"a": b"2", "b": b"1"})


def test_a_part_that_ends_late_with_an_old_report_writes_it_again(bucket, tmp_path, monkeypatch):
    config, url, write = runs.small(**SWEEP), bucket.url("sweep"), sweep_report._write

    def overtaken(*arguments):
        monkeypatch.setattr(sweep_report, "_write", write)
        esopt.sweep(config, url, part="2/2")
        write(*arguments)

    monkeypatch.setattr(sweep_report, "_write", overtaken)
    rows, expected = esopt.sweep(config, url, part="1/2"), esopt.sweep(config, tmp_path)
    assert [row["success"] for row in rows] == [row["success"] for row in expected]
    files = bucket.files("sweep")
    assert files["results.csv"].count(b"\n") == 3 and b"incomplete" not in files["report.html"]
    for name in ("cells/es-1/seed-0/history.jsonl", "cells/es-2/seed-0/history.jsonl", "sweep.json"):
        assert files[name] == (tmp_path / name).read_bytes()


def test_a_cells_own_process_stops_when_the_sweep_is_taken_over(bucket, capfd):
    left = {}

    def take_over(action, name):
        if action == "read" and name.endswith("seed-0/config.json") and not left:
            bucket.put("sweep/cells/es-1/.lock", b"another's")
            left.update(bucket.objects)

    bucket.fault = take_over
    with pytest.raises(esopt.UserError, match=r"taken over .*es-1"):
        esopt.sweep(runs.small(**SWEEP | {"sweep.isolate": True}), bucket.url("sweep"))
    assert bucket.objects == left and "taken over" not in capfd.readouterr().err
    assert "greedy" in json.loads(bucket.files("sweep")["cells/es-1/start.json"])
