"""Measures on real vLLM what KV events gain in accuracy, and what they cost."""
