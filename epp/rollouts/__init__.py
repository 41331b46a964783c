"""Runs rollouts: keeps their state, takes their samples, and lets an operator steer them."""
