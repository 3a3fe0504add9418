"""SkillGate on a language model that reads skills through tool calls. docs/results.md has the commands.

Goods go to a door that only the right skill knows, and each skill has a look-alike for the other shift. Run this file
to print the demonstrations of a warm start, since a model this small does not call tools by itself.
"""

import json
import random
import re
from pathlib import Path
from typing import Any

import esopt

SKILLS = Path(__file__).parent / "skills"
GOODS = {
    "fruit": ("apples", "pears", "plums"),
    "tools": ("saws", "drills", "hammers"),
    "toys": ("dolls", "kites", "balls"),
}
TIMES = {"day": ("at noon", "in the morning", "by day"), "night": ("at midnight", "after dark", "at night")}
SENDERS = {"train": ("Oslo", "Lima", "Cairo", "Delhi"), "eval": ("Paris", "Tokyo", "Quito", "Perth")}
READ_SKILL = {
    "name": "read_skill",
    "description": "Shows the body of one of the listed skills.",
    "parameters": {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]},
}


def _delivery(rng: random.Random, split: str) -> tuple[str, str, str, str]:
    """The sender, the goods, their kind and the shift."""
    kind = rng.choice(list(GOODS))
    return rng.choice(SENDERS[split]), rng.choice(GOODS[kind]), kind, rng.choice(list(TIMES))


class Depot:
    system_prompt, stop_strings, max_new_tokens = "You work at a depot.", ("</tool_call>", "."), 40

    def __init__(self, split: str = "train") -> None:
        self._split = split

    def reset(self, *, seed: int) -> tuple[str, dict[str, Any]]:
        rng = random.Random(seed)
        sender, goods, kind, shift = _delivery(rng, self._split)
        body = (SKILLS / f"{kind}-{shift}" / "SKILL.md").read_text()
        self._doors = re.findall(f"{goods}: door ([0-9])", body)
        roles = {f"{kind}-{each}": "oracle" if each == shift else "misleading" for each in TIMES}
        return f"{sender} sends {goods} {rng.choice(TIMES[shift])}. Which door?", {"skills": roles}

    def step(self, reply: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        is_right = re.findall("[0-9]", reply) == self._doors
        return "", float(is_right), True, False, {"success": is_right}


def demonstration(seed: int) -> dict[str, Any]:
    """No time is given, so it reads the goods' skill for either shift. Its doors are made up, so none is memorised."""
    rng = random.Random(f"demonstration {seed}")
    sender, goods, kind, shift = _delivery(rng, "train")
    slate = [f"- {each}-{when}: Doors for {each} by {when}." for each in GOODS for when in TIMES]
    listing = "\n".join(["These skills may help. To see one, call read_skill.", *rng.sample(slate, len(slate))])
    name, doors = f"{kind}-{shift}", dict(zip(GOODS[kind], rng.sample(range(1, 10), 3), strict=True))
    call = {"type": "function", "function": {"name": "read_skill", "arguments": {"name": name}}}
    body = "\n".join([f"The skill {name} says:", *(f"{each}: door {door}" for each, door in doors.items())])
    messages = [
        {"role": "system", "content": Depot.system_prompt},
        {"role": "user", "content": f"{listing}\n\n{sender} sends {goods}. Which door?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": f"{body}\n\nNo more tools can be called."},
        {"role": "assistant", "content": f"The {goods} go to door {doors[goods]}."},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": READ_SKILL}]}


def get_config() -> esopt.Config:
    task = {"name": f"{__file__}:Depot", "eval_args": {"split": "eval"}, "skills": SKILLS, "tools": "read_skill"}
    changes = {f"env.{name}": value for name, value in (task | {"tool_turns": 1}).items()}
    changes |= {"tasks_per_step": 8, "grpo.group_size": 4, "grpo.learning_rate": 5e-6, "eval_sampling.temperature": 1.0}
    changes |= {"grpo.reduction": "token_mean", "grpo.clip_high": 0.28, "sweep.methods": "grpo,grpo+skillgate"}
    return esopt.load_config("cope_lm", changes | {"sft.learning_rate": 1e-4, "sft.remat": False})


if __name__ == "__main__":
    print(*(json.dumps(demonstration(seed)) for seed in range(96)), sep="\n")
