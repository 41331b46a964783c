"""How long each event keeps the event loop, and so every stream, in a picker ten times the usual size."""
