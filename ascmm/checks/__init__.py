"""Test inputs, references and comparisons: what shows that an output is right."""
