"""The tests marked `slurm` start a real one. The others run the batch script among stand-ins."""

import csv
import json
import os
import subprocess
import sys

import pytest

import esopt
from tests.launch import slurm_cluster
from tests.launch.launching import HOSTILE, TRAIN, assert_refused, launch, program, until
from tests.support import runs, tiny

SWEEP = ["sweep", "--config=lock", "--workdir=w", "--config.sweep.methods=es,grpo", "--config.sweep.horizons=4"]
# In place of Python. It notes its arguments and environment, and exits with $STATUS.
RECORDER = """
import json, os, sys
name = "task-" + os.environ.get("SLURM_ARRAY_TASK_ID", os.environ["SLURM_PROCID"])
with open(name, "a") as file:
    print(json.dumps([sys.argv[4:], dict(os.environ)]), file=file)
sys.exit(int(os.environ.get("STATUS", 0)))
"""
STAND_INS = {
    "sbatch": 'printf "%s\\n" "$@" > options; cat > script; echo "42;cluster"',
    "srun": 'while [[ $1 == --* ]]; do shift; done; SLURM_PROCID=3 SLURM_LOCALID=1 exec "$@"',
    "squeue": 'echo "$STATE"',
    "scontrol": 'if [ "$1" = show ]; then printf "node7\\nnode8\\n"; else echo "$@"; fi',
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@pytest.fixture
def recorder(tmp_path):
    return program(tmp_path / "recorder", RECORDER)


@pytest.fixture
def stand_ins(tmp_path, monkeypatch, recorder):
    for name, source in STAND_INS.items():
        program(tmp_path / "bin" / name, source, "/bin/bash")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setattr(sys, "executable", str(recorder))


def run_script(**environment):
    environment = os.environ | {"SLURM_JOB_ID": "42", "STATE": "RUNNING"} | environment
    return subprocess.run(["bash", "script"], env=environment, capture_output=True, text=True)


def recorded(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_task_on_the_second_node(capsys, stand_ins, project):
    flags = ["slurm", "--minutes=60", "--nodes=2", "--tasks_per_node=2", "--gpus_per_node=a100:4", "--sbatch=--qos=a b"]
    inner = [*TRAIN[:2], f"--workdir={HOSTILE}"]
    _, preview, _ = launch(capsys, *flags, "--dry_run", "--", *inner)
    assert not list(project.iterdir())
    subprocess.run(["bash", "-c", preview], check=True, capture_output=True)
    previewed = runs.snapshot(project)
    assert launch(capsys, *flags, "--", *inner) == (0, "42\n", "") and runs.snapshot(project) == previewed

    wanted = {
        "--nodes=2",
        "--gpus-per-node=a100:4",
        "--signal=TERM@120",
        "--requeue",
        "--open-mode=append",
        "--qos=a b",
    }
    assert wanted <= set((project / "options").read_text().splitlines())
    assert run_script(CUDA_VISIBLE_DEVICES="0,1,2,3").returncode == 0
    ((argv, seen),) = recorded(project / "task-3")
    assert argv == inner and seen["CUDA_VISIBLE_DEVICES"] == "2,3"
    assert [seen[f"ESOPT_{name}"] for name in ("COORDINATOR", "PROCESSES", "PROCESS_ID")] == ["node7:20042", "4", "3"]


@pytest.mark.parametrize(
    ("status", "state", "restarts", "requeued"),
    [
        (75, "RUNNING", 1, True),
        (69, "RUNNING", 1, True),
        (75, "RUNNING", 2, False),
        (75, "COMPLETING", 0, False),
        (1, "RUNNING", 0, False),
        (134, "RUNNING", 0, False),
    ],
)
def test_a_stop_or_an_outage_is_requeued(capsys, stand_ins, status, state, restarts, requeued):
    launch(capsys, "slurm", "--minutes=60", "--max_restarts=2", "--", *TRAIN)
    finished = run_script(STATUS=str(status), STATE=state, SLURM_RESTART_COUNT=str(restarts))
    assert (finished.returncode, finished.stdout) == (status, "requeue 42\n" * requeued)


@pytest.mark.parametrize(
    ("status", "a_task_fails_for_good", "requeued"),
    [(69, False, True), (134, False, True), (137, False, True), (139, False, False), (69, True, False)],
)
def test_a_lost_peer_is_requeued_unless_its_fault_will_recur(
    capsys, stand_ins, tmp_path, project, status, a_task_fails_for_good, requeued
):
    mark = 'touch "$ESOPT_FAILURE_MARK"; ' * a_task_fails_for_good
    program(tmp_path / "bin" / "srun", f"{mark}exit {status}", "/bin/sh")  # The highest status of its tasks.
    launch(capsys, "slurm", "--minutes=60", "--nodes=2", "--", *TRAIN)
    finished = run_script()
    assert (finished.returncode, finished.stdout) == (status, "requeue 42\n" * requeued)
    assert not list(project.glob(".*"))


@pytest.mark.parametrize(("failures", "said"), [(2, "requeue 42\n"), (3, "esopt: Not requeued")])
def test_a_busy_controller_is_asked_again(capsys, stand_ins, tmp_path, failures, said):
    program(tmp_path / "bin" / "sleep", "", "/bin/sh")
    program(
        tmp_path / "bin" / "squeue", f"echo >> asked; [ $(wc -l < asked) -gt {failures} ] && echo RUNNING", "/bin/sh"
    )
    launch(capsys, "slurm", "--minutes=60", "--", *TRAIN)
    finished = run_script(STATUS="75")
    assert finished.returncode == 75 and (finished.stdout + finished.stderr).startswith(said)


def test_a_sweep_is_an_array_whose_tasks_requeue_only_themselves(capsys, stand_ins, project):
    launch(capsys, "slurm", "--minutes=60", "--", *SWEEP)
    assert "--array=1-2\n" in (project / "options").read_text()
    assert run_script(STATUS="75", SLURM_ARRAY_JOB_ID="42", SLURM_ARRAY_TASK_ID="2").stdout == "requeue 42_2\n"
    ((argv, seen),) = recorded(project / "task-2")
    assert argv[-1] == "--part=2/2" and "ESOPT_COORDINATOR" not in seen


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--minutes=3 -- TRAIN", "Use at least 4"),
        ("--nodes=3 --gpus_per_node=4 -- TRAIN --config.es.population=16", "12 or 24"),
        ("--gpus_per_node=4 --tasks_per_node=3 -- TRAIN", "one of 1, 2, 4"),
        ("--gpus_per_node=many -- TRAIN", "like 4 or a100:4"),
        ("--sbatch=--nodes=2 -- TRAIN", "cannot pass on --nodes"),
        ("--sbatch=--gres=gpu:2 -- TRAIN", "Use --gpus_per_node"),
        ("--sbatch=--array=1-3 -- TRAIN", "Only a sweep"),
        ("-- TRAIN --workdir=s3://b/w", "URL that cannot be used"),
        ("-- TRAIN --config.env.train_file=none.jsonl", "There is no file none.jsonl"),
        ("--sbatch=-N2 -- TRAIN", "one long option"),
        (f"--nodes=2 -- {' '.join(SWEEP)}", "Leave out --nodes"),
    ],
)
def test_a_mistake_is_refused(capsys, stand_ins, line, message):
    assert_refused(capsys, f"slurm --minutes=60 {line}", message)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with slurm_cluster.running(tmp_path_factory.mktemp("slurm")) as started:
        yield started


def submit(cluster, *arguments, python=sys.executable, **environment):
    """The job runs `python`."""
    code = f"import sys; from esopt.launch import cli; sys.executable = {str(python)!r}; cli.main()"
    command = [sys.executable, "-P", "-c", code, "launch", "slurm", "--minutes=60", *arguments]
    return cluster.call(*command, PYTHONPATH=str(runs.ROOT), **environment)


def restart_now(cluster, job):
    """SLURM holds a requeued job back for two minutes. Within the same second, its credential would be refused."""
    until(lambda: "PENDING" in cluster.states(job) and cluster.field(job, "Reason") == "BeginTime", 120, 0.5)
    cluster.call("scontrol", "update", f"JobId={job}", "StartTime=now+3")


@pytest.mark.slurm
def test_real_slurm_has_only_loopback(cluster):
    assert [link["ifname"] for link in json.loads(cluster.call("ip", "--json", "link", "show", "up"))] == ["lo"]
    daemons = cluster.call("ss", "--listening", "--tcp", "--processes")
    assert "slurmctld" in daemons and '"slurmd"' in daemons


@pytest.mark.slurm
def test_real_slurm_passes_on_hostile_arguments(cluster, recorder, project):
    inner = [*TRAIN[:2], f"--workdir={HOSTILE}"]
    job = submit(cluster, "--tasks_per_node=2", "--", *inner, python=recorder)
    assert cluster.ended(job) == ["COMPLETED"] and not (project / "hacked").exists()
    for task in "01":
        ((argv, seen),) = recorded(project / f"task-{task}")
        assert argv == inner and seen["ESOPT_PROCESS_ID"] == task and seen["ESOPT_COORDINATOR"].startswith("127.0.0.1:")


@pytest.mark.slurm
def test_real_slurm_runs_an_array_and_caps_the_restarts(cluster, recorder, project):
    job = submit(cluster, "--max_restarts=1", "--", *SWEEP, python=recorder, STATUS="75")
    for task in "12":
        restart_now(cluster, f"{job}_{task}")
    assert cluster.ended(job) == ["FAILED"] * 2
    for task in "12":
        assert [argv[-1] for argv, _ in recorded(project / f"task-{task}")] == [f"--part={task}/2"] * 2
        assert "--max_restarts=1 is used up" in (project / f"slurm-{job}_{task}.out").read_text()


def held_run(cluster, model_folder, project, *flags):
    """A job that has come to its third step, and waits there while the file `gate` exists."""
    inner = ["train", "--workdir=run", *runs.flags(model_folder)]
    trip = {"TRIP_SEED": runs.task_of(3), "TRIP_ACTION": str(project / "gate")}
    job = submit(cluster, *flags, "--", *inner, **trip)
    until(lambda: (project / "gate").exists() or cluster.states(job) == ["FAILED"], 300, 0.5)
    assert (project / "gate").exists(), (project / f"slurm-{job}.out").read_text()
    return job


@pytest.mark.slurm
@pytest.mark.parametrize("tasks", [1, 2], ids=["one_task", "two_tasks"])
def test_real_slurm_requeues_a_run_at_its_time_limit(cluster, model_folder, project, tasks):
    job = held_run(cluster, model_folder, project, f"--tasks_per_node={tasks}", "--warning_seconds=600")
    log = project / f"slurm-{job}.out"
    cluster.call("scontrol", "update", f"JobId={job}", "TimeLimit=10")
    until(lambda: "Stopping after saving" in log.read_text(), 90)

    def opened(state):
        (project / "gate").unlink(missing_ok=True)
        return cluster.states(job) in ([state], ["FAILED"])

    until(lambda: opened("PENDING"), 120, 0.5)
    cluster.call("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    restart_now(cluster, job)
    until(lambda: opened("COMPLETED"), 300, 0.5)
    assert cluster.states(job) == ["COMPLETED"] and "Stopped and saved" in log.read_text(), log.read_text()
    if tasks == 1:
        esopt.train(runs.config(model_folder), project / "unbroken")
    else:
        inner = ["train", "--workdir=unbroken", *runs.flags(model_folder)]
        assert cluster.ended(submit(cluster, f"--tasks_per_node={tasks}", "--", *inner)) == ["COMPLETED"]
    assert runs.metrics(project / "run") == runs.metrics(project / "unbroken")
    tiny.assert_identical(runs.exported(project / "run"), runs.exported(project / "unbroken"))


@pytest.mark.slurm
def test_real_slurm_does_not_requeue_a_cancelled_run(cluster, model_folder, project):
    job = held_run(cluster, model_folder, project)
    log = project / f"slurm-{job}.out"
    cluster.call("scancel", job)
    until(lambda: "Stopping after saving" in log.read_text())
    (project / "gate").unlink()
    until(lambda: "COMPLETING" not in cluster.states(job), pause=0.5)
    assert cluster.states(job) == ["CANCELLED"] and "Stopped and saved" in log.read_text()


@pytest.mark.slurm
def test_real_slurm_runs_a_sweep(cluster, project):
    changes = {
        "steps": 2,
        "sweep.methods": ["es", "grpo"],
        "sweep.horizons": [1],
        "sweep.seeds": [0],
        "sweep.trials": 0,
    }
    flags = runs.as_flags("lock", runs.SMALL | changes | {"sweep.variance_batches": 0})
    job = submit(cluster, "--", "sweep", "--workdir=sweep", *flags)
    assert cluster.ended(job) == ["COMPLETED"] * 2, [log.read_text() for log in project.glob("*.out")]
    with (project / "sweep" / "results.csv").open() as file:
        assert [row["method"] for row in csv.DictReader(file)] == ["es", "grpo"]
