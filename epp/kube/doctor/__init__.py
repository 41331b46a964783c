"""What `epp doctor` looks for in a cluster."""
