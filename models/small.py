"""Small policies for device environments: Llama decoders whose tokens may carry tags."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from esopt.models import decoder
from esopt.models.architecture import Architecture
from esopt.models.config import SmallConfig


def describe(config: SmallConfig, vocab_size: int, tags: int) -> dict[str, Any]:
    """The policy's `config.json`."""
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": vocab_size,
        "esopt_tags": tags,
        "hidden_size": config.width,
        "intermediate_size": 3 * config.width // 2,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        **({"num_key_value_heads": 1} if config.heads else {"head_dim": 2}),
        "max_position_embeddings": 2**20,
        "rope_theta": config.rope_theta,
        "tie_word_embeddings": False,
    }


def random_params(architecture: Architecture, seed: int) -> decoder.Params:
    """Matrices preserve the scale of their input, and the output distribution starts close to uniform."""
    params = {}
    for index, (name, shape) in enumerate(sorted(decoder.parameter_shapes(architecture).items())):
        fan_in = architecture.width if "embed" in name else shape[-1]
        scale = (0.1 if name == decoder.HEAD else 1.0) / math.sqrt(fan_in)
        key = jax.random.fold_in(jax.random.key(seed), index)
        params[name] = jnp.ones(shape) if len(shape) == 1 else scale * jax.random.normal(key, shape)
    return params
