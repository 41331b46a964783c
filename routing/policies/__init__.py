"""Policies, which rank the endpoints that a request is eligible for."""
