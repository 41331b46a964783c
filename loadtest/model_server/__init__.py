"""A simulated vLLM: the engine model behind the HTTP APIs and metrics of the real one."""
