"""Every benchmark runs all its sides, at a tiny size. No test looks at how long they take."""

import json
import os

import jax
import numpy as np
import pytest

import esopt
from esopt import UserError, noise
from esopt.experiments.bench import agent, combee, growth, grpo, harness, learn, memory, sft, small, tools
from esopt.experiments.bench.harness import Side
from esopt.experiments.bench.workload import Workload
from esopt.experiments.build import engines
from esopt.experiments.configs.presets.preset import PLAIN_ES
from esopt.models.model import Model
from esopt.rl import seeds
from tests.support import runs

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("children_compile_quickly")]

UNEVEN = """
class Uneven:
    max_turns, max_new_tokens, stop_strings = 4, 6, tuple("abcdefghijklmnopqrstuvwxyz")

    def reset(self, *, seed):
        self.left = 1 + seed % 4
        return str(seed) * self.left, {}

    def step(self, reply):
        self.left -= 1
        return "more " * self.left, 0.0, not self.left, False, {}
"""


def test_es(model_folder):
    finished = runs.command("bench", "es", f"--model={model_folder}", "--repeats=1")
    assert finished.returncode == 0, finished.stderr
    result = json.loads(finished.stdout)
    sides = result["sides"]
    assert sides.keys() == {"inference", "low_rank", "own_tasks", "matmul_floor", "dense", "pytorch_loop"}
    assert result["dense_speedup"] == round(sides["pytorch_loop"]["seconds"] / sides["dense"]["seconds"], 3)
    cached, rest, head = 2 * 16 * 32, 2 * 32 * 32 + 3 * 48 * 32, 272 * 32
    products = 31 * (2 * cached + rest) + 32 * (2 * cached + 2 * rest + head)
    assert sides["matmul_floor"]["gigaflop"] == pytest.approx(2e-9 * 64 * products, rel=0.01)


def test_a_side_that_does_other_work_is_an_error(model_folder):
    side = Side("jax_sides", "inference", (Workload(str(model_folder), "float32", new_tokens=2),))
    with pytest.raises(RuntimeError, match="other work"):
        harness.race({"short": side}, 1, generated_tokens=2048)


def test_agent(model_folder):
    result = agent.run(str(model_folder), repeats=1)
    long = result["sides"]["15_turns"]
    assert long["most_turns"] == 15 and 7 < long["mean_turns"] < 11 and long["reply_std"] > 4
    assert long["useful_share_if_padded"] < 0.5 and 0.8 <= result["useful_share"] < 1


def test_memory(model_folder):
    sides = memory.run(str(model_folder), repeats=1)["sides"]
    assert [side["generated_tokens"] for side in sides.values()] == [2048] * 4 + [64, 2048]
    assert all(side["peak_memory_mb"] > 0 for side in sides.values())


def test_growth(model_folder):
    result = growth.run(str(model_folder), repeats=1)
    assert all(7 < result[name]["tokens"] < 13 for name in ("population", "tasks", "turns"))
    assert [side["most_turns"] for side in result["sides"].values()] == [3, 3, 3, 30]


def test_sft_has_trls_loss_after_the_same_updates(model_folder):
    result = sft.run(str(model_folder), repeats=1)
    assert len(result["sides"]) == 5 and result["largest_loss_gap"] < 1e-4 < result["sides"]["ours"]["loss"]


def test_grpo(model_folder):
    result = grpo.run(str(model_folder), repeats=1)
    peers = [side for name, side in result["sides"].items() if name.startswith("trl")]
    assert [side["generated_tokens"] for side in peers] == [2048] * 3
    fastest = min(side["seconds"] for side in peers)
    assert result["speedup_over_fastest_trl"] == round(fastest / result["sides"]["ours"]["seconds"], 3)


def test_tools(model_folder, monkeypatch):
    monkeypatch.setattr(tools, "_DELAY", 0.001)
    assert tools.run(str(model_folder), repeats=1)["sides"].keys() == {"side_by_side", "one_by_one"}
    assert len(tools.SlowTool.calls) == 64 * 3
    assert tools._waiting([(4, 5), (0, 2), (1, 3), (1, 2)]) == 4


def test_combee(monkeypatch):
    monkeypatch.setattr(combee, "_DELAY", 0.001)
    monkeypatch.setattr(combee, "_EPOCH", 40)
    calls = {name: side["model_calls"] for name, side in combee.run(repeats=1)["sides"].items()}
    # A play and a reflection for each task; then an update for each, or six groups and their merge.
    assert calls == {"sequential": 3 * 40, "combee": 2 * 40 + 7, "combee_16_in_flight": 2 * 40 + 7}


def test_the_peer_of_small_plays_our_episodes():
    config = runs.small(es__sigma_start=1e-9, es__schedule="constant", sampling__temperature=0.0, tasks_per_step=64)
    ours = small.ours(config)()
    with jax.numpy_rank_promotion("allow"):  # As evosax needs.
        assert ours == small.open_es(config, 4)() and 0 < ours["reward"] < 1


def test_the_pytorch_loop_plays_our_episodes(model_folder, tmp_path):
    from esopt.experiments.bench import torch_side

    (tmp_path / "uneven.py").write_text(UNEVEN)
    config = runs.config(
        model_folder, env__name=f"{tmp_path}/uneven.py:Uneven", eval_tasks=12, rollout__max_context=256
    )
    model = Model.find(config.model)
    with engines.open_env(config, "eval") as env:
        engine = engines.build_engine(config, "eval", env, model, 1)
        _, ours = engines.run_evaluation(config, engine, model.weights.load())
    play = torch_side.player(torch_side.load(config.model.name, "float32"), config)
    theirs = play("eval", [episode.task_seed for episode in ours])
    assert [episode.tokens.tolist() for episode in theirs] == [episode.tokens.tolist() for episode in ours]
    assert len({len(episode.rewards) for episode in ours}) > 1
    assert 0 < sum(episode.cut_replies for episode in ours) < sum(len(episode.rewards) for episode in ours)


def test_given_our_noise_the_pytorch_loop_makes_our_steps(model_folder, tmp_path, monkeypatch):
    import torch

    from esopt.experiments.bench import torch_side

    config = runs.config(model_folder, es__rank=0, sampling__temperature=0.0, steps=2, tasks_per_step=4)
    config = esopt.load_config(config, PLAIN_ES | {"es.step_size": 0.03})
    assert esopt.train(config, tmp_path / "run")["es/tied_populations"] == 0
    model = torch_side.load(config.model.name, "float32")

    def our_draws(_loop, seed):
        generation, pair = divmod(seed, config.es.population // 2)
        key = seeds.stream_key(config.seed, seeds.Stream.NOISE, generation)
        for name, tensor in model.named_parameters():
            tensor_key = seeds.fold(key, *noise.name_hashes([name])[0], pair)
            yield torch.tensor(np.asarray(noise.draw(tensor_key, tuple(tensor.shape))))

    monkeypatch.setattr(torch_side, "load", lambda *_: model)
    monkeypatch.setattr(torch_side.Loop, "_draws", our_draws)
    assert list(map(torch_side.learner(config).step, range(2))) == [16, 16]
    ours = runs.exported(tmp_path / "run")
    for name, tensor in model.named_parameters():
        np.testing.assert_allclose(tensor.detach(), ours[name], atol=1e-5, err_msg=name)


def test_sides_on_different_devices_are_refused():
    harness.check_alike({"ours": "NVIDIA H100", "peer": "NVIDIA H100 80GB"})
    with pytest.raises(UserError, match="ours on NVIDIA H100, peer on cpu"):
        harness.check_alike({"ours": "NVIDIA H100", "peer": "cpu"})


def test_a_side_that_dies_gets_one_message():
    with pytest.raises(UserError, match="lack of memory"), harness.new_process() as process:
        process.submit(os._exit, 1).result()


def test_learn_counts_a_miss_and_continues_from_its_workdir(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(learn, "_PRESET", runs.config(model_folder, steps=1, env__name="running_total"))
    short = {"grpo": learn._SIDES["grpo"], "pytorch_loop": learn._Side({"es.rank": 0}, "torch_side")}
    monkeypatch.setattr(learn, "_SIDES", {name: side._replace(stops_at_target=False) for name, side in short.items()})
    flags = {"repeats": 1, "workdir": str(tmp_path), "tasks": "running_total", "sides": "grpo, pytorch_loop"}
    result = learn.run(str(model_folder), **flags)
    assert [by_seed[0]["episodes"] for by_seed in result["runs"]["running_total"].values()] == [16, 8]
    assert result["medians"]["running_total"]["grpo"] == {"reached": 0, "episodes": None, "seconds": None}
    monkeypatch.setattr(harness, "new_process", None)
    assert learn.run(str(model_folder), **flags) == result
