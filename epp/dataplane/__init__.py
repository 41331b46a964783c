"""All that a request passes through, from the socket to the router and back."""
