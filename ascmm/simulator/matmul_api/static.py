"""How CANN fills L1 for a tiling that is fixed at compile time, after its matmul_constant_tiling_impl.h (8.5.0)."""

from typing import NamedTuple

from ascmm.arithmetic import ceil_div
from ascmm.hardware import BLOCK_BYTES, FRACTAL_BYTES, FRACTAL_ROWS

LEAST_PANEL_FRACTALS = 32
COLUMN_BYTES = 12  # it sets aside a bias and a scale for each column, used or not


class Side(NamedTuple):
    """One operand of a region."""

    edge: int  # of a base block
    blocks: int  # along its side of the output
    block_bytes: int


class Panels(NamedTuple):
    step: int  # base blocks along the operand's side of the output
    step_k: int
    buffers: int


def choose_panels(x: Side, weight: Side, rounds: int, room_bytes: int, x_first: bool) -> tuple[Panels, Panels]:
    """All of both operands if they fit, else all of one. Otherwise one gets deep panels and the other the rest."""
    x_bytes, weight_bytes = (side.blocks * rounds * side.block_bytes for side in (x, weight))
    if x_bytes + weight_bytes <= room_bytes:
        return Panels(x.blocks, rounds, 1), Panels(weight.blocks, rounds, 1)
    # CANN stops deepening the streamed panel once MTE1 has this many rounds of work in it.
    groups = x.block_bytes // (x.edge * BLOCK_BYTES)
    moves = (groups if weight.edge > FRACTAL_ROWS else 1) + (x.edge // FRACTAL_ROWS if groups > 1 else 1)

    def streamed(side: Side, room_bytes: int) -> Panels:
        buffers = 2 if 2 * side.block_bytes <= room_bytes else 1
        fitting = room_bytes // (buffers * side.block_bytes)
        enough = max(ceil_div(LEAST_PANEL_FRACTALS, side.block_bytes // FRACTAL_BYTES), LEAST_PANEL_FRACTALS // moves)
        step_k = _divisor(rounds, min(fitting, enough))
        return Panels(_divisor(side.blocks, fitting // rounds) if step_k == rounds else 1, step_k, buffers)

    if x_bytes + weight.block_bytes <= room_bytes:
        return Panels(x.blocks, rounds, 1), streamed(weight, room_bytes - x_bytes)
    if weight_bytes + x.block_bytes <= room_bytes:
        return streamed(x, room_bytes - weight_bytes), Panels(weight.blocks, rounds, 1)

    first, second = (x, weight) if x_first else (weight, x)
    deep = _divisor(rounds, (room_bytes - 2 * second.block_bytes) // (2 * first.block_bytes))
    # CANN divides what is left by the groups of a base block twice too often, so as a rule this is 1.
    shallow = _divisor(deep, (room_bytes - 2 * deep * first.block_bytes) // (2 * second.block_bytes * groups**2))
    return (Panels(1, deep, 2), Panels(1, shallow, 2)) if x_first else (Panels(1, shallow, 2), Panels(1, deep, 2))


def _divisor(count: int, limit: int) -> int:
    """The largest within the limit, or 1."""
    return next((each for each in range(min(limit, count), 1, -1) if count % each == 0), 1)
