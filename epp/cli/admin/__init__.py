"""Commands that talk to a running picker's admin port."""
