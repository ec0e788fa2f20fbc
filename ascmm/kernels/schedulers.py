"""Which tiles a core computes, in which order, and where in global memory their operands lie.

A unit is the number of a tile, or with `split_k` of a tile's part of K. Units go to the cores round-robin.
The blocks are a multiple of `split_k`. So each stays on one part, and neighbours have a tile's parts in the same turn.
Parts differ by a chunk. With `shifts`, their lengths move on by one part in each turn, so that all cores do as much.
"""

from collections.abc import Callable
from typing import NamedTuple

import asc
from asc import GlobalTensor

from ascmm.kernels.arguments import Args, ceil_div, least, wide
from ascmm.runtime.frontend import inlined, variables


class WorkTile(NamedTuple):
    """A block of the output, and its part of K."""

    row: int
    rows: int
    column: int
    columns: int
    k_start: int
    depth: int
    first_chunk: int  # at which the core enters that part
    group: int = 0  # its expert
    member: int = 0  # of a batch
    x_slots: int = 0  # with `keep_x`, the chunks of its x that L1 holds
    x_passed: int = 0  # those that have left L1 again before its first
    finds_x: bool = False  # chunks of its x are in L1 already

    def x(self, args: Args, line: int, start: int) -> GlobalTensor:
        """Its product's x, from `start` on in one of the lines in which that is stored."""
        return args.gm.x[wide(self.member) * args.x_batch_stride + wide(line) * args.x_pitch + start]

    def weight(self, args: Args, line: int, start: int) -> GlobalTensor:
        product = wide(self.group + self.member)
        return args.gm.weight[product * args.weight_batch_stride + wide(line) * args.weight_pitch + start]

    def y(self, args: Args) -> GlobalTensor:
        return args.gm.y[(self.member * args.m + self.row) * args.n + self.column]

    def vector_offset(self, args: Args) -> int:
        """Where its columns start in the bias and the scale."""
        return wide(self.group) * args.n + self.column


Prefetch = Callable[[WorkTile], None]
RunTile = Callable[[int, WorkTile, WorkTile, bool], None]


def count_units(args: Args, rows: int) -> int:
    """Of a product with so many rows."""
    return ceil_div(rows, args.tile_m) * count_across(args) * args.split_k


def count_across(args: Args) -> int:
    """The tiles along N."""
    return ceil_div(args.n - args.wide_tiles * args.column_trim, args.tile_n - args.column_trim)


def border(args: Args, part: int) -> int:
    """The chunk at which a part of K starts. Past the last part, it goes on as if K came again."""
    return ceil_div(args.k, args.tile_k) * part // args.split_k


@inlined
def locate(args: Args, rows: int, unit: int, core: int) -> WorkTile:
    """Units go down a band of `swizzle` tile rows and then along N, so that cores share panels in L2."""
    part, index, tiles_m = unit % args.split_k, unit // args.split_k, ceil_div(rows, args.tile_m)
    swizzle = least(args.swizzle, tiles_m)  # so that a band's size cannot overflow
    band_size = swizzle * count_across(args)
    band_top = index // band_size * swizzle
    band_height = least(swizzle, tiles_m - band_top)
    down, across = band_top + index % band_size % band_height, index % band_size // band_height
    height = args.tile_m - args.row_trim
    width = args.tile_n if across < args.wide_tiles else args.tile_n - args.column_trim
    row, column = down * height, across * width + (args.tile_n - width) * args.wide_tiles
    height, width = least(height, rows - row), least(width, args.n - column)

    shift = unit // asc.get_block_num() % args.split_k * args.shifts
    k_start = (border(args, part + shift) - border(args, shift)) * args.tile_k
    k_end = least((border(args, part + shift + 1) - border(args, shift)) * args.tile_k, args.k)
    # Cores that read one address at the same time are served in turn, so each starts at another chunk.
    first_chunk = core // args.split_k * args.stagger
    return WorkTile(row, height, column, width, k_start, k_end - k_start, first_chunk)


@inlined
def find_chunk(tile: WorkTile, chunk: int, tile_k: int) -> tuple[int, int]:
    """Where along K a tile's chunk starts, and its depth. A ragged chunk is always the last."""
    depth = least(tile_k, tile.depth - chunk * tile_k)
    rotated = (chunk + tile.first_chunk) % (tile.depth // tile_k) if depth == tile_k else chunk
    return tile.k_start + rotated * tile_k, depth


@inlined
def block_scheduler(args: Args, core: int, prefetch: Prefetch | None, run_tile: RunTile) -> tuple[int, int]:
    """Go through a core's tiles of one product or of a batch. Return their number, and the rows that all cores cover.

    It calls `prefetch(tile)` for the first, and `run_tile(turn, tile, next_tile, has_next)` for each. `turn` counts the
    core's earlier tiles.
    """
    cores, units = asc.get_block_num(), count_units(args, args.m) * args.batch
    if prefetch is not None:  # noqa: SIM102 (decided at compile time, and the next at run time)
        if core < units:
            prefetch(locate_in_batch(args, core, core))
    for unit in range(core, units, cores):
        next_tile = locate_in_batch(args, least(unit + cores, units - 1), core)
        run_tile(unit // cores, locate_in_batch(args, unit, core), next_tile, unit + cores < units)
    return ceil_div(units - core, cores), args.m


@inlined
def locate_in_batch(args: Args, unit: int, core: int) -> WorkTile:
    """A batch's units are numbered through. With `keep_x`, a tile enters K where the core's previous one left it."""
    each, turn = count_units(args, args.m), unit // asc.get_block_num()
    tile = locate(args, args.m, unit % each, core)._replace(member=unit // each)
    finds_x = (args.x_slots > 0 and turn > 0) or args.shifts > 0  # with `shifts`, x comes before the first tile
    chunks = ceil_div(tile.depth, args.tile_k)
    slots = least(args.x_slots, chunks)
    passed = turn * (chunks - slots) if finds_x else 0
    return tile._replace(first_chunk=tile.first_chunk + passed, x_slots=slots, x_passed=passed, finds_x=finds_x)


@inlined
def group_scheduler(args: Args, core: int, prefetch: Prefetch | None, run_tile: RunTile) -> tuple[int, int]:
    """The same for groups of x's rows, each with its own weight. Every core reads all counts, and finds its own tiles.

    With `prefetch`, a tile is held back until the next one is found. Without it, no tile has a next one.
    """
    cores = asc.get_block_num()
    top, found, first_unit, held_group, held_top, held_rows, held_unit = variables(0, 0, core, 0, 0, 0, 0)
    for group in range(args.groups):
        rows = group_rows(args, args.gm.counts.get_value(group), top)
        if rows > 0:
            units = count_units(args, rows)
            for unit in range(first_unit, units, cores):
                tile = locate_in_group(args, group, top, rows, unit, core)
                if prefetch is None:
                    run_tile(found, tile, tile, False)
                elif found > 0:
                    held = locate_in_group(args, held_group, held_top, held_rows, held_unit, core)
                    run_tile(found - 1, held, tile, True)
                else:
                    prefetch(tile)
                held_group, held_top, held_rows, held_unit, found = variables(group, top, rows, unit, found + 1)
            # Tiles go to cores round-robin, without restarting at each expert.
            top, first_unit = top + rows, (first_unit + cores - units % cores) % cores
    if prefetch is not None:  # noqa: SIM102 (decided at compile time, and the next at run time)
        if found > 0:
            last = locate_in_group(args, held_group, held_top, held_rows, held_unit, core)
            run_tile(found - 1, last, last, False)
    return found, top


@inlined
def group_rows(args: Args, count: int, top: int) -> int:
    """The rows of the group that starts at row `top`. Whatever its int64 `count` holds, they end within x."""
    capped = least(count, wide(args.m))
    rows = (asc.number(capped, asc.int32) if capped > 0 else 0) - top * args.cumulative
    return least(rows, args.m - top) if rows > 0 else 0


def locate_in_group(args: Args, group: int, top: int, rows: int, unit: int, core: int) -> WorkTile:
    """A unit of the group that has `rows` rows, from row `top` of x on."""
    tile = locate(args, rows, unit, core)
    return tile._replace(row=top + tile.row, group=group)
