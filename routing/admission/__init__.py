"""Whether a tenant may send a request: its quota and its budget."""
