"""Plumbing that knows nothing of routing: errors, logs, files and sockets."""
