"""The database of results. `reader` needs only the standard library, so nothing is imported here."""
