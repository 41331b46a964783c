"""A model of each engine's time: what it has still to do, and what one more request would see."""
