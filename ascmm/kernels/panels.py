"""Each layout's way from global memory to a panel in L1, and from there to a block in L0.

The cube wants both operands with K along their rows. An operand that is stored with K down its rows keeps that order
in L1, and is transposed on its way to L0: in fractals if it has 16 bits, and otherwise in squares of two fractals.
"""

import asc
from asc import ConstExpr, GlobalTensor, LocalTensor

from ascmm.kernels import buffers, cube
from ascmm.kernels.buffers import BLOCKS, Tiling
from ascmm.kernels.cube import ceil_div, least, padded
from ascmm.kernels.walks import Tile, wide


@asc.jit
def copy_x(
    tiling: Tiling, tile: Tile, panel: LocalTensor, x: GlobalTensor, k: int, depth: int, form: ConstExpr
) -> None:
    walk = form.walk
    if form.x_layout == "mk":
        height, source = padded(tile.rows), x[walk.x_line(tiling, tile, tile.row, form) + k]
        cube.copy_rows(panel, height, source, tile.rows, depth, walk.x_pitch(tiling, form), form)
    else:
        source, pitch = x[walk.x_line(tiling, tile, k, form) + tile.row], walk.x_pitch(tiling, form)
        if (pitch == form.group and tile.rows == form.group) and form.element_bytes < 4:
            asc.data_copy(panel, source, asc.DataCopyParams(1, depth, 0, 0))  # it is one column group already
        else:
            copy_down_k(panel, tiling.tile_k, source, depth, tile.rows, pitch, form)


@asc.jit
def copy_weight(
    tiling: Tiling, tile: Tile, panel: LocalTensor, weight: GlobalTensor, k: int, depth: int, turn: int, form: ConstExpr
) -> None:
    walk, width = form.walk, padded(tile.columns)
    if form.layout == "nk":
        source = weight[walk.weight_line(tiling, tile, tile.column, form) + k]
        cube.copy_rows(panel, width, source, tile.columns, depth, walk.weight_pitch(tiling, form), form)
    elif form.layout == "kn":
        height, source = tiling.tile_k, weight[walk.weight_line(tiling, tile, k, form) + tile.column]
        copy_down_k(panel, height, source, depth, tile.columns, walk.weight_pitch(tiling, form), form)
    elif form.layout == "nz":
        source = weight[walk.weight_line(tiling, tile, k, form) + tile.column * form.group]
        groups = ceil_div(depth, form.group)
        cube.copy_groups(panel, width, source, width, groups, walk.weight_pitch(tiling, form), form)
    else:
        source = weight[walk.weight_line(tiling, tile, tile.column, form) + k * form.group]
        groups = ceil_div(tile.columns, form.group)
        cube.copy_groups(panel, tiling.tile_k, source, depth, groups, walk.weight_pitch(tiling, form), form)


@asc.jit
def copy_down_k(
    panel: LocalTensor, height: int, source: GlobalTensor, depth: int, width: int, pitch: int, form: ConstExpr
) -> None:
    """Copy a row-major [depth, width] matrix. In fp32 a square's fractals lie side by side, so 16 rows go at a time."""
    if form.element_bytes < 4:
        cube.copy_rows(panel, height, source, depth, width, pitch, form)
    else:
        for row in range(0, depth, 16):
            band = source[wide(row) * pitch]
            cube.copy_rows(panel[row * padded(width)], 16, band, least(16, depth - row), width, pitch, form)


@asc.jit
def load_blocks(
    tiling: Tiling,
    tile: Tile,
    x_panel: LocalTensor,
    panel: LocalTensor,
    k: int,
    depth: int,
    stage: int,
    form: ConstExpr,
) -> None:
    """Move `depth` of K from both panels to L0, packed at the tile's own size, as Mmad will read them."""
    a, b = buffers.x_block(tiling, stage, form), buffers.weight_block(tiling, stage, form)
    down, across, groups = ceil_div(tile.rows, 16), ceil_div(tile.columns, 16), ceil_div(depth, form.group)
    BLOCKS.claim(stage)
    load_x(tiling, a, x_panel, k, down, groups, form)
    load_weight(tiling, b, panel, k, across, groups, form)
    BLOCKS.publish(stage)


@asc.jit
def load_x(tiling: Tiling, a: LocalTensor, panel: LocalTensor, k: int, down: int, groups: int, form: ConstExpr) -> None:
    """L0A holds `down` rows of fractals, each with `groups` of them along K."""
    if form.x_layout == "mk":
        for row in range(down):
            cube.load_fractals(a[row * groups * form.fractal], panel[k * down * 16 + row * form.fractal], groups, down)
    elif form.element_bytes == 2:
        for row in range(down):
            cube.load_fractals(a[row * groups * form.fractal], panel[(row * tiling.tile_k + k) * 16], groups, 1, True)
    elif form.element_bytes == 1:
        for row in range(0, down, 2):
            source = panel[row * 16 * tiling.tile_k + k * 32]
            cube.load_squares(a[row * groups * form.fractal], source, groups, 1, 1, groups)
    else:
        for row in range(down):
            source = panel[(k * down + row * 16) * 16]
            cube.load_squares(a[row * groups * form.fractal], source, ceil_div(groups, 2), down, 2, 1)
            settle_spill(groups)


@asc.jit
def load_weight(
    tiling: Tiling, b: LocalTensor, panel: LocalTensor, k: int, across: int, groups: int, form: ConstExpr
) -> None:
    """L0B holds `groups` rows of fractals down K, each with `across` of them along N."""
    if form.weight_along_k:
        cube.load_fractals(b, panel[k * across * 16], groups * across, 1)
    elif form.element_bytes == 2:
        for group in range(groups):
            source = panel[k * 16 + group * form.fractal]
            cube.load_fractals(b[group * across * form.fractal], source, across, tiling.tile_k // 16, True)
    elif form.element_bytes == 1:
        for group in range(groups):
            source = panel[(k + group * 32) * 32]
            cube.load_squares(b[group * across * form.fractal], source, ceil_div(across, 2), tiling.tile_k // 32, 2, 1)
            settle_spill(across)
    else:
        for group in range(0, groups, 2):
            source = panel[(k + group * 8) * across * 16]
            cube.load_squares(b[group * across * form.fractal], source, across, 1, 1, across)


@asc.jit
def settle_spill(fractals: int) -> None:
    """In a row with an odd number of fractals, the last square spills into the next row, which must overwrite it."""
    if fractals % 2 == 1:
        asc.pipe_barrier(asc.PipeID.PIPE_MTE1)
