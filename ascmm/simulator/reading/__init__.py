"""Reads PyAsc's IR: parses its text, lowers it to statements, and translates those into Python functions."""
