"""Corrects the model of an engine's cache from the engine's own KV events, without tokenizing a prompt."""
