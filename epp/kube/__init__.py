"""Kubernetes: pools and their pods, leader election, rollout state, the metrics token check, and `epp doctor`."""
