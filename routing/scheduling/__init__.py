"""Where a request goes: a pool, its eligible endpoints and its reservations."""
