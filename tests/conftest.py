import contextlib
import gc
import os
import shutil
from pathlib import Path

import huggingface_hub.constants
import jax
import pytest

from esopt.config import ESConfig
from esopt.core.target import Target
from esopt.experiments.configs.presets import catalog
from esopt.experiments.memory_plan import gpus
from esopt.models.config import SamplingConfig
from esopt.rl.envs.web import browsers
from tests.support import tiny

PROGRAMS = {"sandbox": ["bwrap"], "ocr": ["tesseract"], "browser": browsers.PROGRAMS, "java": ["java"]}

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_traceback_in_locations_limit", 0)  # As the command does.
gc.set_threshold(100_000)  # Tracing makes millions of objects, and JAX keeps most of them.
with contextlib.suppress(ImportError):  # The tests of the compilers run without it.
    import hypothesis

    hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
    hypothesis.settings.load_profile("seeded")


def quick_compiling():
    """Tiny models spend their time in the compiler, which these flags make three times as quick."""
    flags = [os.environ.get("XLA_FLAGS", ""), "--xla_backend_optimization_level=0"]
    flags += ["--xla_llvm_disable_expensive_passes=true", "--xla_cpu_parallel_codegen_split_count=1"]
    if jax.__version_info__ < (0, 11):  # XLA aborts on a flag that it has dropped.
        flags.append("--xla_cpu_use_fusion_emitters=false")
    return " ".join(flags).strip()


def pytest_configure(config):
    # Parallel tests and the commands that they start cannot share an accelerator.
    jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
    if config.option.markexpr == "mesh":
        jax.config.update("jax_num_cpu_devices", 8)
    if config.option.markexpr == "compile":
        os.environ.update(gpus.compiler_environment())
    elif os.environ["JAX_PLATFORMS"].startswith("cuda"):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        # Autotuning is slow, and tests of resuming compare bits.
        os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 --xla_gpu_deterministic_ops=true"
    elif config.option.markexpr != "peers":
        os.environ["XLA_FLAGS"] = quick_compiling()


def pytest_runtest_setup(item):
    """In CI nothing is skipped, so a missing program fails its tests."""
    if item.get_closest_marker("cpu") and jax.default_backend() != "cpu":
        pytest.skip("It tests what only a CPU does.")
    for need in (need for marker in item.iter_markers("needs") for need in marker.args):
        if not (os.environ.get("CI") or any(map(shutil.which, PROGRAMS[need]))):
            pytest.skip(f"{PROGRAMS[need][0]} is not installed")


@pytest.fixture(scope="session", autouse=True)
def shared_compilation_cache(pytestconfig):
    """Each program is compiled once for all tests, their commands and later runs. `--cache-clear` starts over."""
    if pytestconfig.option.markexpr == "compile":  # A program for an absent GPU cannot be loaded again.
        return
    folder = str(pytestconfig.cache.mkdir("compiled"))
    settings = {"jax_compilation_cache_dir": folder, "jax_persistent_cache_min_compile_time_secs": 0}
    for name, value in settings.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.fixture(scope="session", autouse=True)
def shared_warm_starts(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)  # By default it would move along.
        yield


@pytest.fixture(autouse=True)
def small_heap(compilations):
    """Hides what outlives a test from the garbage collector, which would scan all of JAX's caches again and again."""
    yield
    if not compilations:
        return
    # Each kernel takes memory mappings, and at Linux's limit of 65,530 the compiler crashes.
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.unfreeze()
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def blank_figures(request, monkeypatch):
    """Every run still builds its report's figures, but drawing them takes longer than a tiny run's training."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.fixture(autouse=True)
def offline(request, monkeypatch):
    if not request.node.get_closest_marker("peers"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(autouse=True)
def warnings_start_over(monkeypatch):
    monkeypatch.setattr("absl.logging._log_counter_per_token", {})


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def model(model_folder):
    return tiny.find(model_folder)


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    return tiny.find(tiny.write_model(tmp_path_factory.mktemp("hybrid"), **tiny.HYBRID))


@pytest.fixture(params=["model", "hybrid"])
def each_model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def compilations():
    """A list that grows by one with each compilation."""
    seen = []

    def listen(event, _seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def children_compile_quickly(monkeypatch):
    jax.devices()  # This process reads the flags once.
    monkeypatch.setenv("XLA_FLAGS", quick_compiling())


@pytest.fixture
def retuned(monkeypatch):
    """As in a later release on an accelerator, with other defaults in fields, algorithms and all presets."""
    monkeypatch.setattr(Target, "has_bfloat16", True)
    monkeypatch.setitem(ESConfig.__init__.__kwdefaults__, "shaping", "centered")
    monkeypatch.setitem(SamplingConfig.__init__.__kwdefaults__, "top_k", 7)
    monkeypatch.setitem(catalog.VARIANTS, "policy_gradients", {"sampling.temperature": 0.7, "snr.top_p": 0.5})
    monkeypatch.setitem(catalog.VARIANTS, "eoh", {"traces": 3, "eoh.es": False})
    changes = {"seed": 5, "steps": 7, "es.step_size": 0.123, "grpo.learning_rate": 0.5, "env.max_turns": 1}
    changes |= {"model.name": "no/such-model", "mesh.model": 64, "sweep.methods": ("ppo",), "sweep.trials": 1}
    for name, preset in catalog.PRESETS.items():
        changed = preset._replace(settings=preset.settings | changes, algorithm="dapo")
        monkeypatch.setitem(catalog.PRESETS, name, changed)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as opened:
        yield opened
