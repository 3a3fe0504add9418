"""What keeps a run's score from being the whole story, as its `result.json` holds it."""

from collections.abc import Mapping, Sequence
from typing import Any

from esopt.experiments.run import scores

OURS = ("context_truncations", "turn_truncations")  # These limits are ours, and no part of the task.


def of_run(rows: Sequence[Mapping[str, float]], manifest: Mapping[str, Any]) -> dict[str, Any]:
    """From its metrics. `limits` are the last evaluation's, and `cut_episodes` counts all of the run's."""
    last = [row for row in rows if "eval/reward" in row][-1]
    return {
        "tasks": scores.kind_of_tasks(manifest),
        "limits": {name: last.get(f"eval/{name}", 0) for name in scores.LIMITS},
        "cut_episodes": sum(
            row.get(f"{part}/{name}", 0) for row in rows for part in ("train", "eval") for name in OURS
        ),
    }
