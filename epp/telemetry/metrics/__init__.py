"""Prometheus metrics: plain counts on the request path, and a page that is built when it is asked for."""
