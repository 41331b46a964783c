"""Several pickers acting as one, through Valkey or Redis."""
