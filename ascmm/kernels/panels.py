"""Each layout's way from global memory to a panel in L1, and from there to a block in L0.

The cube wants both operands with K along their rows. An operand that is stored with K down its rows keeps that order
in L1, and is transposed on its way to L0: in fractals if it has 16 bits, and otherwise in squares of two fractals.
"""

import asc
from asc import GlobalTensor, LocalTensor

from ascmm.kernels import cube
from ascmm.kernels.arguments import Args, ceil_div, least, padded, wide
from ascmm.kernels.schedulers import WorkTile
from ascmm.runtime.frontend import inlined
from ascmm.search_spaces.mixed import is_along_k


@inlined
def copy_x(args: Args, tile: WorkTile, l1_a: LocalTensor, k: int, depth: int) -> None:
    options, pitch = args.options, args.x_pitch
    if options.x_layout == "mk":
        cube.copy_rows(l1_a, padded(tile.rows), tile.x(args, tile.row, k), tile.rows, depth, pitch, options.c0)
    elif (pitch == options.c0 and tile.rows == options.c0) and options.element_bytes < 4:  # one column group already
        asc.data_copy(l1_a, tile.x(args, k, tile.row), asc.DataCopyParams(1, depth, 0, 0))
    else:
        copy_down_k(args, l1_a, tile.x(args, k, tile.row), depth, tile.rows, pitch)


def copy_weight(args: Args, tile: WorkTile, l1_b: LocalTensor, k: int, depth: int, number: int) -> None:
    """`number` counts the core's earlier panels, for kernels that take them from a ring."""
    layout, c0, pitch = args.options.layout, args.options.c0, args.weight_pitch
    column, columns, width = tile.column, tile.columns, padded(tile.columns)
    if layout == "nk":
        cube.copy_rows(l1_b, width, tile.weight(args, column, k), columns, depth, pitch, c0)
    elif layout == "kn":
        copy_down_k(args, l1_b, tile.weight(args, k, column), depth, columns, pitch)
    elif layout == "nz":
        cube.copy_groups(l1_b, width, tile.weight(args, k, column * c0), width, ceil_div(depth, c0), pitch, c0)
    else:
        cube.copy_groups(l1_b, args.tile_k, tile.weight(args, column, k * c0), depth, ceil_div(columns, c0), pitch, c0)


@inlined
def copy_down_k(args: Args, l1: LocalTensor, source: GlobalTensor, depth: int, width: int, pitch: int) -> None:
    """Copy a row-major [depth, width] matrix. In fp32 a square's fractals lie side by side, so 16 rows go at a time."""
    if args.options.element_bytes < 4:
        cube.copy_rows(l1, args.tile_k, source, depth, width, pitch, args.options.c0)
    else:
        for row in range(0, depth, 16):
            band = source[wide(row) * pitch]
            cube.copy_rows(l1[row * padded(width)], 16, band, least(16, depth - row), width, pitch, args.options.c0)


@inlined
def load_a(args: Args, tile: WorkTile, l0_a: LocalTensor, l1_a: LocalTensor, k: int, depth: int) -> None:
    """L0A comes to hold `down` rows of fractals, each with `groups` of them along K, with no gap."""
    options, fractal = args.options, 16 * args.options.c0
    down, groups = ceil_div(tile.rows, 16), ceil_div(depth, options.c0)
    step = 2 if (options.x_layout, options.element_bytes) == ("km", 1) else 1  # a square of bytes is two rows high
    for row in range(0, down, step):
        target = l0_a[row * groups * fractal]
        if options.x_layout == "mk":
            cube.load_fractals(target, l1_a[k * down * 16 + row * fractal], groups, down)
        elif options.element_bytes == 2:
            cube.load_fractals(target, l1_a[(row * args.tile_k + k) * 16], groups, 1, transpose=True)
        elif options.element_bytes == 1:
            cube.load_squares(target, l1_a[row * 16 * args.tile_k + k * 32], groups, stride=1, step=1, apart=groups)
        else:
            source = l1_a[(k * down + row * 16) * 16]
            cube.load_squares(target, source, ceil_div(groups, 2), stride=down, step=2, apart=1)
            wait_for_spill(groups)


@inlined
def load_b(args: Args, tile: WorkTile, l0_b: LocalTensor, l1_b: LocalTensor, k: int, depth: int) -> None:
    """L0B comes to hold `groups` rows of fractals down K, each with `across` of them along N, with no gap."""
    options, across, groups = args.options, ceil_div(tile.columns, 16), ceil_div(depth, args.options.c0)
    row_length = across * 16 * options.c0
    if is_along_k(options.layout):
        cube.load_fractals(l0_b, l1_b[k * across * 16], groups * across, 1)
    elif options.element_bytes == 2:
        for group in range(groups):
            source = l1_b[(k + group * 16) * 16]
            cube.load_fractals(l0_b[group * row_length], source, across, args.tile_k // 16, transpose=True)
    elif options.element_bytes == 1:
        for group in range(groups):
            source, stride = l1_b[(k + group * 32) * 32], args.tile_k // 32
            cube.load_squares(l0_b[group * row_length], source, ceil_div(across, 2), stride=stride, step=2, apart=1)
            wait_for_spill(across)
    else:
        for group in range(0, groups, 2):
            source = l1_b[(k + group * 8) * across * 16]
            cube.load_squares(l0_b[group * row_length], source, across, stride=1, step=1, apart=across)


@inlined
def wait_for_spill(fractals: int) -> None:
    """In a row with an odd number of fractals, the last square spills into the next row, which must overwrite it."""
    if fractals % 2 == 1:
        asc.pipe_barrier(asc.PipeID.PIPE_MTE1)
