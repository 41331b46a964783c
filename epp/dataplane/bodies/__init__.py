"""What routing reads from request and response bodies, and the one value it may change in them."""
