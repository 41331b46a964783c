"""A model of what each engine has in its KV cache."""
