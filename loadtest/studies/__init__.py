"""Many simulations that together judge a policy: against its rivals on random fleets, and against its goals."""
