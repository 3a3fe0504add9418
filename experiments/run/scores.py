"""An evaluation in words, with all that limits what it says."""

from collections.abc import Mapping
from typing import Any

# Counts that an evaluation states whenever they are above 0.
LIMITS = {
    "env_errors": "episodes that failed, and count as unsolved",
    "context_truncations": "episodes cut by the context limit",
    "turn_truncations": "episodes cut by the default limit on turns",
    "cut_replies": "replies cut short",
}


def kind_of_tasks(manifest: Mapping[str, Any]) -> str:
    if manifest["config"].get("eval_split") == "validation":
        return "validation"
    return "held-out" if manifest.get("held_out") else "evaluation"


def remarks(scores: Mapping[str, float]) -> list[str]:
    found = [f"{what}: {scores[f'eval/{name}']:,.0f}" for name, what in LIMITS.items() if scores.get(f"eval/{name}")]
    played = f"{scores['eval/episodes']:,.0f}"
    if available := scores.get("eval/available_tasks"):
        return [f"a sample of {played} of {available:,.0f} tasks", *found]
    return [f"{played} tasks", *found] if found else []


def in_words(scores: Mapping[str, float]) -> str:
    success = f"success {scores['eval/success']:.1%}, " if "eval/success" in scores else ""
    notes = remarks(scores)
    return f"{success}reward {scores['eval/reward']:.3f}" + f" ({'; '.join(notes)})" * bool(notes)
