"""Environments, trajectories and the rollout engine."""
