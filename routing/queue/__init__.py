"""When a request may go to an endpoint, and the order of those that wait."""
