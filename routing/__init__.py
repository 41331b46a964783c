"""Routing decisions. No I/O: the clock and the random source are passed in."""
