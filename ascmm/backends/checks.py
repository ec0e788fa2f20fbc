"""What a config must pass on a device or on CANN's simulator, before it runs and after."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from ascmm.backends import sim
from ascmm.backends.operands import Operands
from ascmm.kernels.runtime import CompileError
from ascmm.records import Config, Measurement, Problem, Target
from ascmm.search_spaces import IllegalConfig
from ascmm.simulator import Unsupported

POISON = 0x7F  # the byte that fills an output first: in every dtype, it spells a value that no result has
EDGE = 32  # rows or columns at each end of the output, where ragged tiles are, that a sample always holds
LINES = 512  # about this many rows and columns are compared with the reference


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


def require_safe(problem: Problem, target: Target, config: Config) -> None:
    """Look for hazards on the embedded simulator, where it can tell: a hang costs a device many minutes."""
    if config.family != "vendor":
        with suppress(Unsupported):
            if (found := sim.hazards(problem, target, config)).status != "ok":
                raise Rejected(found)


def require_right(problem: Problem, y: np.ndarray) -> None:
    """All of `y` must be written, and agree with the reference where the sampled rows and columns cross."""
    unwritten = y.view(f"u{y.itemsize}") == int.from_bytes(bytes([POISON] * y.itemsize), "little")
    if unwritten.any():
        row, column = np.unravel_index(unwritten.argmax(), y.shape)
        reason = f"y[{row}, {column}] was never written; {unwritten.sum()} of {y.size} values were not"
        raise Rejected(Measurement("wrong", reason=reason))
    rows, columns = _spread(problem.m), _spread(problem.n)
    if mismatch := Operands(problem).mismatch(y[np.ix_(rows, columns)], rows, columns):
        raise Rejected(Measurement("wrong", reason=mismatch))


def _spread(extent: int) -> np.ndarray:
    """Both ends, and the rest at an odd stride, which meets every place within a tile."""
    if extent <= LINES:
        return np.arange(extent)
    return np.unique(np.r_[:EDGE, : extent : extent // LINES | 1, extent - EDGE : extent])
