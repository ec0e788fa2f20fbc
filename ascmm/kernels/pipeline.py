"""The cube core's pipeline, which all hand-written matmuls share. Sizes and knobs are run-time arguments.

A core takes output tiles in turn. For each, MTE2 fetches panels of x and the weight into L1, a chunk of K at a
time; MTE1 cuts them into blocks in L0; the cube sums their products in L0C; and the fixpipe stores the tile.

A kernel calls `start`, then `run_tiles` or `run_groups`, then `finish`. Its `Pipeline` says what it does its own way.
Its first call of a jit helper must be of one that calls no other, or PyAsc loses the inner one's return type.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import asc
from asc import ConstExpr, GlobalTensor, LocalTensor

from ascmm.kernels import buffers, cube, panels, walks
from ascmm.kernels.buffers import BIAS, BIAS_TABLE, BLOCKS, PANELS, SCALE, SUMS, DeepTiling, Tiling, next_stage
from ascmm.kernels.cube import Form, ceil_div, least, padded
from ascmm.kernels.walks import GroupTiling, PlainWalk, Tile
from ascmm.runtime.frontend import derive


def write_to_y(
    tiling: Tiling, tile: Tile, y: GlobalTensor, sums: LocalTensor, scales: LocalTensor, turn: int, form: "Pipeline"
) -> None:
    cube.fixpipe(y[form.walk.y_start(tiling, tile)], sums, scales, tile.rows, tile.columns, tiling.n, form)


@dataclass(frozen=True)
class Pipeline(Form):
    """A form, with the steps that a kernel can replace.

    A step takes the arguments of its default. `turn` counts its earlier calls on this core, as a ring of buffers in
    global memory needs; that of `copy_weight` assumes no `split_k`. `weight` and `y` are whatever the kernel passed.
    """

    walk: PlainWalk = field(default_factory=PlainWalk)
    copy_weight: Callable[..., None] = panels.copy_weight  # fills a panel in L1
    write_tile: Callable[..., None] = write_to_y  # takes finished sums from L0C


@asc.jit
def start(tiling: Tiling, form: ConstExpr) -> None:
    asc.init_soc_state()
    if form.atomic:
        asc.set_atomic_add(form.sum)
    if form.unit_flag:
        asc.set_mm_layout_transform(True)  # the cube writes L0C in the order in which the fixpipe reads it
    buffers.open_all(tiling, form)


@asc.jit
def finish(tiling: Tiling, form: ConstExpr) -> None:
    buffers.claim_all(tiling, form)
    asc.pipe_barrier(asc.PipeID.PIPE_ALL)  # CANN asks this of a kernel that has no TPipe
    if form.unit_flag:
        asc.set_mm_layout_transform(False)
    if form.atomic:
        asc.set_atomic_none()


@asc.jit
def run_tiles(
    tiling: Tiling, x: GlobalTensor, weight: GlobalTensor, bias: GlobalTensor, scale: GlobalTensor, y: GlobalTensor,
    form: ConstExpr,
) -> None:  # fmt: skip
    """This core's units of a plain or a batched matmul."""
    core, cores, walk = asc.get_block_idx(), asc.get_block_num(), form.walk
    units, ahead = walk.count_units(tiling), chunks_ahead(tiling)
    if ahead == 1 and core < units:
        fetch(tiling, x, weight, walk.locate(tiling, core, core), 0, 0, True, 0, form)

    # PyAsc miscompiles a loop variable that starts from a constant, or from another's value.
    l1_stage, l0_stage, l0c_stage = tiling.m * 0, tiling.n * 0, tiling.k * 0
    for unit in range(core, units, cores):
        tile, upcoming = walk.locate(tiling, unit, core), walk.locate(tiling, least(unit + cores, units - 1), core)
        l0_stage, l1_stage, l0c_stage = run_tile(
            tiling, x, weight, bias, scale, y, tile, upcoming, unit, core, cores, units, ahead,
            l0_stage, l1_stage, l0c_stage, form,
        )  # fmt: skip


@asc.jit
def run_groups(
    tiling: GroupTiling, x: GlobalTensor, weight: GlobalTensor, bias: GlobalTensor, scale: GlobalTensor,
    y: GlobalTensor, counts: GlobalTensor, form: ConstExpr,
) -> None:  # fmt: skip
    """This core's units of a grouped matmul. Every core reads all counts, and deals the units out for itself.

    A tile is held back until the next is found, so that it can fetch that one's first panels.
    """
    core, cores, m, ahead = asc.get_block_idx(), asc.get_block_num(), tiling.m, chunks_ahead(tiling)
    l1_stage, l0_stage, l0c_stage, top, found, first_unit = m * 0, m * 0, m * 0, m * 0, m * 0, core + 0
    held_group, held_top, held_rows, held_unit = m * 0, m * 0, m * 0, m * 0
    for group in range(tiling.groups):
        rows = walks.group_rows(tiling, counts, group, top)
        if rows > 0:
            units = walks.count_units(tiling, rows)
            for unit in range(first_unit, units, cores):
                upcoming = walks.locate_in_group(tiling, group, top, rows, unit, core)
                if found > 0:
                    tile = walks.locate_in_group(tiling, held_group, held_top, held_rows, held_unit, core)
                    l0_stage, l1_stage, l0c_stage = run_tile(
                        tiling, x, weight, bias, scale, y, tile, upcoming, found - 1, 0, 1, found + 1, ahead,
                        l0_stage, l1_stage, l0c_stage, form,
                    )  # fmt: skip
                elif ahead == 1:
                    fetch(tiling, x, weight, upcoming, 0, 0, True, 0, form)
                # A bare copy would be an alias of its source, on which PyAsc crashes.
                held_group, held_top, held_rows, held_unit, found = group + 0, top + 0, rows + 0, unit + 0, found + 1
            top, first_unit = top + rows, walks.first_unit_after(first_unit, units, cores)
    if found > 0:
        last = walks.locate_in_group(tiling, held_group, held_top, held_rows, held_unit, core)
        run_tile(
            tiling, x, weight, bias, scale, y, last, last, found - 1, 0, 1, found, ahead,
            l0_stage, l1_stage, l0c_stage, form,
        )  # fmt: skip


@asc.jit
def run_tile(
    tiling: Tiling, x: GlobalTensor, weight: GlobalTensor, bias: GlobalTensor, scale: GlobalTensor, y: GlobalTensor,
    tile: Tile, upcoming: Tile, index: int, first: int, step: int, end: int, ahead: int,
    l0_stage: int, l1_stage: int, l0c_stage: int, form: ConstExpr,
) -> tuple[int, int, int]:  # fmt: skip
    """Compute and store a tile, and return the next stages. The core's tiles are `range(first, end, step)`."""
    chunks, sums = ceil_div(tile.depth, tiling.tile_k), buffers.sum_block(tiling, l0c_stage, form)
    with_x, more, turn = tiling.keep_x == 0 or index == first, index + step < end, index // step
    if form.sums_need_events:
        SUMS.claim(l0c_stage)
    if form.bias:  # noqa: SIM102 (this is decided at compile time, and the next at run time)
        if tile.k_start == 0:
            load_bias(tiling, tile, bias, sums, l0_stage, form)
    for chunk in range(chunks):
        stage, fetched = next_stage(l1_stage, tiling.l1_stages), turn * chunks + ahead + chunk
        if chunk + ahead < chunks:
            fetch(tiling, x, weight, tile, chunk + ahead, stage, with_x, fetched, form)
        elif more:
            fetch(tiling, x, weight, upcoming, 0, stage, tiling.keep_x == 0, fetched, form)
        l0_stage = multiply(tiling, tile, sums, chunk, fetched - ahead, l1_stage, l0_stage, form)
        l1_stage = next_stage(l1_stage, tiling.l1_stages)
    store(tiling, tile, y, scale, l0c_stage, turn, form)
    return l0_stage, l1_stage, next_stage(l0c_stage, tiling.l0c_stages)


@asc.jit
def chunks_ahead(tiling: Tiling) -> int:
    """With a second L1 stage, fetching runs one chunk ahead of multiplying, also from one tile into the next."""
    return least(1, tiling.l1_stages - 1)


@asc.jit
def find_chunk(tiling: Tiling, tile: Tile, chunk: int) -> tuple[int, int]:
    """Where along K a tile's chunk starts, and its depth. A ragged chunk is always the last."""
    depth = least(tiling.tile_k, tile.depth - chunk * tiling.tile_k)
    rotated = (chunk + tile.shift) % (tile.depth // tiling.tile_k) if depth == tiling.tile_k else chunk
    return tile.k_start + rotated * tiling.tile_k, depth


@asc.jit
def fetch(
    tiling: DeepTiling, x: GlobalTensor, weight: GlobalTensor, tile: Tile, chunk: int, stage: int, with_x: bool,
    turn: int, form: ConstExpr,
) -> None:  # fmt: skip
    """Bring one chunk of a tile's panels into L1."""
    if form.deep_x:
        span = tiling.x_tile_k // tiling.tile_k
        x_k, x_depth = find_chunk(derive(Tiling, tiling, tile_k=tiling.x_tile_k), tile, chunk // span)
        k, depth = x_k + chunk % span * tiling.tile_k, least(tiling.tile_k, tile.depth - chunk * tiling.tile_k)
        # After a panel of two chunks or more, the previous claim has freed x's slot too, so that copy need not wait.
        early = chunk > 0 and tiling.l1_stages > 1
        if not early:
            PANELS.claim(stage)
        if chunk % span == 0:
            panels.copy_x(tiling, tile, deep_x_panel(tiling, tile, turn, form), x, x_k, x_depth, form)
        if early:
            PANELS.claim(stage)
    else:
        k, depth = find_chunk(tiling, tile, chunk)
        PANELS.claim(stage)
        if with_x:
            x_panel = buffers.x_panel(tiling, chunk if tiling.keep_x == 1 else stage, form)
            panels.copy_x(tiling, tile, x_panel, x, k, depth, form)
    form.copy_weight(tiling, tile, buffers.weight_panel(tiling, stage, form), weight, k, depth, turn, form)
    PANELS.publish(stage)


def deep_x_panel(tiling: DeepTiling, tile: Tile, turn: int, form: Form) -> LocalTensor:
    """The part of a deep panel that goes with a core's chunk number `turn`.

    The panels take their slots in turn. Each lasts a chunk at least, so the flags of the weight's stages guard them.
    """
    chunks, span = ceil_div(tiling.k, tiling.tile_k), tiling.x_tile_k // tiling.tile_k
    number = turn // chunks * ceil_div(chunks, span) + turn % chunks // span
    panel = buffers.x_panel(tiling, number % tiling.l1_stages, form)
    return panel[turn % chunks % span * tiling.tile_k * padded(tile.rows)]


@asc.jit
def multiply(
    tiling: Tiling, tile: Tile, sums: LocalTensor, chunk: int, turn: int, l1_stage: int, l0_stage: int, form: ConstExpr
) -> int:
    """Add one chunk's product to the sums, and return the next L0 stage."""
    done = chunk * tiling.tile_k
    depth = least(tiling.tile_k, tile.depth - done)
    if form.deep_x:
        x_panel = deep_x_panel(tiling, tile, turn, form)
    else:
        x_panel = buffers.x_panel(tiling, chunk if tiling.keep_x == 1 else l1_stage, form)
    panel = buffers.weight_panel(tiling, l1_stage, form)
    empty = chunk == 0 and (tile.k_start != 0 or form.sums_start_empty)
    last = done + depth == tile.depth
    PANELS.receive(l1_stage)
    for k in range(0, depth, tiling.base_k):
        block_depth = least(tiling.base_k, depth - k)
        panels.load_blocks(tiling, tile, x_panel, panel, k, block_depth, l0_stage, form)
        sum_blocks(tiling, tile, sums, block_depth, l0_stage, empty and k == 0, last and k + block_depth == depth, form)
        l0_stage = next_stage(l0_stage, tiling.l0_stages)
    PANELS.open(l1_stage)
    return l0_stage


@asc.jit
def sum_blocks(
    tiling: Tiling, tile: Tile, sums: LocalTensor, depth: int, stage: int, first: bool, last: bool, form: ConstExpr
) -> None:
    """Add the product of two L0 blocks to the sums. The first starts them, from the bias where there is one."""
    a, b = buffers.x_block(tiling, stage, form), buffers.weight_block(tiling, stage, form)
    units = cube.PASS_UNITS if last else cube.KEEP_UNITS
    biased = first and (tile.k_start == 0 and form.bias_in_table)
    params = cube.mmad_params(tile.rows, tile.columns, depth, first and not biased, units, form)
    BLOCKS.receive(stage)
    if biased:
        asc.mmad(sums, a, b, buffers.bias_table(form), params)
        BIAS_TABLE.open()
    else:
        cube.mmad(sums, a, b, params, form)
    cube.settle(tile.rows, tile.columns)
    BLOCKS.open(stage)


@asc.jit
def load_bias(tiling: Tiling, tile: Tile, bias: GlobalTensor, sums: LocalTensor, stage: int, form: ConstExpr) -> None:
    """Put a tile's bias into the bias table. That takes no bf16, which instead starts the sums as ones @ bias."""
    vector, width = buffers.bias_vector(tiling, form), padded(tile.columns)
    BIAS.claim()
    if form.bias_in_table:
        cube.copy_vector(vector, bias[form.walk.vector_start(tiling, tile)], tile.columns)
    else:
        cube.copy_rows(vector, width, bias[form.walk.vector_start(tiling, tile)], tile.columns, 1, 1, form)
    BIAS.publish()
    BIAS.receive()
    if form.bias_in_table:
        BIAS_TABLE.claim()  # it needs no publishing: the first L0 blocks follow it on the same pipe
        bursts = ceil_div(width * vector.dtype.sizeof(), 64)
        asc.data_copy(buffers.bias_table(form), vector, asc.DataCopyParams(1, bursts, 0, 0))
    else:
        BLOCKS.claim(stage)
        asc.inline(cube.FILL_BF16_ONES, (buffers.x_block(tiling, stage, form), ceil_div(tile.rows, 16)))
        cube.load_fractals(buffers.weight_block(tiling, stage, form), vector, width // 16, 1)
        BLOCKS.publish(stage)
        sum_blocks(tiling, tile, sums, 16, stage, True, False, form)
    BIAS.open()


@asc.jit
def store(
    tiling: Tiling, tile: Tile, y: GlobalTensor, scale: GlobalTensor, stage: int, turn: int, form: ConstExpr
) -> None:
    if form.scaled:
        SCALE.claim()
        pairs = buffers.scale_vector(tiling, form, asc.int32)
        cube.copy_vector(pairs, scale[2 * form.walk.vector_start(tiling, tile)], 2 * tile.columns)
        SCALE.publish()
        SCALE.receive()
    if form.sums_need_events:
        SUMS.publish(stage)
        SUMS.receive(stage)
    sums, scales = buffers.sum_block(tiling, stage, form), buffers.scale_vector(tiling, form)
    form.write_tile(tiling, tile, y, sums, scales, turn, form)
    if form.scaled:
        SCALE.open()
    if form.sums_need_events:
        SUMS.open(stage)
