"""The search for winners. Each worker process imports this package, so nothing is imported here."""
