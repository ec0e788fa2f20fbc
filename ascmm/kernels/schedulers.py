"""Which tiles a core computes, in which order, and where in global memory their operands lie.

A unit is the number of a tile, or with `split_k` of a tile's part of K. Units go to the cores round-robin.
The blocks are a multiple of `split_k`. So each stays on one part, and neighbours have a tile's parts in the same turn.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import asc

from ascmm.kernels.arguments import CompileOptions, GlobalTensors, Tiling, ceil_div, least, padded, wide
from ascmm.runtime.frontend import inlined, variables

Prefetch = Callable[..., None]
RunTile = Callable[..., tuple[int, int]]


class WorkTile(NamedTuple):
    """A block of the output, and its part of K."""

    row: int
    rows: int
    column: int
    columns: int
    k_start: int
    depth: int
    first_chunk: int  # at which the core enters that part
    product: int = 0  # its expert, or its member of a batch
    x_slots: int = 0  # with `keep_x`, the chunks of its x that L1 holds
    x_passed: int = 0  # those that have left L1 again before its first
    finds_x: bool = False  # the core's previous tile has left chunks of the same x in L1


def count_units(tiling: Tiling, rows: int) -> int:
    """Of a product with so many rows."""
    return ceil_div(rows, tiling.tile_m) * count_across(tiling) * tiling.split_k


def count_across(tiling: Tiling) -> int:
    """The tiles along N."""
    return ceil_div(tiling.n - tiling.wide_tiles * tiling.column_trim, tiling.tile_n - tiling.column_trim)


@inlined
def locate(tiling: Tiling, rows: int, unit: int, core: int) -> WorkTile:
    """Units go down a band of `swizzle` tile rows and then along N, so that cores share panels in L2."""
    part, index, tiles_m = unit % tiling.split_k, unit // tiling.split_k, ceil_div(rows, tiling.tile_m)
    swizzle = least(tiling.swizzle, tiles_m)  # so that a band's size cannot overflow
    band_size = swizzle * count_across(tiling)
    band_top = index // band_size * swizzle
    band_height = least(swizzle, tiles_m - band_top)
    down, across = band_top + index % band_size % band_height, index % band_size // band_height
    height = tiling.tile_m - tiling.row_trim
    width = tiling.tile_n if across < tiling.wide_tiles else tiling.tile_n - tiling.column_trim
    row, column = down * height, across * width + (tiling.tile_n - width) * tiling.wide_tiles
    height, width = least(height, rows - row), least(width, tiling.n - column)

    chunks = ceil_div(tiling.k, tiling.tile_k)
    k_start = chunks * part // tiling.split_k * tiling.tile_k
    k_end = least(chunks * (part + 1) // tiling.split_k * tiling.tile_k, tiling.k)
    # Cores that read one address at the same time are served in turn, so each starts at another chunk.
    first_chunk = core // tiling.split_k * tiling.stagger
    return WorkTile(row, height, column, width, k_start, k_end - k_start, first_chunk)


@inlined
def find_chunk(tile: WorkTile, chunk: int, tile_k: int) -> tuple[int, int]:
    """Where along K a tile's chunk starts, and its depth. A ragged chunk is always the last."""
    depth = least(tile_k, tile.depth - chunk * tile_k)
    rotated = (chunk + tile.first_chunk) % (tile.depth // tile_k) if depth == tile_k else chunk
    return tile.k_start + rotated * tile_k, depth


@dataclass(frozen=True)
class BlockScheduler:
    """For one product, of contiguous operands. An operand is stored in lines, which lie a pitch apart."""

    @inlined
    def run(
        self, tiling: Tiling, gm: GlobalTensors, core: int, prefetch: Prefetch | None, run_tile: RunTile
    ) -> tuple[int, int]:
        """Go through a core's tiles. Return their number, and the rows of x that all cores' tiles cover.

        It calls `prefetch(tile)` for the first, and `run_tile(turn, tile, next_tile, has_next, l1_stage, l0_stage)` for
        each. That returns the two stages for its next call. `turn` counts the core's earlier tiles.
        """
        cores, units = asc.get_block_num(), count_units(tiling, tiling.m) * tiling.batch
        if prefetch is not None:  # noqa: SIM102 (decided at compile time, and the next at run time)
            if core < units:
                prefetch(self.tile(tiling, core, core))
        l1_stage, l0_stage = variables(0, 0)
        for unit in range(core, units, cores):
            tile, next_tile = self.tile(tiling, unit, core), self.tile(tiling, least(unit + cores, units - 1), core)
            l1_stage, l0_stage = run_tile(unit // cores, tile, next_tile, unit + cores < units, l1_stage, l0_stage)
        return ceil_div(units - core, cores), tiling.m

    @inlined
    def tile(self, tiling: Tiling, unit: int, core: int) -> WorkTile:
        """With `keep_x`, a tile enters K at the chunks with which the core's previous one ended."""
        tile, turn = locate(tiling, tiling.m, unit, core), unit // asc.get_block_num()
        chunks, finds_x = ceil_div(tile.depth, tiling.tile_k), tiling.x_slots > 0 and turn > 0
        slots = least(tiling.x_slots, chunks)
        passed = turn * (chunks - slots) if finds_x else 0
        return tile._replace(first_chunk=tile.first_chunk + passed, x_slots=slots, x_passed=passed, finds_x=finds_x)

    def x_pitch(self, tiling: Tiling, options: CompileOptions) -> int:
        return tiling.m if options.x_layout == "km" else tiling.k

    def weight_pitch(self, tiling: Tiling, options: CompileOptions) -> int:
        """In NZ form, the rows of a column group."""
        length = tiling.k if options.layout in ("nk", "kn_nz") else tiling.n
        return padded(length) if options.layout in ("nz", "kn_nz") else length

    def x_offset(self, tiling: Tiling, tile: WorkTile, line: int, options: CompileOptions) -> int:
        """Where a line of the tile's x starts."""
        return line * self.x_pitch(tiling, options)

    def weight_offset(self, tiling: Tiling, tile: WorkTile, line: int, options: CompileOptions) -> int:
        return line * self.weight_pitch(tiling, options)

    def vector_offset(self, tiling: Tiling, tile: WorkTile) -> int:
        """Where the tile's columns start in the bias and the scale."""
        return tile.column

    def y_offset(self, tiling: Tiling, tile: WorkTile) -> int:
        return tile.row * tiling.n + tile.column


class GroupScheduler(BlockScheduler):
    """For groups of x's rows, each with its own weight. Every core reads all counts, and finds its own tiles."""

    @inlined
    def run(
        self, tiling: Tiling, gm: GlobalTensors, core: int, prefetch: Prefetch | None, run_tile: RunTile
    ) -> tuple[int, int]:
        """With `prefetch`, a tile is held back until the next one is found. Without it, no tile has a next one."""
        cores = asc.get_block_num()
        l1_stage, l0_stage, top, found, first_unit = variables(0, 0, 0, 0, core)
        held_group, held_top, held_rows, held_unit = variables(0, 0, 0, 0)
        for group in range(tiling.groups):
            rows = group_rows(tiling, gm.counts.get_value(group), top)
            if rows > 0:
                units = count_units(tiling, rows)
                for unit in range(first_unit, units, cores):
                    tile = locate_in_group(tiling, group, top, rows, unit, core)
                    if prefetch is None:
                        l1_stage, l0_stage = run_tile(found, tile, tile, False, l1_stage, l0_stage)
                    elif found > 0:
                        held = locate_in_group(tiling, held_group, held_top, held_rows, held_unit, core)
                        l1_stage, l0_stage = run_tile(found - 1, held, tile, True, l1_stage, l0_stage)
                    else:
                        prefetch(tile)
                    held_group, held_top, held_rows, held_unit, found = variables(group, top, rows, unit, found + 1)
                # Tiles go to cores round-robin, without restarting at each expert.
                top, first_unit = top + rows, (first_unit + cores - units % cores) % cores
        if prefetch is not None:  # noqa: SIM102 (decided at compile time, and the next at run time)
            if found > 0:
                last = locate_in_group(tiling, held_group, held_top, held_rows, held_unit, core)
                run_tile(found - 1, last, last, False, l1_stage, l0_stage)
        return found, top

    def weight_offset(self, tiling: Tiling, tile: WorkTile, line: int, options: CompileOptions) -> int:
        whole_groups = ceil_div(tiling.n, options.c0) * options.c0
        lines = {"nk": tiling.n, "kn": tiling.k, "kn_nz": whole_groups}[options.layout]
        return (wide(tile.product) * lines + line) * self.weight_pitch(tiling, options)

    def vector_offset(self, tiling: Tiling, tile: WorkTile) -> int:
        return wide(tile.product) * tiling.n + tile.column


@inlined
def group_rows(tiling: Tiling, count: int, top: int) -> int:
    """The rows of the group that starts at row `top`. Whatever its int64 `count` holds, they end within x."""
    capped = least(count, wide(tiling.m))
    rows = (asc.number(capped, asc.int32) if capped > 0 else 0) - top * tiling.cumulative
    return least(rows, tiling.m - top) if rows > 0 else 0


def locate_in_group(tiling: Tiling, group: int, top: int, rows: int, unit: int, core: int) -> WorkTile:
    """A unit of the group that has `rows` rows, from row `top` of x on."""
    tile = locate(tiling, rows, unit, core)
    return tile._replace(row=top + tile.row, product=group)


class BatchScheduler(BlockScheduler):
    """For products of one size, whose inputs may be views. Their units are numbered through, so they fill all cores."""

    def tile(self, tiling: Tiling, unit: int, core: int) -> WorkTile:
        each = count_units(tiling, tiling.m)
        return locate(tiling, tiling.m, unit % each, core)._replace(product=unit // each)

    def x_pitch(self, tiling: Tiling, options: CompileOptions) -> int:
        return tiling.x_pitch

    def weight_pitch(self, tiling: Tiling, options: CompileOptions) -> int:
        return tiling.weight_pitch

    def x_offset(self, tiling: Tiling, tile: WorkTile, line: int, options: CompileOptions) -> int:
        return wide(tile.product) * tiling.x_batch_stride + wide(line) * tiling.x_pitch

    def weight_offset(self, tiling: Tiling, tile: WorkTile, line: int, options: CompileOptions) -> int:
        return wide(tile.product) * tiling.weight_batch_stride + wide(line) * tiling.weight_pitch

    def y_offset(self, tiling: Tiling, tile: WorkTile) -> int:
        return (tile.product * tiling.m + tile.row) * tiling.n + tile.column
