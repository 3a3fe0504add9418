"""`esopt bench device`: whether this device computes correctly, and how much of its speed we use."""

from esopt.experiments.bench.device.suite import run

__all__ = ["run"]
