"""Configs, the training loop, work directories, reports and benchmarks."""
