"""The peer: ES as it is usually written with PyTorch and transformers.

It does our generation's work: antithetic pairs, so one draw per pair in the update, and each member's tasks
as one batch with a KV cache.
"""

import itertools
from collections.abc import Callable

import numpy as np
import torch
import transformers

from esopt import shaping
from esopt.experiments.bench import workload
from esopt.models import hub

_SIGMA, _STEP_SIZE = 1e-2, 5e-3


def prepare(work: workload.Workload) -> Callable[[], int]:
    """A function that runs one generation and returns the tokens written."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(hub.locate(work.model)[0], dtype=torch.float32).to(device)
    model.generation_config = transformers.GenerationConfig(max_new_tokens=work.new_tokens, do_sample=False)
    prompts = torch.as_tensor(work.prompts(model.config.vocab_size), device=device)
    seeds = itertools.count()

    def add_noise(seed: int, size: float) -> None:
        generator = torch.Generator(device).manual_seed(seed)
        for tensor in model.parameters():
            tensor.add_(torch.randn(tensor.shape, generator=generator, device=device), alpha=size)

    @torch.inference_mode()
    def generation() -> int:
        pairs = [next(seeds) for _ in range(work.members // 2)]
        rewards, tokens = [], 0
        for seed, sign in itertools.product(pairs, (1, -1)):
            add_noise(seed, sign * _SIGMA)
            replies = model.generate(prompts, attention_mask=torch.ones_like(prompts))[:, work.prompt_tokens :]
            add_noise(seed, -sign * _SIGMA)
            rewards.append(np.mean([workload.reward(reply) for reply in replies.tolist()]))
            tokens += replies.numel()
        weights = shaping.member_weights(np.array(rewards), "zscore")
        for seed, difference in zip(pairs, weights[::2] - weights[1::2], strict=True):
            add_noise(seed, _STEP_SIZE * difference / work.members)
        if device == "cuda":
            torch.cuda.synchronize()
        return tokens

    return generation
