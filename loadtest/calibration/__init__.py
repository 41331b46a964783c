"""Measures a real model server, and fits the engine model to it."""
