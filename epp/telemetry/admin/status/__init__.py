"""What `epp status` and the live page show. It is all worked out when they ask."""
