"""The admin port, and the commands that look through it."""
