"""`jax.jit` for the programs that run the model, with the options that XLA's CPU compiler needs for them."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from esopt.core import target

_ON_A_CPU = {
    # This pass drops optimisation barriers before fusion, which also undoes every rematerialisation.
    "xla_disable_hlo_passes": "cse_barrier_expander",
    # The default order starts all that can start, and so holds every layer's temporaries at once.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}


class Program:
    """Jitted on first use, since importing must not claim a device. It cannot be called inside another program."""

    def __init__(self, function: Callable[..., Any], **jit_arguments: Any) -> None:
        self.function, self._jit_arguments = function, jit_arguments

    @functools.cached_property
    def _jitted(self) -> Any:
        options = _ON_A_CPU if target.current().is_cpu else None
        return jax.jit(self.function, compiler_options=options, **self._jit_arguments)

    def __call__(self, *arguments: Any) -> Any:
        return self._jitted(*arguments)

    def lower(self, *arguments: Any) -> jax.stages.Lowered:
        return self._jitted.lower(*arguments)


def program(**jit_arguments: Any) -> Callable[[Callable[..., Any]], Program]:
    return functools.partial(Program, **jit_arguments)
