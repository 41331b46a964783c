"""Seeded and recorded traffic, the same for the simulator and for Locust."""
