"""Starts model servers and routers as child processes, on loopback."""
