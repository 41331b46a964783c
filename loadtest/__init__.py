"""Simulated model servers, workloads, load generators, the simulator and benchmarks."""
