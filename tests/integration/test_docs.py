import re
import runpy

import numpy as np

import esopt
from esopt.experiments.configs.schema import fields
from esopt.launch import command_flags
from esopt.launch.commands import COMMANDS
from tests.support import runs
from tests.support.manual import PAGES, commands, write_snippet, write_snippets


def test_the_example_environment_trains(model_folder, tmp_path):
    file = write_snippet("my_env.py", tmp_path)
    assert len(file.read_text().splitlines()) < 30
    config = runs.config(model_folder, env__name=f"{file}:Guess", steps=1, rollout__max_context=256)
    assert esopt.train(config, tmp_path / "run")["train/turns"] > 1


def test_the_example_device_environment_trains(tmp_path):
    config = runs.small(env__name=f"{write_snippet('my_device_env.py', tmp_path)}:Successor", steps=1)
    assert esopt.train(config, tmp_path / "run")["train/turns"] == 3


def test_the_example_config_loads(tmp_path):
    assert esopt.load_config(write_snippet("my_config.py", tmp_path)).es.population == 64


def test_the_example_search_finds_the_optimum(tmp_path):
    params = runpy.run_path(str(write_snippet("my_search.py", tmp_path)))["params"]
    assert np.abs(params["w"] - 3).max() < 0.3 and abs(params["b"] + 1) < 0.3


def test_the_reference_is_that_of_the_code():
    for page, make in runpy.run_path(str(runs.ROOT / "docs" / "make_reference.py"))["PAGES"].items():
        assert (runs.ROOT / "docs" / "reference" / page).read_text() == make(), "Run `make reference`."


def test_the_commands_of_the_docs_parse_and_their_configs_load(tmp_path, monkeypatch):
    write_snippets(tmp_path)
    monkeypatch.chdir(tmp_path)
    documented = [words for page in PAGES for words in commands(page)]
    assert len(documented) > 30
    for name, *flags in documented:
        given = command_flags.parse(name, COMMANDS[name], flags)
        if not given.get("config", ".py").endswith(".py"):
            esopt.load_config(given["config"], given["overrides"])


def test_the_links_of_the_docs_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], page.name


def test_the_docs_name_only_fields_that_exist():
    text = "".join(page.read_text() for page in PAGES)
    groups = "|".join({name.partition(".")[0] for name, _, _ in fields(esopt.Config()) if "." in name})
    named = set(re.findall(rf"(?:`|--config\.)((?:{groups})\.[a-z_]+)[`= ]", text))
    named -= {"sweep.json", "grpo.py", "ppo.py"}
    assert named and named <= {name for name, _, _ in fields(esopt.Config())}
