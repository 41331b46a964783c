"""What ties a caller, a conversation or a stored response to one endpoint, side or model."""
