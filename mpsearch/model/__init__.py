"""Loading a model, and rewriting it with Casts."""
