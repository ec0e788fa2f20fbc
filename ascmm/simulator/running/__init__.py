"""Runs a kernel for its numbers, its hazards and the output that it covers."""
