"""Canary rollouts: a pure state machine, and the measures that feed it."""
