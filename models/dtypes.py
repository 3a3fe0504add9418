"""The type that `model.dtype=auto` stands for."""

from esopt.core import target
from esopt.models.config import AUTO


def resolve(dtype: str) -> str:
    """For `auto` this starts JAX's backend, unless a target is stated. A parent process must state one."""
    if dtype != AUTO:
        return dtype
    return "bfloat16" if target.current().has_bfloat16 else "float32"
