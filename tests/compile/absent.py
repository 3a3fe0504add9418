"""Runs of published models at their real widths and with few layers, as programs for hardware that is not here."""

import json
import re

import esopt
from esopt.experiments.memory_plan import programs

_COMPUTATION = re.compile(r"^(?:ENTRY )?%\S+ \(.*\{\n((?:  .*\n)+)\}", re.MULTILINE)
_OPERATION = re.compile(r"^  (?:ROOT )?%\S+ = (?:\(.*?\)|\S+) ([a-z-]+)\(", re.MULTILINE)
_ATTENTION = re.compile(r'custom_call_target="(__gpu\$xla.gpu.triton|triton_kernel_call|mosaic_gpu)')
_NO_KERNEL = {"parameter", "constant", "get-tuple-element", "tuple", "bitcast"}


def describe(folder, description, layers, settings, preset="math"):
    (folder / "config.json").write_text(json.dumps({**description, "num_hidden_layers": layers}))
    return programs.describe(esopt.load_config(preset, {"model.name": str(folder), **settings}), 76e9)


def kernels_of_a_token(compiled):
    """The operations of the loop that calls the attention kernel."""
    (body,) = filter(_ATTENTION.search, _COMPUTATION.findall(compiled.as_text()))
    return [operation for operation in _OPERATION.findall(body) if operation not in _NO_KERNEL]
