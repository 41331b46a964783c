"""The Go EPP's flags and configuration, translated at the edge."""
