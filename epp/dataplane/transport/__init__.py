"""Servers that carry ext-proc messages to and from the exchange."""
