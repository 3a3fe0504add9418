"""The kind of device that programs are built for. All code that differs by platform asks here.

It is JAX's default device, unless a caller states another in order to compile for hardware that is not at hand.
"""

import contextlib
from typing import NamedTuple

import jax


class Target(NamedTuple):
    platform: str  # cpu, gpu or tpu
    compute_capability: int = 0  # The major version of an NVIDIA GPU.

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def has_bfloat16(self) -> bool:
        """In its matrix units. NVIDIA GPUs before Ampere, such as Colab's T4, would only emulate it."""
        return not self.is_cpu and not 0 < self.compute_capability < 8


SIMULATED = Target("simulated")  # An accelerator's programs, for the CPU's compiler. They are only analysed.

_stated = jax.make_user_context(None)  # Part of jit's cache key, so no trace is reused for another target.


def current() -> Target:
    """Unless a target is stated, this starts JAX's backend, which takes the accelerator."""
    if _stated.value is not None:
        return _stated.value
    major = getattr(jax.local_devices()[0], "compute_capability", "").partition(".")[0]
    return Target(jax.default_backend(), int(major) if major.isdecimal() else 0)


def compiling_for(target: Target) -> contextlib.AbstractContextManager[None]:
    return _stated(target)
