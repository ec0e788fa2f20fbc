"""The cube core's pipeline, which all hand-written matmuls share. Sizes and knobs are run-time arguments.

A core takes output tiles in turn. For each, MTE2 fetches panels of x and the weight into L1, a chunk of K at a
time; MTE1 cuts them into blocks in L0; the cube sums their products in L0C; and the fixpipe stores the tile.
"""

from functools import partial

import asc
from asc import LocalTensor

from ascmm.kernels import buffers, cube, panels
from ascmm.kernels.arguments import CompileOptions, GlobalTensors, Tiling, ceil_div, least, padded
from ascmm.kernels.buffers import BIAS_TABLE, L0_AB, L0_C, L1_AB, L1_BIAS, L1_SCALE, BufferFlags, next_stage
from ascmm.kernels.schedulers import WorkTile, find_chunk
from ascmm.runtime.frontend import inlined


def run(tiling: Tiling, gm: GlobalTensors, options: CompileOptions) -> None:
    """A cube core's whole part of a matmul."""
    start(tiling, options)
    run_tiles(tiling, gm, options)
    finish(tiling, options)


@inlined
def start(tiling: Tiling, options: CompileOptions) -> None:
    asc.init_soc_state()
    if options.unit_flag:
        asc.set_mm_layout_transform(True)  # the cube writes L0C in the order in which the fixpipe reads it
    buffers.for_each_stage(BufferFlags.set_empty, tiling, options)


def run_tiles(tiling: Tiling, gm: GlobalTensors, options: CompileOptions) -> None:
    first, each = (partial(step, tiling, gm, options=options) for step in (prefetch, run_tile))
    options.scheduler.run(tiling, gm, asc.get_block_idx(), first, each)


@inlined
def finish(tiling: Tiling, options: CompileOptions) -> None:
    buffers.for_each_stage(BufferFlags.wait_empty, tiling, options)
    asc.pipe_barrier(asc.PipeID.PIPE_ALL)  # CANN asks this of a kernel that has no TPipe
    if options.unit_flag:
        asc.set_mm_layout_transform(False)


@inlined
def prefetch(tiling: Tiling, gm: GlobalTensors, tile: WorkTile, options: CompileOptions) -> None:
    """With a second L1 stage, fetching runs one chunk ahead of multiplying, also from one tile into the next."""
    if tiling.l1_stages > 1:
        fetch(tiling, gm, tile, chunk=0, number=0, stage=0, options=options)


@inlined
def run_tile(
    tiling: Tiling, gm: GlobalTensors, turn: int, tile: WorkTile, next_tile: WorkTile, has_next: bool,
    l1_stage: int, l0_stage: int, options: CompileOptions,
) -> tuple[int, int]:  # fmt: skip
    """Compute and store a core's tile number `turn`, and return the stages at which the next one starts."""
    chunks, ahead = ceil_div(tile.depth, tiling.tile_k), least(tiling.l1_stages - 1, 1)
    l0c_stage = turn % tiling.l0c_stages
    l0_c = buffers.l0_c(tiling, l0c_stage, options)
    if options.l0c_needs_flags:
        L0_C.wait_empty(l0c_stage)
    if options.bias:  # noqa: SIM102 (decided at compile time, and the next at run time)
        if tile.k_start == 0:
            load_bias(tiling, gm, tile, l0_c, l0_stage, options)
    for chunk in range(chunks):
        number, fetch_stage = turn * chunks + chunk, next_stage(l1_stage, tiling.l1_stages)
        if chunk + ahead < chunks:
            fetch(tiling, gm, tile, chunk + ahead, number + ahead, fetch_stage, options)
        elif has_next:
            fetch(tiling, gm, next_tile, 0, number + ahead, fetch_stage, options)
        l0_stage = multiply(tiling, tile, l0_c, chunk, number, l1_stage, l0_stage, options)
        l1_stage = fetch_stage
    store(tiling, gm, tile, l0c_stage, turn, options)
    return l1_stage, l0_stage


@inlined
def fetch(
    tiling: Tiling, gm: GlobalTensors, tile: WorkTile, chunk: int, number: int, stage: int, options: CompileOptions
) -> None:
    """Bring one chunk of a tile's panels into L1. `number` counts the core's earlier chunks."""
    due = due_x_chunk(tiling, tile, chunk) if tile.finds_x else chunk
    if options.deep_x:
        span = tiling.x_tile_k // tiling.tile_k
        x_k, x_depth = find_chunk(tile, chunk // span, tiling.x_tile_k)
        k, depth = x_k + chunk % span * tiling.tile_k, least(tiling.tile_k, tile.depth - chunk * tiling.tile_k)
        # After a panel of two chunks or more, the previous wait has freed x's slot too, so that copy need not wait.
        early = tiling.l1_stages > 1 and chunk > 0
        if not early:
            L1_AB.wait_empty(stage)
        if chunk % span == 0:
            panels.copy_x(tiling, gm, tile, deep_l1_a(tiling, tile, number, options), x_k, x_depth, options)
        if early:
            L1_AB.wait_empty(stage)
    else:
        k, depth = find_chunk(tile, chunk, tiling.tile_k)
        L1_AB.wait_empty(stage)
        if due == chunk:
            fetch_x(tiling, gm, tile, chunk, stage, options)
    options.copy_weight(tiling, gm, tile, buffers.l1_b(tiling, stage, options), k, depth, number, options)
    L1_AB.set_full(stage)
    if due > chunk:  # the cube does not wait for this one; a later chunk's flag covers it
        fetch_x(tiling, gm, tile, due, stage, options)


def fetch_x(tiling: Tiling, gm: GlobalTensors, tile: WorkTile, chunk: int, stage: int, options: CompileOptions) -> None:
    l1_a = buffers.l1_a(tiling, x_slot(tiling, tile, chunk, stage), options)
    panels.copy_x(tiling, gm, tile, l1_a, *find_chunk(tile, chunk, tiling.tile_k), options)


@inlined
def x_slot(tiling: Tiling, tile: WorkTile, chunk: int, stage: int) -> int:
    """With `keep_x`, whole chunks of x go round a ring of slots. A ragged one stays in the slot after those."""
    whole, ring = count_whole_chunks(tiling, tile)
    return ((tile.x_passed + chunk) % ring if chunk < whole else ring) if tile.x_slots > 0 else stage


def count_whole_chunks(tiling: Tiling, tile: WorkTile) -> tuple[int, int]:
    """Those of a tile, and those that the ring holds."""
    return tile.depth // tiling.tile_k, tile.x_slots - least(tile.depth % tiling.tile_k, 1)


@inlined
def due_x_chunk(tiling: Tiling, tile: WorkTile, chunk: int) -> int:
    """The chunk of x to fetch beside a chunk of the weight, or -1, in a tile that finds its first ones in L1.

    A slot is free `l1_stages` chunks after its use. The missing chunks are spread evenly over the steps from then on:
    MTE2 cannot run far ahead of the cube, so it would idle if several steps in a row had none.
    """
    whole, ring = count_whole_chunks(tiling, tile)
    missing, steps, step = whole - ring, whole - tiling.l1_stages, chunk + 1 - tiling.l1_stages
    share = step * missing + steps - 1  # over `steps`, the chunks that are due by now
    return (ring - 1 + share // steps if share % steps < missing else -1) if step > 0 and chunk < whole else -1


def deep_l1_a(tiling: Tiling, tile: WorkTile, number: int, options: CompileOptions) -> LocalTensor:
    """The part of a deep panel of x that goes with a core's chunk `number`.

    The panels take their slots in turn. Each lasts a chunk at least, so the flags of the weight's stages guard them.
    """
    chunks, span = ceil_div(tiling.k, tiling.tile_k), tiling.x_tile_k // tiling.tile_k
    turn, chunk = number // chunks, number % chunks
    l1_a = buffers.l1_a(tiling, (turn * ceil_div(chunks, span) + chunk // span) % tiling.l1_stages, options)
    return l1_a[chunk % span * tiling.tile_k * padded(tile.rows)]


@inlined
def multiply(
    tiling: Tiling, tile: WorkTile, l0_c: LocalTensor, chunk: int, number: int, l1_stage: int, l0_stage: int,
    options: CompileOptions,
) -> int:  # fmt: skip
    """Add one chunk's product to the sums, and return the next L0 stage."""
    left = tile.depth - chunk * tiling.tile_k
    depth, l1_b = least(tiling.tile_k, left), buffers.l1_b(tiling, l1_stage, options)
    if options.deep_x:
        l1_a = deep_l1_a(tiling, tile, number, options)
    else:
        l1_a = buffers.l1_a(tiling, x_slot(tiling, tile, chunk, l1_stage), options)
    holds_bias = tile.k_start == 0 and options.bias_in_sums
    is_first, is_last = chunk == 0 and not holds_bias, depth == left
    L1_AB.wait_full(l1_stage)
    for k in range(0, depth, tiling.base_k):
        block_depth = least(tiling.base_k, depth - k)
        L0_AB.wait_empty(l0_stage)
        panels.load_a(tiling, tile, buffers.l0_a(tiling, l0_stage, options), l1_a, k, block_depth, options)
        panels.load_b(tiling, tile, buffers.l0_b(tiling, l0_stage, options), l1_b, k, block_depth, options)
        L0_AB.set_full(l0_stage)
        first, last = is_first and k == 0, is_last and k + block_depth == depth
        accumulate(tiling, tile, l0_c, block_depth, l0_stage, first, last, options)
        l0_stage = next_stage(l0_stage, tiling.l0_stages)
    L1_AB.set_empty(l1_stage)
    return l0_stage


@inlined
def accumulate(
    tiling: Tiling, tile: WorkTile, l0_c: LocalTensor, depth: int, stage: int, first: bool, last: bool,
    options: CompileOptions,
) -> None:  # fmt: skip
    """Add the product of two L0 blocks to the sums. The first starts them, from the bias table if that is used."""
    l0_a, l0_b = buffers.l0_a(tiling, stage, options), buffers.l0_b(tiling, stage, options)
    from_table = first and (tile.k_start == 0 and options.bias_in_table)
    params = cube.mmad_params(tile.rows, tile.columns, depth, first and not from_table, last, options)
    L0_AB.wait_full(stage)
    if from_table:
        asc.mmad(l0_c, l0_a, l0_b, buffers.bias_table(options), params)
        BIAS_TABLE.set_empty()
    else:
        cube.mmad(l0_c, l0_a, l0_b, params, options)
    cube.wait_for_small_mmad(tile.rows, tile.columns)
    L0_AB.set_empty(stage)


@inlined
def load_bias(
    tiling: Tiling, gm: GlobalTensors, tile: WorkTile, l0_c: LocalTensor, stage: int, options: CompileOptions
) -> None:
    """Put a tile's bias into the bias table, or else into the sums."""
    l1_bias, width = buffers.l1_bias(tiling, options), padded(tile.columns)
    source = gm.bias[options.scheduler.vector_offset(tiling, tile)]
    L1_BIAS.wait_empty()
    if options.bias_in_table:
        cube.copy_vector(l1_bias, source, tile.columns)
    else:
        cube.copy_rows(l1_bias, width, source, tile.columns, 1, 1, options.c0)
    L1_BIAS.set_full()
    L1_BIAS.wait_full()
    if options.bias_in_table:
        BIAS_TABLE.wait_empty()  # it needs no flag to say that it is full: the first L0 blocks follow on the same pipe
        bursts = ceil_div(width * l1_bias.dtype.sizeof(), 64)
        asc.data_copy(buffers.bias_table(options), l1_bias, asc.DataCopyParams(1, bursts, 0, 0))
    else:
        L0_AB.wait_empty(stage)
        asc.inline(cube.FILL_BF16_ONES, (buffers.l0_a(tiling, stage, options), ceil_div(tile.rows, 16)))
        cube.load_fractals(buffers.l0_b(tiling, stage, options), l1_bias, width // 16, 1)
        L0_AB.set_full(stage)
        accumulate(tiling, tile, l0_c, options.c0, stage, first=True, last=False, options=options)
    L1_BIAS.set_empty()


@inlined
def store(tiling: Tiling, gm: GlobalTensors, tile: WorkTile, stage: int, turn: int, options: CompileOptions) -> None:
    if options.fixpipe_scales:  # as pairs of int32, since the converting copy has no 64-bit form
        source = gm.scale[2 * options.scheduler.vector_offset(tiling, tile)]
        L1_SCALE.wait_empty()
        cube.copy_vector(buffers.l1_scale(tiling, options, asc.int32), source, 2 * tile.columns)
        L1_SCALE.set_full()
        L1_SCALE.wait_full()
    if options.l0c_needs_flags:
        L0_C.set_full(stage)
        L0_C.wait_full(stage)
    options.write_tile(tiling, gm, tile, buffers.l0_c(tiling, stage, options), turn, options)
    if options.fixpipe_scales:
        L1_SCALE.set_empty()
    if options.l0c_needs_flags:
        L0_C.set_empty(stage)


@inlined
def write_to_y(
    tiling: Tiling, gm: GlobalTensors, tile: WorkTile, l0_c: LocalTensor, turn: int, options: CompileOptions
) -> None:
    y = gm.y[options.scheduler.y_offset(tiling, tile)]
    cube.fixpipe(y, l0_c, buffers.l1_scale(tiling, options), tile.rows, tile.columns, tiling.n, options)
