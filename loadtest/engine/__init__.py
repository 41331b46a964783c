"""A model of an inference engine, which the simulator and the simulated server share."""
