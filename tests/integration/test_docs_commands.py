"""Each page's commands, one after another, as a reader would type them but at a tiny size."""

import json
import re

import pyarrow.parquet
import pytest

import esopt
from esopt.launch import cli
from tests.support import manual, runs

pytestmark = pytest.mark.docs

# Launchers, buckets, benchmarks, endpoints and WebArena have tests with stand-ins.
OTHERS = ("launching", "buckets", "benchmarks", "study")  # The last has a test of its own.
NEEDS_MORE = re.compile(r"writer\.url|web\.hosts|runs/mesh|SLURM|\.npy|examples/depot")
PAGES = [page for page in manual.PAGES if page.stem not in OTHERS and manual.commands(page)]
TINY = {"steps": 1, "tasks_per_step": 2, "eval_tasks": 2, "es.population": 2, "grpo.group_size": 2, "ppo.group_size": 2}
TINY |= {"small.flawed_steps": 2, "small.clean_steps": 2, "small.imitation_horizons": [5], "ppo.critic_warmup": 0}
TINY |= {"sweep.seeds": [0], "sweep.trials": 0, "sweep.variance_batches": 0, "sweep.isolate": False}
TINY |= {"writer.max_tokens": 2, "eoh.population": 2, "eoh.mutants": 2}


def shrunk(words, model_folder):
    flags = dict(word.partition("=")[::2] for word in words)
    if preset := flags.get("--config"):
        given = {name.removeprefix("--config."): value for name, value in flags.items() if name.startswith("--config.")}
        config = esopt.load_config(preset, {name: value or True for name, value in given.items()})
        tiny = TINY | {"sweep.horizons": config.sweep.horizons[:1]}
        tiny |= {} if "sweep.methods" in given else {"sweep.methods": config.sweep.methods[:1], "sweep.candidates": {}}
        tiny |= {} if config.model.name == "small" else {"model.name": str(model_folder)}
        flags |= dict(word.split("=", 1) for word in runs.as_flags(preset, tiny))
    if words[0] == "plan":
        flags |= {"--config.rollout.max_context": "32", "--memory_gb": "1"}
        flags.pop("--device", None)  # tests/compile has that.
    return [f"{name}={value}" if value else name for name, value in flags.items()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
@pytest.mark.needs("sandbox", "browser")
def test_they_succeed(page, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual.write_snippets(tmp_path)
    (tmp_path / "questions.csv").write_text("question,answer\n" + "".join(f"{n}+1?,{n + 1}\n" for n in range(10)))
    prompts = [[{"role": "user", "content": f"{n}+1?"}] for n in range(10)]
    of_trl = (json.dumps({"prompt": prompt, "total": n + 1}) for n, prompt in enumerate(prompts))
    (tmp_path / "trl.jsonl").write_text("\n".join(of_trl))
    of_verl = {"prompt": prompts, "reward_model": [{"ground_truth": str(n + 1)} for n in range(10)]}
    pyarrow.parquet.write_table(pyarrow.table(of_verl), tmp_path / "verl.parquet")
    made_by_make = [["train", "--config=quickstart", "--workdir=runs/quickstart"]] * (page.stem == "README")
    commands = [words for words in manual.commands(page) if not NEEDS_MORE.search(" ".join(words))]
    for words in made_by_make + commands:
        assert cli.run(shrunk(words, model_folder)) == 0, " ".join(words)


def test_the_study(model_folder, tmp_path, monkeypatch):
    """A random model solves a single sum about once in 200 tries."""
    monkeypatch.chdir(tmp_path)
    for name, *words in manual.commands(runs.ROOT / "docs" / "study.md"):
        if "--config=quickstart" in words:
            tiny = ["--config.env.horizon=1", "--config.es.trainable=up_proj", "--config.es.population=2"]
            words = [f"--config.model.name={model_folder}", *tiny, *words]  # A later flag wins.
        assert cli.run([name, *words, *["--samples=64"] * ("--out=runs/episodes.jsonl" in words)]) == 0, words
    warm, es, grpo = (esopt.read_metrics(f"runs/{name}") for name in ("sft", "es", "grpo"))
    assert warm[-1]["eval/reward"] == es[0]["eval/reward"] == grpo[0]["eval/reward"] and es[-1]["step"] == 16
    for file in ("comparison.html", "adapter/adapter_model.safetensors", "tuned/model.safetensors"):
        assert (tmp_path / "runs" / file).stat().st_size
