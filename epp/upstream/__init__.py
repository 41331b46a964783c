"""How a model server is reached: its TLS, its name, its base path and its key."""
