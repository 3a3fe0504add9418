"""Evolution strategies for language-model agents. The names in `__all__` are the public API."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = [
    "ES",
    "Config",
    "UserError",
    "evaluate",
    "export",
    "generate",
    "load_config",
    "plan",
    "read_metrics",
    "read_transcripts",
    "replay",
    "report",
    "sweep",
    "train",
]

# Imported on first use, so that `import esopt` and `esopt --help` do not load JAX.
_MODULES = {
    "Config": "experiments.config",
    "ES": "pytrees",
    "UserError": "models.errors",
    "evaluate": "experiments.inference",
    "export": "experiments.exporting",
    "generate": "experiments.inference",
    "load_config": "experiments.loading",
    "plan": "experiments.memory_plan.plan",
    "read_metrics": "experiments.logs",
    "read_transcripts": "experiments.logs",
    "replay": "experiments.exporting",
    "report": "experiments.report",
    "sweep": "experiments.sweep.runner",
    "train": "experiments.training",
}

if TYPE_CHECKING:
    from esopt.experiments.config import Config
    from esopt.experiments.exporting import export, replay
    from esopt.experiments.inference import evaluate, generate
    from esopt.experiments.loading import load_config
    from esopt.experiments.logs import read_metrics, read_transcripts
    from esopt.experiments.memory_plan.plan import plan
    from esopt.experiments.report import report
    from esopt.experiments.sweep.runner import sweep
    from esopt.experiments.training import train
    from esopt.models.errors import UserError
    from esopt.pytrees import ES
else:  # Hidden from type checkers, which would let it excuse any misspelt name.

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'esopt' has no attribute {name!r}")
        return getattr(importlib.import_module(f"esopt.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
