"""SkillGate on a language model that reads skills through tool calls. docs/results.md has the commands.

Each kind of goods has a skill for the day and one for the night. It is always night, which only the rewards reveal.
The right skill lists two doors. In training one of them is shut, so even the right skill often fails. Evaluation has
both open, and asks about goods that only the demonstrations ask about.

Run this file to print the demonstrations of a warm start, since a model this small does not call tools by itself.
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
SHIFTS = ("day", "night")
SENDERS = ("Oslo", "Lima", "Cairo", "Delhi")
READ_SKILL = {
    "name": "read_skill",
    "description": "Shows the body of one of the listed skills.",
    "parameters": {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]},
}


class Depot:
    system_prompt, stop_strings, max_new_tokens = "You work at a depot.", ("</tool_call>", "."), 40

    def __init__(self, split: str = "train") -> None:
        self._split = split

    def reset(self, *, seed: int) -> tuple[str, dict[str, Any]]:
        rng = random.Random(seed)
        kind, sender = rng.choice(list(GOODS)), rng.choice(SENDERS)
        *trained, held_out = GOODS[kind]
        goods = rng.choice(trained) if self._split == "train" else held_out
        doors = re.findall(f"{goods}: door ([0-9])", (SKILLS / f"{kind}-night" / "SKILL.md").read_text())
        self._open = [rng.choice(doors)] if self._split == "train" else doors
        roles = {f"{kind}-night": "oracle", f"{kind}-day": "misleading"}
        return f"{sender} sends {goods}. Which door?", {"skills": roles}

    def step(self, reply: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        is_right = "".join(re.findall("[0-9]", reply)) in self._open
        return "", float(is_right), True, False, {"success": is_right}


def demonstration(seed: int) -> dict[str, Any]:
    """It reads the goods' skill for either shift, and names either door. The doors are made up."""
    rng = random.Random(f"demonstration {seed}")
    kind = rng.choice(list(GOODS))
    sender, goods, shift = rng.choice(SENDERS), rng.choice(GOODS[kind]), rng.choice(SHIFTS)
    slate = [f"- {each}-{when}: Doors for {each} by {when}." for each in GOODS for when in SHIFTS]
    listing = "\n".join(["These skills may help. To see one, call read_skill.", *rng.sample(slate, len(slate))])
    name, numbers = f"{kind}-{shift}", rng.sample(range(1, 10), 6)
    doors = {each: (numbers.pop(), numbers.pop()) for each in GOODS[kind]}
    call = {"type": "function", "function": {"name": "read_skill", "arguments": {"name": name}}}
    body = "\n".join([f"The skill {name} says:", *(f"{each}: door {door}" for each in doors for door in doors[each])])
    messages = [
        {"role": "system", "content": Depot.system_prompt},
        {"role": "user", "content": f"{listing}\n\n{sender} sends {goods}. Which door?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": f"{body}\n\nNo more tools can be called."},
        {"role": "assistant", "content": f"The {goods} go to door {rng.choice(doors[goods])}."},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": READ_SKILL}]}


def get_config() -> esopt.Config:
    task = {"name": f"{__file__}:Depot", "eval_args": {"split": "eval"}, "skills": SKILLS, "tools": "read_skill"}
    changes = {f"env.{name}": value for name, value in (task | {"tool_turns": 1}).items()}
    changes |= {"tasks_per_step": 8, "grpo.group_size": 4, "grpo.learning_rate": 1e-5, "eval_sampling.temperature": 1.0}
    changes |= {"grpo.reduction": "token_mean", "grpo.clip_high": 0.28, "sweep.methods": "grpo,grpo+skillgate"}
    changes |= {"steps": 4, "budget.evaluations": 2, "sft.learning_rate": 1e-4, "sft.remat": False}
    return esopt.load_config("cope_lm", changes)


if __name__ == "__main__":
    print(*(json.dumps(demonstration(seed)) for seed in range(96)), sep="\n")
