"""Serving: the tuned table, which needs only the standard library, and the torch entry points."""
