"""Which endpoints there are, and what they say of themselves."""
