"""The GPUs that a process was given, found without starting JAX."""

import os
from pathlib import Path


def visible() -> list[str]:
    """As CUDA_VISIBLE_DEVICES would name them."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return []
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [] if listed in ("", "-1") else listed.split(",")
    return [str(number) for number in range(len(device_files()))]


def device_files() -> list[str]:
    """Those that a cgroup lets this process open. Tasks that are confined to different GPUs each call theirs 0."""
    return sorted(path.name for path in Path("/dev").glob("nvidia[0-9]*") if os.access(path, os.R_OK))
