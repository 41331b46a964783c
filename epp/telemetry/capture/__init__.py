"""Data capture: an access log, and sampled inputs and outputs, written off the event loop."""
