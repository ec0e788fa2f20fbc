"""What a config must pass on a device or on CANN's simulator, before it runs and after."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ascmm.backends import projections, sim
from ascmm.backends.operands import Operands
from ascmm.kernels.runtime import CompileError
from ascmm.records import Config, Measurement, Problem, Target
from ascmm.search_spaces import IllegalConfig
from ascmm.simulator import Unsupported

POISON = 0x7F  # the byte that fills an output first: in every dtype, it spells a value that no result has
EDGE = 32  # rows or columns at each end of the output, where ragged tiles are, that a sample always holds
LINES = 512  # about this many rows and columns are compared with the reference one by one


class Rejected(Exception):
    """A config has failed, and the process is none the worse for it."""

    def __init__(self, measurement: Measurement) -> None:
        self.measurement = measurement


@contextmanager
def compiling() -> Iterator[None]:
    try:
        yield
    except IllegalConfig as error:
        raise Rejected(Measurement("illegal", reason=str(error))) from error
    except CompileError as error:
        raise Rejected(Measurement("crashed", reason=str(error))) from error


def require_safe(problem: Problem, target: Target, config: Config) -> str:
    """Look for hazards on the embedded simulator, since a hang costs a device many minutes.

    Returns the reason that an `ok` measurement must carry: empty, unless the check could not be made in full.
    """
    if config.family == "vendor":
        return ""
    try:
        found = sim.hazards(problem, target, config)
    except Unsupported as error:
        return f"not checked for hazards: the embedded simulator cannot run {error.args[0]}"
    if found.status != "ok":
        raise Rejected(found)
    return found.reason


def require_right(problem: Problem, y: np.ndarray) -> None:
    """All of `y` must be written, and agree with the reference: a sample element by element, and all of it in sums."""
    poison = int.from_bytes(bytes([POISON] * y.itemsize), "little")
    if unwritten := sum(np.count_nonzero(row == poison) for row in y.view(f"u{y.itemsize}")):
        row, column = np.unravel_index((y.view(f"u{y.itemsize}") == poison).argmax(), y.shape)
        reason = f"y[{row}, {column}] was never written; {unwritten} of {y.size} values were not"
        raise Rejected(Measurement("wrong", reason=reason))
    rows, columns = _spread(problem.m), _spread(problem.n)
    sample = y[np.ix_(rows, columns)]
    mismatch = Operands(problem).mismatch(sample, rows, columns)
    if not mismatch and sample.size < y.size:
        mismatch = projections.mismatch(problem, y)
    if mismatch:
        raise Rejected(Measurement("wrong", reason=mismatch))


def _spread(extent: int) -> np.ndarray:
    """Both ends, and the rest at an odd stride, which meets every place within a tile."""
    if extent <= LINES:
        return np.arange(extent)
    return np.unique(np.r_[:EDGE, : extent : extent // LINES | 1, extent - EDGE : extent])
