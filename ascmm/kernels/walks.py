"""How the output is cut into tiles, and where in global memory a tile's operands lie.

A unit is the number of a tile, or with `split_k` of a tile's part of K. The cores take units in turn. A stack holds
several products: the groups of a grouped matmul, or the members of a batch.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import asc
from asc import GlobalTensor

from ascmm.kernels.buffers import Tiling
from ascmm.kernels.cube import Form, ceil_div, least, padded
from ascmm.runtime.frontend import derive, extension, record


@record
class Tile(NamedTuple):
    """A block of the output, and its part of K."""

    row: int
    rows: int
    column: int
    columns: int
    k_start: int
    depth: int
    shift: int  # the chunk at which the core enters that part


StackTile: Any = extension(Tile, "StackTile", "product")
GroupTiling: Any = extension(Tiling, "GroupTiling", "groups", "cumulative")
BatchTiling: Any = extension(
    Tiling, "BatchTiling", "batch", "x_batch_stride", "x_pitch", "weight_batch_stride", "weight_pitch"
)


def count_units(tiling: Tiling, rows: int) -> int:
    """Of a product with so many rows."""
    return ceil_div(rows, tiling.tile_m) * ceil_div(tiling.n, tiling.tile_n) * tiling.split_k


@asc.jit
def locate(tiling: Tiling, unit: int, core: int) -> Tile:
    """Units go down a band of `swizzle` tile rows and then along N, so that cores share panels in L2."""
    part, index = unit % tiling.split_k, unit // tiling.split_k
    band_size = tiling.swizzle * ceil_div(tiling.n, tiling.tile_n)
    band_top = index // band_size * tiling.swizzle
    band_height = least(tiling.swizzle, ceil_div(tiling.m, tiling.tile_m) - band_top)
    row = (band_top + index % band_size % band_height) * tiling.tile_m
    column = index % band_size // band_height * tiling.tile_n

    chunks = ceil_div(tiling.k, tiling.tile_k)
    k_start = chunks * part // tiling.split_k * tiling.tile_k
    k_end = least(chunks * (part + 1) // tiling.split_k * tiling.tile_k, tiling.k)
    return Tile(
        row=row,
        rows=least(tiling.tile_m, tiling.m - row),
        column=column,
        columns=least(tiling.tile_n, tiling.n - column),
        k_start=k_start,
        depth=k_end - k_start,
        # Cores that read one address at the same time are served in turn, so each starts at another chunk.
        shift=core * tiling.stagger,
    )


@asc.jit
def locate_in_group(tiling: GroupTiling, group: int, top: int, rows: int, unit: int, core: int) -> Any:
    """A unit of the group that has `rows` rows, from row `top` of x on."""
    tile = locate(derive(Tiling, tiling, m=rows), unit, core)
    return derive(StackTile, tile, row=top + tile.row, product=group)


@asc.jit
def locate_in_batch(tiling: BatchTiling, unit: int, core: int) -> Any:
    each = count_units(tiling, tiling.m)
    return derive(StackTile, locate(tiling, unit % each, core), product=unit // each)


@asc.jit
def group_rows(tiling: GroupTiling, counts: GlobalTensor, group: int, top: int) -> int:
    """The rows of the group that starts at row `top`. Whatever the counts hold, they end within x."""
    value, m = counts.get_value(group), wide(tiling.m)
    capped = value if value < m else m
    rows = (capped.cast(asc.int32) if capped > 0 else 0) - top * tiling.cumulative
    return least(rows, tiling.m - top) if rows > 0 else 0


def first_unit_after(first_unit: int, units: int, cores: int) -> int:
    """A core's first unit in the next group: the turn carries on from one group to the next."""
    return (first_unit + cores - units % cores) % cores


def wide(value: Any) -> Any:
    """As int64. A sum or a product takes the type of its first operand."""
    return value.cast(asc.int64)


@dataclass(frozen=True)
class PlainWalk:
    """One product, of contiguous operands. An operand is stored in lines, which lie a pitch apart.

    Its methods are plain Python, and so must not call a jit function: that would run as Python too.
    """

    locate = staticmethod(locate)

    def count_units(self, tiling: Any) -> int:
        return count_units(tiling, tiling.m)

    def x_pitch(self, tiling: Any, form: Form) -> int:
        return tiling.m if form.x_layout == "km" else tiling.k

    def weight_pitch(self, tiling: Any, form: Form) -> int:
        """In NZ form, the rows of a column group."""
        length = tiling.k if form.layout in ("nk", "kn_nz") else tiling.n
        return padded(length) if form.layout in ("nz", "kn_nz") else length

    def x_line(self, tiling: Any, tile: Any, line: int, form: Form) -> int:
        """Where a line of the tile's x starts."""
        return line * self.x_pitch(tiling, form)

    def weight_line(self, tiling: Any, tile: Any, line: int, form: Form) -> int:
        return line * self.weight_pitch(tiling, form)

    def vector_start(self, tiling: Any, tile: Any) -> int:
        """Where the tile's columns start in the bias and the scale."""
        return tile.column

    def y_start(self, tiling: Any, tile: Any) -> int:
        return tile.row * tiling.n + tile.column


class GroupWalk(PlainWalk):
    """Groups of x's rows, each with its own weight. Only the device knows their units: see `pipeline.run_groups`."""

    def weight_line(self, tiling: Any, tile: Any, line: int, form: Form) -> int:
        whole_groups = ceil_div(tiling.n, form.group) * form.group
        lines = {"nk": tiling.n, "kn": tiling.k, "kn_nz": whole_groups}[form.layout]
        return (wide(tile.product) * lines + line) * self.weight_pitch(tiling, form)

    def vector_start(self, tiling: Any, tile: Any) -> int:
        return wide(tile.product) * tiling.n + tile.column


class BatchWalk(PlainWalk):
    """Products of one size, whose inputs may be views. Their units are numbered through, so they fill all cores."""

    locate = staticmethod(locate_in_batch)

    def count_units(self, tiling: Any) -> int:
        return count_units(tiling, tiling.m) * tiling.batch

    def x_pitch(self, tiling: Any, form: Form) -> int:
        return tiling.x_pitch

    def weight_pitch(self, tiling: Any, form: Form) -> int:
        return tiling.weight_pitch

    def x_line(self, tiling: Any, tile: Any, line: int, form: Form) -> int:
        return wide(tile.product) * tiling.x_batch_stride + wide(line) * tiling.x_pitch

    def weight_line(self, tiling: Any, tile: Any, line: int, form: Form) -> int:
        return wide(tile.product) * tiling.weight_batch_stride + wide(line) * tiling.weight_pitch

    def y_start(self, tiling: Any, tile: Any) -> int:
        return (tile.product * tiling.m + tile.row) * tiling.n + tile.column
