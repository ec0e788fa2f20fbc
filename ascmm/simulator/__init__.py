"""Runs the IR that PyAsc emitted: numbers, hazards and timing. It knows no kernel family."""

from ascmm.simulator import instructions, matmul_api  # they register their operations
from ascmm.simulator.call import Call
from ascmm.simulator.faults import Fault, Unsupported
from ascmm.simulator.memory import NUMPY_DTYPES, Buffer, RepeatingBuffer, Tile
from ascmm.simulator.reading.program import Program
from ascmm.simulator.running.blocks import execute
from ascmm.simulator.running.core import POISON
from ascmm.simulator.timing.latency import Activity, Timing
