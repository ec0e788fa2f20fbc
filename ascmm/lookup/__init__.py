"""The table of winners, and the config that it gives for any problem. Needs only the standard library."""
