"""How a matmul's tensors lie in memory, and which rectangle of one a copy reads."""

from math import prod
from typing import NamedTuple

from ascmm.checks.operands import Operands
from ascmm.hardware import BLOCK_BYTES
from ascmm.problems import DTYPE_BYTES
from ascmm.simulator.work import Transfer


class Panel(NamedTuple):
    """A rectangle of x or the weight: where it starts among the tile's rows or columns, and its bytes of K."""

    position: int
    k_start: int
    k_end: int


class Storage(NamedTuple):
    """How a tensor lies in memory, seen from the output."""

    row_bytes: int = 0  # from what one row of y needs to what the next does
    column_bytes: float = 0
    product_bytes: int = 0  # what the next product of a stack adds, beyond its rows
    pitch_bytes: int = 0  # of x and the weight, as the matrices that they are stored as
    k_bytes: int = 0  # where those rows go down K, the bytes of K that each one holds
    column_group: int = 1  # the columns that lie together, where a tile must start at the first
    byte_values: int = 1  # 2 for int4, so that K counts in bytes of x

    def locate(self, transfer: Transfer | None, offset: int) -> Panel | int | None:
        """For a vector or y, the offset. None for a read of x or the weight that is no rectangle."""
        if not self.pitch_bytes:
            return offset
        if not transfer or (transfer.rows > 1 and transfer.pitch_bytes != self.pitch_bytes):
            return None
        down, across = divmod(offset, self.pitch_bytes)
        if (end := across + transfer.row_bytes) > self.pitch_bytes:
            return None
        if (group := self.column_group) > 1:
            k_start, k_end = (edge * self.byte_values // group for edge in (across, end))
            return None if (across | end) % BLOCK_BYTES else Panel(down, k_start, k_end)
        if self.k_bytes:
            return Panel(across, down * self.k_bytes, (down + transfer.rows) * self.k_bytes)
        return Panel(down, across * self.byte_values, end * self.byte_values)

    def column_at(self, position: int) -> int:
        """Of a panel of the weight."""
        return int(position * (1 if self.k_bytes else self.pitch_bytes) / self.column_bytes)


def storages(operands: Operands, out_size: int) -> dict[str, Storage]:
    problem, shape = operands.problem, operands.specs["weight"].shape
    size, in_groups = problem.element_bytes, problem.layout in ("nz", "kn_nz")
    byte_values = operands.weights_per_element
    k_bytes, group = problem.k * size, BLOCK_BYTES * byte_values // size
    pitch_bytes = prod(shape[-1 - in_groups :]) * size
    weights = {
        "nk": Storage(column_bytes=pitch_bytes, byte_values=byte_values),
        "kn": Storage(column_bytes=size / byte_values, k_bytes=size),
        "nz": Storage(column_bytes=BLOCK_BYTES, k_bytes=BLOCK_BYTES),
        "kn_nz": Storage(column_bytes=pitch_bytes // group, column_group=group, byte_values=byte_values),
    }
    x = {
        "mk": Storage(row_bytes=k_bytes, pitch_bytes=k_bytes),
        "km": Storage(size, 0, problem.m * (k_bytes - size), pitch_bytes=problem.m * size, k_bytes=size),
    }
    bias_bytes, scale_bytes = DTYPE_BYTES[problem.bias_dtype], DTYPE_BYTES[problem.scale_dtype]
    weight_bytes = shape[-2 - in_groups] * pitch_bytes
    return {
        "x": x["mk" if problem.m == 1 else problem.x_layout],  # a single row lies the same way in both
        "weight": weights[problem.layout]._replace(pitch_bytes=pitch_bytes, product_bytes=weight_bytes),
        "bias": Storage(column_bytes=bias_bytes, product_bytes=problem.n * bias_bytes),
        "scale": Storage(column_bytes=scale_bytes, product_bytes=problem.n * scale_bytes),
        "token_scale": Storage(row_bytes=DTYPE_BYTES["fp32"]),
        "counts": Storage(),
        operands.result_name: Storage(row_bytes=problem.out_columns * out_size, column_bytes=out_size),
    }
