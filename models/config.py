"""Settings of the model and of its sampler."""

import dataclasses
from typing import Any

from esopt.models.options import Options, option

DTYPES = ("float32", "bfloat16")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(Options):
    name: str = option(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "Hub id or folder of a Llama, Qwen2 or Qwen3 checkpoint.",
        resumable=True,  # A model may move; a resume compares the weights themselves.
    )
    revision: str | None = option(None, "Branch, tag or commit on the hub.", resumable=True)
    dtype: str = option("float32", "Type of the weights and activations.", choices=DTYPES)
    chat_args: dict[str, Any] = option({}, 'Variables for the chat template, e.g. {"enable_thinking": false}.')


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingConfig(Options):
    temperature: float = option(0.0, "0 is greedy.", at_least=0)
    top_k: int = option(0, "Keep the k likeliest tokens; 0 keeps all.", at_least=0)
    top_p: float = option(1.0, "Keep the likeliest tokens that hold this much mass.", above=0, at_most=1)
    min_p: float = option(0.0, "Drop tokens below this share of the top probability.", at_least=0, at_most=1)
    presence_penalty: float = option(0.0, "Subtracted from the logits of tokens already in this reply.")
    repetition_penalty: float = option(1.0, "Divides the logits of tokens in the context; 1 is off.", above=0)
    max_new_tokens: int | None = option(
        None, "Longest reply. Unset: training's limit, else the environment's, else 64.", at_least=1
    )
    stop_tokens: tuple[str, ...] = option((), "Tokens that end a reply, besides the checkpoint's own.")
