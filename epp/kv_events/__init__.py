"""Reads the KV events that engines publish over ZeroMQ."""
