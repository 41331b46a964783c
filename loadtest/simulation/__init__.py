"""The real routing code and simulated engines, on a virtual clock."""
