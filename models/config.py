"""Settings of the model and of its sampler."""

import dataclasses
from typing import Any

from esopt.core.errors import UserError
from esopt.core.options import Options, option

DTYPES = ("float32", "bfloat16")
AUTO = "auto"
PATH_STARTS = (".", "/", "~")  # A model.name that begins otherwise may be a hub id.
ALL_LINEAR = "all-linear"
SMALL = "small"  # As model.name: a policy that is made for a device environment.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(Options):
    name: str = option(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "Hub id or folder of a Llama, Qwen, Gemma 3, Mistral or SmolLM3 model; the workdir of a run to branch from; or "
        "small, for a device environment.",
        resumable=True,  # A model may move; a resume compares the weights themselves.
    )
    revision: str | None = option(
        None, "Branch, tag or commit on the hub. For a run, a step or best. Unset: the newest.", resumable=True
    )
    dtype: str = option(
        AUTO,
        "Type of the weights, the inputs of matmuls and the KV cache. The residual stream, norms, softmax and noise "
        "stay in float32. auto is bfloat16 on a TPU or a GPU from Ampere on, and float32 elsewhere. Presets with a "
        "small policy use float32. A run or sweep keeps its starting type on any machine.",
        choices=(AUTO, *DTYPES),
    )
    attention: str = option(
        "auto",
        "fused uses FlashAttention kernels for prefill, decoding and the backward pass. A CPU only interprets them, "
        "as a slow check. plain is ordinary JAX. auto is fused on any accelerator that supports it.",
        choices=("auto", "plain", "fused"),
        resumable=True,
    )
    chat_args: dict[str, Any] = option({}, 'Variables for the chat template, e.g. {"enable_thinking": false}.')


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoRAConfig(Options):
    """Low-rank adapters on a frozen model: the `lora.*` fields rank, alpha and target_modules."""

    rank: int = option(0, "Rank of the adapters, which are trained in place of the weights; 0 is off.", at_least=0)
    alpha: float = option(32.0, "An adapter's output is multiplied by alpha / rank.", above=0)
    target_modules: tuple[str, ...] = option(
        (ALL_LINEAR,), "The layers to adapt in every block, such as q_proj,v_proj. all-linear is all of them."
    )
    rate_factor: float = option(
        10.0, "Multiplies the default learning rate, which suits whole weights. One that you set is kept.", above=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.target_modules:
            raise UserError(f"target_modules names no layer. Give some, or {ALL_LINEAR}.")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshConfig(Options):
    population: int | None = option(
        None,
        "Shards that each play a share of the episodes. Unset: all that the devices allow.",
        at_least=1,
        resumable=True,
    )
    model: int = option(1, "Devices that share one copy of the weights.", at_least=1, resumable=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SmallConfig(Options):
    layers: int = option(2, "Blocks of the small policy.", at_least=1)
    width: int = option(48, "Width of the small policy.", at_least=2)
    heads: int = option(
        3, "Attention heads, which share keys and values. 0 makes an MLP that sees only the last token.", at_least=0
    )
    rope_theta: float = option(
        1e4, "Base of the rotary positions. A huge base nearly ignores order.", above=1, at_most=1e36
    )
    start: str = option(
        "random",
        "Random weights, or a warm start that imitates a clean demonstrator or one with a bad habit.",
        choices=("random", "clean", "flawed"),
    )
    seed: int = option(0, "Seed of the starting weights, whatever the run's seed.", at_least=0, at_most=2**31 - 1)
    flawed_steps: int = option(
        4000, "Imitation updates for the flawed start: enough to learn both the skill and the habit.", at_least=1
    )
    clean_steps: int = option(
        1500, "Imitation updates for the clean start: few enough to leave something to learn.", at_least=1
    )
    imitation_batch: int = option(32, "Demonstrations in each imitation update.", at_least=1)
    imitation_horizons: tuple[int, ...] = option(
        (), "Horizons that imitation cycles through. Empty: env.horizon.", at_least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads and self.width % (2 * self.heads):
            raise UserError(f"width must be a multiple of {2 * self.heads}, twice small.heads; not {self.width}.")

    @property
    def imitation_steps(self) -> int:
        return {"random": 0, "clean": self.clean_steps, "flawed": self.flawed_steps}[self.start]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingConfig(Options):
    temperature: float = option(0.0, "The sampling temperature; 0 is greedy.", at_least=0)
    top_k: int = option(0, "Keep the k likeliest tokens; 0 keeps all.", at_least=0)
    top_p: float = option(1.0, "Keep the likeliest tokens that hold this much mass.", above=0, at_most=1)
    min_p: float = option(0.0, "Drop tokens below this share of the top probability.", at_least=0, at_most=1)
    presence_penalty: float = option(0.0, "Subtracted from the logits of tokens already in this reply.")
    repetition_penalty: float = option(
        1.0, "Penalises tokens in the prompt or reply by this factor; 1 is off.", above=0
    )
    max_new_tokens: int | None = option(
        None, "Longest reply. Unset: training's limit, else the environment's, else 64.", at_least=1
    )
    stop_tokens: tuple[str, ...] = option(
        (), "Tokens that end a reply, besides the checkpoint's own.", keeps_spaces=True
    )
