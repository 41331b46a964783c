"""The Go EPP's weighted blend of scorers."""
