"""Endpoints that an operator has taken out of service, on every replica and over restarts."""
