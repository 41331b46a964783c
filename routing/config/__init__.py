"""The settings that routing reads, with their checks."""
