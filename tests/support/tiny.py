"""Tiny random checkpoints, written without PyTorch, and a slow NumPy decoder to check ours against."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers

from esopt.models import decoder
from esopt.models.architecture import read_architecture
from esopt.models.config import ModelConfig
from esopt.models.layers import LowRank
from esopt.models.model import Model
from esopt.models.sampler import sampling

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ALWAYS_THINKING = TEMPLATE + "{% if add_generation_prompt %}<think>{{ '\\n' }}{% endif %}"
THINKING = ALWAYS_THINKING + "{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}"
START, END = 0, 1
CONFIG = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 272,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "attention_bias": True,
    "tie_word_embeddings": True,
    "eos_token_id": END,
}

HYBRID = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "layer_types": ["linear_attention", "full_attention"],
    "attention_bias": False,
    "partial_rotary_factor": 0.5,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 8,
}

# Three layers, which its pattern of windows does not divide.
GEMMA = {
    "model_type": "gemma3_text",
    "architectures": ["Gemma3ForCausalLM"],
    "num_hidden_layers": 3,
    "attention_bias": False,
    "sliding_window": 4,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 20,
    "rope_local_base_freq": 50.0,
    "rope_theta": 300.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}


def write_tokenizer(folder, template=TEMPLATE):
    """Byte-level, with a few merges so that some text has more than one tokenisation."""
    merges = [("a", "b"), ("ab", "c"), ("u", "s"), ("e", "r"), ("us", "er"), ("Ċ", "Ċ")]
    merges += [("~", letter) for letter in "ABCDEFGH"]  # To fill the vocabulary.
    pieces = ["<|im_start|>", "<|im_end|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {piece: index for index, piece in enumerate(pieces + [left + right for left, right in merges])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(pieces[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "chat_template": template,
        "eos_token": "<|im_end|>",
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer


def write_model(folder, seed=0, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    config, rng = CONFIG | changes, np.random.default_rng(seed)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {
        name: (0.2 * rng.normal(size=shape) + ("norm" in name) - 3 * ("A_log" in name)).astype(np.float32)
        for name, shape in decoder.parameter_shapes(read_architecture(config, "tiny")).items()
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    write_tokenizer(folder)
    return folder


def find(folder, **settings):
    """In float32 on any device, to be compared with slow references."""
    return Model.find(ModelConfig(name=str(folder), dtype="float32", **settings))


def read_tensors(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in safetensors.numpy.load_file(file).items()}


def assert_identical(left, right):
    assert left and left.keys() == right.keys()
    for name in left:
        assert np.asarray(left[name]).tobytes() == np.asarray(right[name]).tobytes(), name


def member_params(weights, member):
    """One member's weights with its perturbation written out."""
    params = {name: np.array(tensor, np.float64) for name, tensor in weights.params.items()}
    for name, noise in (weights.perturbation or {}).items():
        of_member = jax.tree.map(lambda leaf: np.asarray(leaf[member], np.float64), noise)
        params[name] += of_member.rows.T @ of_member.columns if isinstance(noise, LowRank) else of_member
    return params


def forward(architecture, weights, tokens, valid, cache):
    return decoder.forward_tagged(architecture, weights, jnp.where(valid, tokens, decoder.PAD)[..., None], cache)


def log_probabilities(logits, config):
    return jax.nn.log_softmax(sampling.truncate(logits / config.temperature, config))


def our_logits(architecture, weights, tokens):
    """[P, B, T] -> [P, B, T, V], in one pass."""
    tokens = jnp.asarray(tokens)
    cache = decoder.empty_cache(architecture, tokens.shape[:2], tokens.shape[2], weights.dtype)
    hidden, _ = forward(architecture, weights, tokens, tokens >= 0, cache)
    return np.asarray(decoder.logits(architecture, weights, hidden))


def slow_logits(arch, params, tokens, tags=()):
    """[T] -> [T, V] in float64, head by head, with no cache, batch or padding."""
    params = {name: np.asarray(tensor, np.float64) for name, tensor in params.items()}
    length, half = len(tokens), arch.rotary_width // 2

    def linear(x, name):
        return x @ params[f"{name}.weight"].T + params.get(f"{name}.bias", 0)

    def norm(x, name, offset=arch.zero_centred_norms):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + arch.norm_eps) * (offset + params[f"{name}.weight"])

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    def silu(x):
        return x * sigmoid(x)

    def gelu(x):
        return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))

    def head(x, layer, view, kind, index):
        y = linear(x, f"{layer}.self_attn.{kind}_proj").reshape(length, -1, arch.head_width)[:, index]
        if kind == "v":
            return y
        y = norm(y, f"{layer}.self_attn.{kind}_norm") if arch.qk_norm else y
        if view.rope_theta is None:
            return y
        stretch = view.rope_scaling.factor if view.rope_scaling else 1  # Only linear scaling.
        angles = np.outer(np.arange(length) / stretch, view.rope_theta ** -(np.arange(half) / half))
        turned = (y[:, :half] + 1j * y[:, half : 2 * half]) * np.exp(1j * angles)
        return np.hstack([turned.real, turned.imag, y[:, 2 * half :]])

    def attention(x, layer, view):
        mixed, stride = [], 1 + arch.gated_attention
        for index in range(arch.heads):
            shared = index // (arch.heads // arch.kv_heads)
            scores = head(x, layer, view, "q", stride * index) @ head(x, layer, view, "k", shared).T
            shares = np.triu(np.tril(np.exp(scores * arch.query_scale)), 1 - (view.window or length))
            mixed.append(shares / shares.sum(-1, keepdims=True) @ head(x, layer, view, "v", shared))
            if arch.gated_attention:
                mixed[-1] *= sigmoid(
                    linear(x, f"{layer}.self_attn.q_proj").reshape(length, arch.heads, 2, -1)[:, index, 1]
                )
        return linear(np.hstack(mixed), f"{layer}.self_attn.o_proj")

    def delta_net(x, name):
        sizes, mixed = arch.delta_net, []
        channels = zip(linear(x, f"{name}.in_proj_qkv").T, params[f"{name}.conv1d.weight"][:, 0], strict=True)
        convolved = silu(np.array([np.convolve(line, taps[::-1])[:length] for line, taps in channels]).T)
        both, values = np.split(convolved, [2 * sizes.key_heads * sizes.key_width], axis=1)
        both, values = both.reshape(length, 2, sizes.key_heads, -1), values.reshape(length, sizes.value_heads, -1)
        both = both / np.sqrt((both**2).sum(-1, keepdims=True) + 1e-6)
        durations = np.log1p(np.exp(linear(x, f"{name}.in_proj_a") + params[f"{name}.dt_bias"]))
        decays, strengths = (
            np.exp(-np.exp(params[f"{name}.A_log"]) * durations),
            sigmoid(linear(x, f"{name}.in_proj_b")),
        )
        for index in range(sizes.value_heads):
            matrix, outputs = np.zeros((sizes.key_width, sizes.value_width)), []
            for place, (query, key) in enumerate(both[:, :, index // (sizes.value_heads // sizes.key_heads)]):
                matrix = decays[place, index] * matrix
                matrix = matrix + np.outer(key, strengths[place, index] * (values[place, index] - key @ matrix))
                outputs.append(query @ matrix / np.sqrt(sizes.key_width))
            mixed.append(norm(np.array(outputs), f"{name}.norm", offset=0))
        return linear(np.hstack(mixed) * silu(linear(x, f"{name}.in_proj_z")), f"{name}.out_proj")

    def mlp(x, name):
        gate, up = linear(x, f"{name}.gate_proj"), linear(x, f"{name}.up_proj")
        return linear({"silu": silu, "gelu": gelu}[arch.activation](gate) * up, f"{name}.down_proj")

    x = params["model.embed_tokens.weight"][np.asarray(tokens)] * arch.embedding_scale
    for place, token_tags in enumerate(tags):
        x[place] += sum(params["model.embed_tags.weight"][:, tag] for tag in token_tags if tag >= 0)
    for index, view in enumerate(arch.layer_views):
        layer = f"model.layers.{index}"
        if not arch.heads:
            x = x + mlp(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
            continue
        normed, recurrent = norm(x, f"{layer}.input_layernorm"), f"{layer}.linear_attn"
        mixed = delta_net(normed, recurrent) if f"{recurrent}.A_log" in params else attention(normed, layer, view)
        if arch.sandwich_norms:
            x = x + norm(mixed, f"{layer}.post_attention_layernorm")
            fed = mlp(norm(x, f"{layer}.pre_feedforward_layernorm"), f"{layer}.mlp")
            x = x + norm(fed, f"{layer}.post_feedforward_layernorm")
        else:
            x = x + mixed
            x = x + mlp(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
    return linear(norm(x, "model.norm"), "model.embed_tokens" if arch.tied_embeddings else "lm_head")
