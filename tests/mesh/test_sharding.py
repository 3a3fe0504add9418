"""Meshes of simulated devices against one device."""

import functools
import itertools
import re

import jax
import numpy as np
import pytest
from jax._src import compiler

import esopt
from esopt.config import ESConfig
from esopt.distributed import sharding
from esopt.distributed.mesh import use, whole
from esopt.experiments.build import engines, factory, warm_start
from esopt.experiments.run import checkpoints
from esopt.models import decoder
from esopt.models.config import ModelConfig, SamplingConfig
from esopt.models.model import Model
from esopt.models.sampler import buckets
from esopt.models.sampler.scheduler import Batch, Sampler
from esopt.population import NoisyPopulation
from esopt.rl.algorithm import StepInfo
from esopt.rl.policy_gradient import balancing, update
from esopt.rl.seeds import Stream, stream_key
from esopt.update import Updater
from tests.mesh.collectives import traffic
from tests.support import runs, tiny

pytestmark = pytest.mark.mesh

# Split by output, by input and not at all. Each further shape costs half a second on each mesh.
SOME = "embed|down_proj|model.norm"
PLAIN_GRADIENTS = {
    f"{group}__{name}": value
    for group in ("grpo", "ppo")
    for name, value in [("optimizer", "sgd"), ("optimizer_args", {"momentum": 0.9}), ("learning_rate", 0.1)]
} | {"es__trainable": SOME, "ppo__critic_warmup": 0, "ppo__critic_learning_rate": 1e-6, "ppo__head_learning_rate": 1e-3}


def mesh(population, model):
    return use(model, jax.devices()[: population * model])


def scales(model):
    return {name: 0.5 for name in model.weights if re.search(SOME, name)}


def take_steps(config, shape, steps=1):
    with mesh(*shape), engines.open_env(config, "train") as env:
        model = warm_start.find_model(config)
        algorithm = factory.set_up(config, model)
        engine = engines.build_engine(config, "train", env, model, 1)
        state = algorithm.init(model.weights.load())
        for step in range(steps):
            state, report = algorithm.step(state, StepInfo(step, 4), engines.rollout_fn_at(config, engine, step))
        return state, report, dict(model.weights)


def on_one_device(tree):
    return sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize("shape", [(2, 4), (2, 3)])
def test_perturbed_logits_match_the_slow_decoder(uneven_folder, shape):
    model, tokens = Model.find(ModelConfig(name=str(uneven_folder))), np.arange(96).reshape(4, 2, 12)
    with mesh(*shape):
        params = model.weights.load()
        population = NoisyPopulation(params, dict.fromkeys(params, 1.0), jax.random.key(0), 0.05, ESConfig())
        weights = population.weights(np.arange(4))
        logits = tiny.our_logits(model.architecture, weights, tokens)
    for member in range(4):
        slow = tiny.slow_logits(
            model.architecture, tiny.member_params(jax.device_get(weights), member), tokens[member, 1]
        )
        np.testing.assert_allclose(logits[member, 1], slow, atol=1e-4)


@pytest.mark.parametrize("rank", [0, 2])
def test_noise_does_not_depend_on_the_mesh(model, rank):
    def drawn(shape, members):
        with mesh(*shape):
            params, key = model.weights.load(), stream_key(0, Stream.NOISE, 3)
            population = NoisyPopulation(params, scales(model), key, 0.1, ESConfig(rank=rank))
            return jax.device_get(population.weights(np.array(members)))

    together = drawn((4, 2), [4, 5, 6, 7])
    for place, member in enumerate([4, 5, 6, 7]):
        alone = drawn((1, 1), [member])
        for name, noise in together.perturbation.items():
            expected = alone.perturbation[name] if rank else alone.params[name][None]
            for ours, theirs in zip(jax.tree.leaves(noise), jax.tree.leaves(expected), strict=True):
                np.testing.assert_array_equal(ours[place], theirs[0])


@pytest.mark.parametrize(
    "settings", [{"rank": 1}, {"rank": 0, "decay_to_start": 0.1}, {"rank": 4, "optimizer": "sgd"}], ids=str
)
def test_the_update_agrees_on_1_4_and_8_devices(model, settings):
    config, weights = ESConfig(population=12, **settings), np.random.default_rng(0).normal(size=(2, 12))

    @functools.cache
    def updated(shape):
        with mesh(*shape):
            updater = Updater(config, 0, scales(model), model.weights)
            state = updater.init(model.weights.load())
            for generation in range(2):
                state = updater.apply(state, generation, weights[generation])
            return jax.device_get(state.params)

    alone = updated((1, 1))
    for shape, name in itertools.product([(2, 2), (4, 2)], scales(model)):
        assert np.abs(alone[name] - model.weights[name]).max() > 1e-3
        np.testing.assert_allclose(updated(shape)[name], alone[name], atol=1e-6)


CUT_SAMPLING = {"sampling__repetition_penalty": 1.2, "sampling__top_k": 50}


@pytest.mark.parametrize(
    ("small", "shape", "changes"),
    [
        (False, (2, 2), {**CUT_SAMPLING, "rollout__chunk_size": 2, "es__population": 12}),
        (False, (4, 2), {"es__rank": 0, "es__population": 16, "es__trainable": f"{SOME}|o_proj.bias"}),
        (False, (2, 2), {"es__rank": 0, "es__population": 16, "es__host_center": True}),
        (False, (4, 2), {"algorithm": "grpo", "tasks_per_step": 3}),
        (False, (2, 2), {"algorithm": "ppo", "ppo__critic": "separate", "env__args": {"context": "fresh"}}),
        (False, (2, 2), {"model__name": "hybrid", "es__trainable": "conv1d|A_log|out_proj"}),
        (True, (2, 4), {}),
        (True, (8, 1), {"algorithm": "ppo", "tasks_per_step": 6}),
    ],
    ids=str,
)
def test_a_step_on_a_mesh_is_the_step_on_one_device(uneven_folder, hybrid, small, shape, changes):
    changes = changes | ({"model__name": str(hybrid.folder)} if "model__name" in changes else {})
    config = (runs.small if small else functools.partial(runs.config, uneven_folder))(**PLAIN_GRADIENTS | changes)
    (ours, our_report, start), (theirs, their_report, _) = (
        take_steps(config, each, 1 + small) for each in (shape, (1, 1))
    )
    for got, expected in zip(our_report.episodes, their_report.episodes, strict=True):
        assert (got.task_seed, got.tokens.tolist()) == (expected.task_seed, expected.tokens.tolist())
        np.testing.assert_allclose(got.logprobs, expected.logprobs, atol=1e-4)
    assert our_report.metrics == pytest.approx(their_report.metrics, rel=1e-3, abs=1e-5)
    assert max(np.abs(np.asarray(theirs.params[name]) - start[name]).max() for name in start) > 1e-3
    for name in start:
        np.testing.assert_allclose(ours.params[name], theirs.params[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("algorithm", ["es", "grpo"])
def test_fused_attention_with_repeated_key_heads_takes_the_step_of_plain_attention(model_folder, algorithm):
    config = runs.config(model_folder, algorithm=algorithm)
    _, plain, _ = take_steps(config, (1, 1))
    _, fused, _ = take_steps(esopt.load_config(config, {"model.attention": "fused"}), (2, 4))
    assert [each.tokens.tolist() for each in fused.episodes] == [each.tokens.tolist() for each in plain.episodes]
    assert fused.metrics == pytest.approx(plain.metrics, rel=1e-3, abs=1e-4)


def test_narrowed_slots_on_a_mesh_play_the_episodes_of_one_device(uneven_folder, monkeypatch):
    monkeypatch.setattr(buckets, "CPU", buckets.CPU._replace(fewest_decoding=2))
    widths, for_decoding = set(), buckets.for_decoding
    monkeypatch.setattr(
        buckets, "for_decoding", lambda *sizes: widths.add(for_decoding(*sizes)[0]) or for_decoding(*sizes)
    )
    settings = {"tasks_per_step": 3, "sampling__max_new_tokens": 24, "env__args": {"stop_strings": list("0123456789")}}
    config = runs.config(uneven_folder, es__trainable=SOME, **settings)
    ours = take_steps(config, (2, 2))[1].episodes
    assert len(widths) > 1
    assert [e.tokens.tolist() for e in ours] == [e.tokens.tolist() for e in take_steps(config, (1, 1))[1].episodes]


@pytest.fixture
def programs(monkeypatch):
    """The compiled form of every program that runs from here on."""
    seen, compile_program = [], compiler.compile_or_get_cached

    def record(*arguments, **options):
        executable = compile_program(*arguments, **options)
        seen.append(executable.hlo_modules()[0])
        return executable

    jax.clear_caches()
    monkeypatch.setattr(compiler, "compile_or_get_cached", record)
    return seen


@pytest.mark.parametrize(("rank", "optimizer"), [(1, "adam"), (0, None)])
def test_what_crosses_the_population_axis(uneven_folder, programs, rank, optimizer):
    _, report, start = take_steps(
        runs.config(uneven_folder, es__rank=rank, es__optimizer=optimizer, es__trainable=".*" if rank else SOME), (2, 2)
    )
    assert report.metrics["es/tied_populations"] == 0
    by_program = [(program.name, *traffic(program.to_string(), model=2)) for program in programs]
    update = "jit__optimise" if optimizer else "jit__move"
    assert {"jit_draw_members" if rank else "jit__draw_copy", update} <= {name for name, _, _ in by_program}
    of_the_model = {"jit_embed_chunks", "jit_prefill_block", "jit_decode"}
    # The update sends only whether each tensor is finite.
    assert {name for name, _, within in by_program if max(within, default=0) > len(start)} == of_the_model
    replies = len(report.episodes) * 4  # Tokens, or their log-probabilities, for the environments to read.
    large = [(name, crossing) for name, crossing, _ in by_program if max(crossing, default=0) > replies]
    if rank:
        assert replies < min(tensor.size for tensor in start.values() if tensor.ndim == 2) / 20
        assert not large
    else:  # All-reduces of one tensor's sum.
        assert [name for name, _ in large] == [update]
        assert max(large[0][1]) <= max(tensor.size for tensor in start.values())


def test_a_long_prompt_does_not_flood_the_devices(model):
    """Its 64 blocks, queued all at once, would deadlock and abort this process."""
    contexts = {(0, row): [row + 2] * 257 for row in range(64)}
    with mesh(1, 8):
        sampler = Sampler(model.architecture, SamplingConfig(max_new_tokens=1), np.zeros((1, 272), np.int32), 512)
        batch = Batch(sampler, decoder.Weights(model.weights.load()), (1, 64))
        replies = batch.reply(contexts, jax.random.split(jax.random.key(0), 64))
    assert replies[0, 5].tokens == [tiny.slow_logits(model.architecture, model.weights, contexts[0, 5])[-1].argmax()]


def test_memory_falls_with_the_model_axis(uneven_folder):
    model = Model.find(ModelConfig(name=str(uneven_folder)))

    def held(shards):
        with mesh(1, shards):
            params = model.weights.load()
            cache = decoder.empty_cache(model.architecture, (2, 2), 128, "float32")
            _, cache = tiny.forward(model.architecture, decoder.Weights(params), *np.ones((2, 2, 2, 4), int), cache)
            noises = [
                NoisyPopulation(params, scales(model), jax.random.key(0), 1.0, ESConfig(rank=rank)) for rank in (0, 1)
            ]
            dense, low_rank = (noise.weights(np.arange(1)) for noise in noises)
            return np.array(list(map(on_one_device, (params, cache, dense.params, low_rank.perturbation))))

    whole = held(1)
    for shards in (2, 8):
        *parts, low_rank = held(shards) / whole
        assert parts == pytest.approx([1 / shards] * 3, abs=0.02)  # Norms stay whole.
        # Of a matrix's two factors, the one along its split axis. The vocabulary of 273 cannot be that axis.
        with mesh(1, shards):
            trained = [model.abstract_params[name] for name in scales(model)]
        local = sum(sum(tensor.sharding.shard_shape(tensor.shape)) for tensor in trained)
        assert low_rank == pytest.approx(local / sum(sum(tensor.shape) for tensor in trained)) and low_rank < 0.95


def test_policy_gradients_spread_their_state_over_both_axes(model_folder):
    config = runs.config(
        model_folder, algorithm="ppo", model__dtype="bfloat16", ppo__critic="separate", ppo__critic_warmup=0
    )
    state, _, _ = take_steps(config, (4, 2))
    for part, share in [(state.params, 1 / 2), (state.master, 1 / 8), (state.optimizers, 1 / 8), (state.critic, 1 / 8)]:
        whole = sum(leaf.nbytes for leaf in jax.tree.leaves(part))
        assert on_one_device(part) / whole == pytest.approx(share, abs=0.02)


def test_the_update_compiles_for_hosts_that_are_not_there(model_folder):
    config = runs.config(model_folder, algorithm="grpo", model__dtype="bfloat16")
    with use(2, jax.devices(), processes=2):
        model = warm_start.find_model(config)
        algorithm = factory.make(config)
        footprint = algorithm.footprint(factory.context(config, model), tasks=2, context=32)
        state, reference = algorithm.abstract_state(model.abstract_params), footprint.always["reference"]
        compiled = [program.compile() for program in footprint.programs.values()]
    assert {len(tensor.sharding.device_set) for tensor in state.params.values()} == {4}
    for part in (state.master, state.optimizers, reference, compiled[0].out_info, *compiled[1].out_info[:2]):
        leaves = [leaf for leaf in jax.tree.leaves(part) if leaf.ndim > 1]
        assert leaves and all(np.prod(leaf.sharding.shard_shape(leaf.shape)) == leaf.size / 8 for leaf in leaves)
    between_hosts, _ = traffic(compiled[0].as_text(), model=4)
    assert sum(between_hosts) >= sum(tensor.size for tensor in state.params.values()) / 8


@pytest.mark.parametrize("counts", [(12, 0), (9, 2), (1, 14), (8, 7)])
def test_uneven_replicas_share_the_backward_pass(counts):
    places = np.arange(-(-max(counts) // 4) * 4).reshape(-1, 1, 4)
    occupancy = (places < np.array(counts)[None, :, None]).reshape(-1, 8)
    rows = np.arange(1, occupancy.size + 1).reshape(occupancy.shape) * occupancy
    with use(1, jax.devices(), processes=2), whole():
        batches = [{"ids": jax.device_put(batch, sharding.placement((sharding.member_axis(8),)))} for batch in rows]
        ids = np.array([batch["ids"] for batch in balancing.compacted(batches, occupancy)])
    assert len(ids) == 2 and ids[ids > 0].tolist() == rows[occupancy].tolist()


def test_weights_are_read_shard_by_shard(model, monkeypatch):
    put, largest = sharding.put_weight, {}

    def watched(name, shape, read, rule):
        def watched_read(slices):
            shard = read(slices)
            largest[name] = max(largest.get(name, 0), shard.size)
            return shard

        return put(name, shape, watched_read, rule)

    monkeypatch.setattr(sharding, "put_weight", watched)
    with mesh(2, 4):
        tiny.assert_identical(model.weights.load(), dict(model.weights))
    assert all(largest[name] == tensor.size / 4 for name, tensor in model.weights.items() if tensor.ndim == 2)


@pytest.mark.parametrize("algorithm", ["es", "grpo"])
def test_nothing_compiles_after_the_warm_up(algorithm, compilations):
    config = runs.small(algorithm=algorithm, es__trainable=SOME)
    with mesh(2, 2), engines.open_env(config, "train") as env:
        model = warm_start.find_model(config)
        method, engine = factory.set_up(config, model), engines.build_engine(config, "train", env, model, 1)
        state = method.init(model.weights.load())
        for step in range(4):
            state, _ = method.step(state, StepInfo(step, 4), engines.rollout_fn_at(config, engine, step))
            if step == 0:
                compilations.clear()
    assert not compilations


def test_a_run_with_spread_state_moves_between_meshes(tmp_path, monkeypatch, caplog):
    config = functools.partial(runs.small, algorithm="grpo", steps=4, **PLAIN_GRADIENTS)
    rollout_fn_at = engines.rollout_fn_at

    def failing(config, engine, step):
        if step == 2:
            raise esopt.UserError("tripped")
        return rollout_fn_at(config, engine, step)

    esopt.train(config(mesh__model=2), tmp_path / "unbroken")
    for name, shards in [("same", 2), ("moved", 4)]:
        with monkeypatch.context() as patch, pytest.raises(esopt.UserError, match="tripped"):
            patch.setattr(engines, "rollout_fn_at", failing)
            esopt.train(config(mesh__model=2), tmp_path / name)
        assert checkpoints.saved_steps(tmp_path / name / "checkpoints") == [2]
        esopt.train(config(mesh__model=shards), tmp_path / name)
        assert ("The mesh changed" in caplog.text) == (name == "moved")
    runs.assert_same_run(tmp_path / "same", tmp_path / "unbroken")
    runs.assert_close_weights(tmp_path / "moved", tmp_path / "unbroken")


def test_one_device_evaluates_exports_and_replays_what_a_mesh_trained(model_folder, tmp_path):
    workdir = tmp_path / "run"
    last = esopt.train(runs.config(model_folder, mesh__population=2, mesh__model=4, es__trainable=SOME), workdir)
    evaluated = runs.command("eval", f"--workdir={workdir}")
    assert f'"eval/reward": {last["eval/reward"]}' in evaluated.stdout, evaluated.stderr
    for command in ("export", "replay"):
        assert runs.command(command, f"--workdir={workdir}", f"--out={tmp_path / command}").returncode == 0
        tiny.assert_identical(tiny.read_tensors(tmp_path / command), runs.exported(workdir))
    tiny.assert_identical(runs.exported(workdir, esopt.replay), runs.exported(workdir))
    assert (
        esopt.generate(tmp_path / "export", "hello", max_new_tokens=6).replace("\r", "\n") + "\n"  # As a pipe reads.
        == runs.command("generate", f"--model={tmp_path / 'export'}", "--prompt=hello", "--max_new_tokens=6").stdout
    )


@pytest.mark.parametrize("algorithm", ["es", "ppo"])
def test_the_plan_has_the_sizes_of_a_real_run(uneven_folder, tmp_path, algorithm):
    config = runs.config(
        uneven_folder,
        algorithm=algorithm,
        mesh__model=2,
        es__optimizer="adam",
        es__trainable=SOME,
        model__dtype="bfloat16",
    )
    (tmp_path / "config.json").write_bytes((uneven_folder / "config.json").read_bytes())  # No weights there.
    planned = esopt.plan(esopt.load_config(config, {"model.name": tmp_path}), devices=4, memory_gb=1)
    state, _, _ = take_steps(config, (2, 2))
    with mesh(2, 2):
        rows = (2, planned["episodes_at_once"])
        cache = decoder.empty_cache(warm_start.find_model(config).architecture, rows, 128, "bfloat16")
    predicted = [planned["always_gb"]["weights"], planned["always_gb"]["optimizer"], planned["rollouts_gb"]["cache"]]
    real = [on_one_device(part) / 1e9 for part in (state.params, state._replace(params=None), cache)]
    assert predicted == pytest.approx(real, abs=1e-6)
    if algorithm == "ppo":
        with mesh(2, 2):
            gradients = on_one_device(update.empty_accumulator(state.parts, ("pg/loss", "pg/clip_fraction")))
        assert planned["update_gb"]["gradients"] == pytest.approx(gradients / 1e9, abs=1e-6)
    assert planned["fits"] and planned["rollouts_gb"]["working"] > 0
