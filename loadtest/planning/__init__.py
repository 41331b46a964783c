"""How many endpoints a workload needs, and whether the simulator can be believed about it."""
