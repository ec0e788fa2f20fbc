"""Runs the IR that PyAsc emitted: numbers, hazards and timing. It knows no kernel family."""

from ascmm.simulator.call import Call, Tile
from ascmm.simulator.core import execute
from ascmm.simulator.coverage import check_coverage
from ascmm.simulator.faults import Fault, Unsupported
from ascmm.simulator.memory import NUMPY_DTYPES, Buffer, RepeatingBuffer
from ascmm.simulator.program import Program
from ascmm.simulator.timing import Activity, Timing
from ascmm.simulator.trace import Trace, record

__all__ = [
    "NUMPY_DTYPES",
    "Activity",
    "Buffer",
    "Call",
    "Fault",
    "Program",
    "RepeatingBuffer",
    "Tile",
    "Timing",
    "Trace",
    "Unsupported",
    "check_coverage",
    "execute",
    "record",
]
