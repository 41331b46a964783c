"""The values that routing's parts pass to each other."""
