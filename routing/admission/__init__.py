"""Whether and when a request may go: quotas, saturation and the wait queue."""
