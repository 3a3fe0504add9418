"""`esopt bench es`: one ES generation, beside plain inference, bare matmuls and a PyTorch loop."""

import dataclasses
from typing import Any

from esopt.experiments.bench import harness
from esopt.experiments.bench.harness import Side, ratio
from esopt.experiments.bench.workload import DEFAULT_MODEL, Workload

_PEERS = ("torch", "transformers")


def run(model: str = DEFAULT_MODEL, dtype: str = "float32", repeats: int = 3) -> dict[str, Any]:
    harness.require(*_PEERS)
    work = Workload(model, dtype)
    spread = dataclasses.replace(work, members=work.members * work.tasks, tasks=1, own_tasks=True)
    entrants = {
        "inference": Side("jax_sides", "inference", (work,)),
        "low_rank": Side("jax_sides", "training", (work, {"es.rank": 1})),
        "own_tasks": Side("jax_sides", "training", (spread, {"es.rank": 1})),
        "matmul_floor": Side("jax_sides", "matmul_floor", (work,)),
        "dense": Side("jax_sides", "training", (work, {"es.rank": 0})),
        "pytorch_loop": Side("torch_side", "generations", (work,)),
    }
    sides = harness.race(entrants, repeats, generated_tokens=work.generated_tokens)
    return {
        "low_rank_speedup": ratio(sides, "pytorch_loop", "low_rank"),
        "dense_speedup": ratio(sides, "pytorch_loop", "dense"),
        "low_rank_share_of_inference_speed": ratio(sides, "inference", "low_rank"),
        "low_rank_share_of_floor_speed": ratio(sides, "matmul_floor", "low_rank"),
        "own_tasks_over_low_rank": ratio(sides, "own_tasks", "low_rank"),
        "sides": sides,
        "workload": dataclasses.asdict(work),
        **harness.setting(*_PEERS),
    }
