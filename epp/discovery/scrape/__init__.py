"""Load figures from model servers."""
