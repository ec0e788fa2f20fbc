"""Shape lists, from the files that users already have.

The serving path imports this package, so nothing but the standard library loads with it.
"""

from ascmm.shapes.plain_csv import write_shapes
from ascmm.shapes.reading import read_shapes
