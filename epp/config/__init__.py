"""The one configuration model, and the readers that translate files and flags to it."""
