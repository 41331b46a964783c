"""One report for simulated and measured runs: a table, JSON and a page."""
