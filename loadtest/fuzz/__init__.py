"""Checks the parsers that we wrote against independent ones, on generated input."""
