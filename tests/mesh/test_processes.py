"""Runs of several processes against runs of one."""

import collections
import json
import shutil
import signal
import time

import psutil
import pytest
import safetensors.numpy

from esopt import noise
from esopt.config import ESConfig
from esopt.experiments.run import checkpoints, jsonl, storage
from tests.mesh import cluster
from tests.prompts.server import Server
from tests.support import buckets, runs, tiny
from tests.support.runs import task_of

pytestmark = pytest.mark.mesh

# Each shape that is trained costs every process half a second of tracing.
# Retries could take the place of all the tasks that trip a process.
SIX_STEPS = {"steps": 6, "es__optimizer": "adam", "es__trainable": "up_proj", "es__retries": False}


@pytest.fixture(scope="module")
def train(model_folder):
    return lambda workdir, **changes: [
        "train",
        f"--workdir={workdir}",
        *runs.flags(model_folder, **SIX_STEPS | changes),
    ]


@pytest.fixture(scope="module")
def alone(train, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("alone") / "run"
    assert runs.command(*train(workdir), TRIP_LOG=str(workdir.with_name("tasks"))).returncode == 0
    return workdir


@pytest.fixture
def workdir(tmp_path):
    return tmp_path / "run"


def trip(step, action, tasks=4):
    return {"TRIP_SEED": task_of(step, tasks), "TRIP_ACTION": str(action)}


def saved(workdir):
    return checkpoints.saved_steps(workdir / "checkpoints")


def assert_same_rewards(workdir, reference):
    for ours, theirs in zip(runs.metrics(workdir), runs.metrics(reference), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    for name in ("episodes.jsonl", "traces.jsonl", "reads.jsonl"):
        assert jsonl.read(workdir / name) == jsonl.read(reference / name)
    runs.assert_close_weights(workdir, reference)


def test_an_algorithm_of_the_users_runs_on_two_processes_of_two_devices(tmp_path):
    settings = runs.SMALL | {"algorithm": f"{runs.ROOT}/tests/support/user_pieces.py:Momentum", "steps": 2}
    command = ["train", *runs.as_flags("lock", settings)]
    assert runs.command(*command, f"--workdir={tmp_path / 'one'}").returncode == 0
    results = cluster.run([*command, f"--workdir={tmp_path / 'two'}"], [{}, {}], 2)
    assert [result.returncode for result in results] == [0, 0], results[0].stderr
    runs.assert_close_weights(tmp_path / "two", tmp_path / "one")


def test_two_processes_warm_start_adapters_branch_from_them_and_evaluate(model_folder, tmp_path):
    rows = ({"prompt": "go" + "!" * n, "completion": "abc" * (1 + n % 3)} for n in range(9))
    jsonl.rewrite(file := tmp_path / "dialogues.jsonl", rows)
    shared = {"steps": 2, "lora__rank": 2, "lora__target_modules": "q_proj,down_proj", "keep_best": True}
    shared |= {f"{group}__optimizer": "sgd" for group in ("sft", "grpo")} | {"grpo__learning_rate": 0.01}
    of_sft = {"algorithm": "sft", "env__train_file": str(file), "tasks_per_step": 7, "sft__learning_rate": 0.01}
    printed = []
    for name, mesh_model in [("one", 1), ("two", 2)]:
        warm, branch, out = (tmp_path / f"{name}-{part}" for part in ("warm", "branch", "episodes.jsonl"))
        settings = shared | {"mesh__model": mesh_model}
        for command in [
            ["train", f"--workdir={warm}", *runs.flags(model_folder, **settings, **of_sft)],
            ["train", f"--workdir={branch}", *runs.flags(warm, **settings, algorithm="grpo")],
            ["eval", f"--workdir={branch}", "--samples=2", f"--out={out}"],
        ]:
            done = runs.command(*command) if name == "one" else cluster.run(command, devices=2)[0]
            assert done.returncode == 0, done.stderr
        printed.append((done.stdout, out.read_text()))
    assert printed[0] == printed[1]
    for part in ("warm", "branch"):
        assert_same_rewards(tmp_path / f"two-{part}", tmp_path / f"one-{part}")


@pytest.mark.parametrize(("devices", "model"), [(4, 2), (1, 2)], ids=["replicas of 2 x 2", "lockstep"])
def test_two_processes_share_the_episodes_of_one(train, alone, workdir, tmp_path, devices, model):
    logs = [tmp_path / f"tasks-{index}" for index in range(2)]
    first, second = cluster.run(train(workdir, mesh__model=model), [{"TRIP_LOG": str(log)} for log in logs], devices)
    assert json.loads(first.stdout)["step"] == 6 and "step 6: evaluation" in first.stderr
    assert not second.stdout and "step 6: evaluation" not in second.stderr
    shares = [log.read_text().split() for log in logs]
    assert len(shares[0]) == len(shares[1])
    assert collections.Counter(shares[0] + shares[1]) == collections.Counter(
        alone.with_name("tasks").read_text().split()
    )
    assert_same_rewards(workdir, alone)


@pytest.mark.parametrize(
    ("changes", "devices"),
    [
        ({"es__rank": 0, "es__population": 6, "es__trainable": "lm_head"}, 1),
        ({"algorithm": "ppo", "tasks_per_step": 1, "cope__weight": 0.5, "cope__k": 1, "snr__top_k": 1}, 2),
        ({"algorithm": "grpo", "mesh__model": 4}, 2),
        ({"algorithm": "grpo", "grpo__kl_weight": 0.1, "grpo__minibatches": 3, "collapse__every": 2}, 1),
    ],
    ids=str,
)
def test_every_algorithm_on_a_device_environment(tmp_path, changes, devices):
    def train(name, **changes):
        plain = {f"{group}.optimizer": "sgd" for group in ("grpo", "ppo")} | {
            "steps": 3,
            "ppo.head_learning_rate": 1e-3,
        }
        settings = runs.SMALL | plain | {field.replace("__", "."): value for field, value in changes.items()}
        return ["train", f"--workdir={tmp_path / name}", *runs.as_flags("lock", settings)]

    cluster.run(train("ours", **changes), devices=devices)
    assert runs.command(*train("alone", **changes | {"mesh__model": 1})).returncode == 0
    assert runs.metrics(tmp_path / "ours")[-1]["weights/distance"] > 1e-3
    assert_same_rewards(tmp_path / "ours", tmp_path / "alone")


@pytest.mark.parametrize("devices", [1, 2])
def test_a_replica_plays_on_the_buffers_of_the_whole_mesh(devices):
    cluster.run([], [{"module": "tests.mesh.views"}] * 2, devices)


def counted(arguments, folder, devices=1):
    """For each of two processes, what `counting.py` counts."""
    files = [folder / f"counts-{index}" for index in range(2)]
    cluster.run(arguments, [{"module": "tests.mesh.counting", "COUNTS": str(file)} for file in files], devices)
    return [json.loads(file.read_text()) for file in files]


@pytest.mark.parametrize("algorithm", ["es", "ppo"])
def test_what_processes_send_does_not_grow_with_the_episodes(train, tmp_path, algorithm):
    settings = {"algorithm": algorithm, "steps": 1, "traces": 0, "transcripts": 0, "collapse__every": 0}
    settings |= {"env__args": {"horizon": 1}, "ppo__critic_warmup": 0}
    sent, tokens = [], []
    for length in (2, 40):
        workdir = tmp_path / f"{length:02}"
        sent.append(counted(train(workdir, **settings, sampling__max_new_tokens=length), tmp_path)[1]["sent"])
        tokens.append(runs.metrics(workdir)[-1]["train/generated_tokens"])
    assert tokens[1] > tokens[0] + 200 and abs(sent[1] - sent[0]) < 50


@pytest.mark.parametrize(("algorithm", "devices", "shards"), [("grpo", 2, 1), ("es", 1, 2)])
def test_a_process_reads_its_part_of_the_weights_once(train, model, workdir, tmp_path, algorithm, devices, shards):
    settings = {"algorithm": algorithm, "steps": 1, "mesh__model": shards, "collapse__every": 0}
    part = sum(tensor.nbytes // (shards if tensor.ndim == 2 else 1) for tensor in model.weights.values())
    readings = 1 + (algorithm == "es")  # ES holds no reference, so weights/distance reads the start again.
    counts = counted(train(workdir, **settings), tmp_path, devices)
    assert [each["read"] for each in counts] == [readings * part] * 2
    stored = json.loads((workdir / "config.json").read_text())
    assert stored["inputs"]["model.name"]["weights"] == model.weights.fingerprint
    if algorithm == "es":
        scales = noise.tensor_scales(model.weights, ESConfig(trainable=SIX_STEPS["es__trainable"]))
        assert jsonl.read(workdir / "history.jsonl")[0]["scales"] == scales


def test_damage_that_one_process_reads_is_one_message(train, model_folder, workdir, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    tensors = tiny.read_tensors(folder)
    tensors["model.embed_tokens.weight"][-1, -1] = float("nan")
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    first, second = cluster.run(train(workdir, model__name=str(folder), mesh__model=2), status=1)
    assert "holds NaN" in first.stderr and "esopt:" not in second.stderr and not workdir.exists()


def test_skillgate_on_two_processes_is_that_of_one(tmp_path):
    settings = {"algorithm": "grpo", "steps": 2, "tasks_per_step": 5, "eval_tasks": 8, "budget.amount": None}
    settings |= {"budget.evaluations": 0, "small.clean_steps": 100, "small.flawed_steps": 100, "collapse.every": 0}
    settings |= {"grpo.optimizer": "sgd", "grpo.learning_rate": 0.1, "grpo.max_draws": 2, "grpo.micro_batch_tokens": 1}
    settings |= {"skillgate.weight": 0.5, "snr.top_k": 3, "snr.score": "entropy_mean"}
    ours, alone = tmp_path / "ours", tmp_path / "alone"
    assert runs.command("train", f"--workdir={alone}", *runs.as_flags("skills", settings)).returncode == 0
    cluster.run(["train", f"--workdir={ours}", *runs.as_flags("skills", settings)])
    assert runs.metrics(ours)[-1]["skillgate/groups_without_signal"] < 1 and jsonl.read(ours / "reads.jsonl")
    assert_same_rewards(ours, alone)


def test_sigterm_to_one_process_stops_all_at_one_step_and_any_mesh_continues(train, alone, tmp_path):
    """In a bucket, where no process sees another's files but through the server."""
    bucket = buckets.create()
    workdir = storage.locate(bucket.url("run"))
    for devices, step in [(1, 4), (2, 6)]:  # In lockstep, and then as two replicas.
        first, second = cluster.run(train(workdir, mesh__model=2), [{}, trip(step, "SIGTERM")], devices, status=75)
        assert "Stopped and saved" in first.stderr and "Stopped and saved" not in second.stderr
        assert saved(workdir) == [step - 2, step - 1]
    assert runs.command(*train(workdir)).returncode == 0
    assert jsonl.read(workdir / "history.jsonl") == jsonl.read(alone / "history.jsonl")
    runs.assert_close_weights(bucket.download("run", tmp_path / "copy"), alone)


def test_state_that_is_spread_over_processes_resumes_exactly_and_on_one_device(train, tmp_path):
    settings = {"algorithm": "grpo", "steps": 2, "model__dtype": "bfloat16", "mesh__model": 2, "collapse__every": 0}
    settings |= {"env__args": {"horizon": 1}, "eval_every": 0}
    unbroken, resumed, moved = (tmp_path / name for name in ("unbroken", "resumed", "moved"))
    cluster.run(train(unbroken, **settings), devices=2)
    cluster.run(train(resumed, **settings), [trip(2, "raise", tasks=2), {}], devices=2, status=1)
    assert saved(resumed) == [1]
    shutil.copytree(resumed, moved)
    cluster.run(train(resumed, **settings), devices=2)
    runs.assert_same_run(resumed, unbroken)
    assert runs.command(*train(moved, **settings | {"mesh__model": 1})).returncode == 0
    assert saved(moved)[-1] == 2 and runs.metrics(moved)[:2] == runs.metrics(unbroken)[:2]


def test_a_process_with_nothing_to_play_heeds_sigterm(workdir):
    settings = runs.SMALL | {"algorithm": "grpo", "tasks_per_step": 1, "eval_tasks": 1, "steps": 5000}
    with cluster.started(["train", f"--workdir={workdir}", *runs.as_flags("lock", settings)], [{}, {}]) as processes:
        while len(jsonl.read(workdir / "metrics.jsonl")) < 2 and processes[0].poll() is None:
            time.sleep(0.05)
        processes[1].terminate()
        assert [each.returncode for each in cluster.finish(processes)] == [75, 75]
    assert saved(workdir) == [runs.metrics(workdir)[-1]["step"]]


def test_an_error_in_one_process_is_one_message_and_loses_no_step(train, workdir):
    first, second = cluster.run(train(workdir), [{}, trip(4, "raise")], status=1)
    assert (
        "tripped" in first.stderr and "esopt:" not in second.stderr and "Traceback" not in first.stderr + second.stderr
    )
    assert saved(workdir) == [2, 3]


def test_the_local_launcher_evaluates_on_two_processes(alone):
    launched = runs.command("launch", "local", "--processes=2", "--", "eval", f"--workdir={alone}")
    assert json.loads(launched.stdout).items() <= runs.metrics(alone)[-1].items()


@pytest.mark.parametrize("victim", [0, 1])
def test_when_a_process_dies_the_other_leaves(train, workdir, tmp_path, victim):
    """The survivor is busy in its environment, so only the heartbeat can tell it. It listens on loopback alone."""
    gates = [tmp_path / f"gate-{index}" for index in range(2)]
    with cluster.started(train(workdir), [trip(4, gate) for gate in gates]) as processes:
        while not all(gate.exists() for gate in gates):
            assert all(process.poll() is None for process in processes)
            time.sleep(0.05)
        sockets = [each for process in processes for each in psutil.Process(process.pid).net_connections()]
        assert sockets and {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::ffff:127.0.0.1"}
        processes[victim].kill()
        ended = cluster.finish(processes, timeout=60)  # As documented.
    assert ended[1 - victim].returncode in (69, -signal.SIGABRT)
    assert saved(workdir) == [2] and runs.exported(workdir)


def test_a_peer_that_is_gone_is_named_without_a_traceback(train, workdir):
    with cluster.started(train(workdir), [{}, trip(1, "SIGKILL")]) as processes:
        first, _ = cluster.finish(processes)
    assert first.returncode == 69 and "Lost contact" in first.stderr and "Traceback" not in first.stderr


def test_unequal_processes_are_refused(train, workdir):
    first, _ = cluster.run(train(workdir), [{}, {"JAX_NUM_CPU_DEVICES": "2"}], status=1)
    assert "have 1, 2 devices. Give each of them 1" in first.stderr and not workdir.exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ([{}, {"seed": 1}], "Processes 0 and 1 differ in seed"),
        ([{}, {"model__name": "/nowhere"}], "Cannot find the model"),
    ],
)
def test_a_refusal_reaches_all_and_leaves_nothing(train, workdir, changes, message):
    first, second = cluster.run(lambda index: train(workdir, **changes[index]), status=1)
    assert message in first.stderr and "esopt:" not in second.stderr
    assert not workdir.exists()


@pytest.mark.parametrize("model", [1, 2], ids=["replicas", "lockstep"])
def test_only_the_first_process_waits_for_a_slow_endpoint(train, tmp_path, model):
    def writes(prompt):
        time.sleep(0.3)  # Long enough for the wait to ask whether it may continue.
        return f"ADD: Note {len(prompt)}." if "ADD: text" in prompt else f"Lesson: Number {len(prompt) % 5}."

    with Server(writes) as server:
        settings = {"algorithm": "trace2skill", "steps": 1, "rollout__max_context": 512, "mesh__model": model}
        cluster.run(train(tmp_path / "run", **settings, writer__url=server.url, writer__model="scripted"))
    last = runs.metrics(tmp_path / "run")[-1]
    assert last["skill/lines"] > 0 and last["writer/calls"] == len(server.requests)


def test_two_processes_save_under_brackets_and_fall_back_together_on_a_sound_checkpoint(model_folder, tmp_path):
    train = ["train", f"--workdir={(workdir := tmp_path / 'es[1]')}", *runs.flags(model_folder)]
    cluster.run(train)
    before = runs.exported(workdir)
    runs.zero_4_kb(workdir / "checkpoints/4")
    assert "Falling back on that of step 2" in cluster.run(train)[0].stderr
    tiny.assert_identical(runs.exported(workdir), before)
