"""Test inputs, references and comparisons: what shows that an output is right."""

POISON = 0x7F  # the byte that fills an output first, so that what a kernel leaves unwritten shows
