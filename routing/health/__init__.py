"""Which of a pool's endpoints work, learned from their answers."""
