"""The cube core's pipeline, which all hand-written matmuls share. Sizes and knobs are run-time arguments.

A core takes output tiles in turn. For each, MTE2 fetches panels of x and the weight into L1, a chunk of K at a
time; MTE1 cuts them into blocks in L0; the cube sums their products in L0C; and the fixpipe stores the tile.
"""

from functools import partial

import asc
from asc import LocalTensor

from ascmm.kernels import buffers, cube, panels
from ascmm.kernels.arguments import Args, ceil_div, least, padded
from ascmm.kernels.buffers import BIAS_TABLE, L0_AB, L1_AB, L1_BIAS, L1_SCALE, BufferFlags, guard_l0_c, next_stage
from ascmm.kernels.schedulers import WorkTile, border, find_chunk
from ascmm.runtime.frontend import inlined

STAGE_CYCLE = 12  # a multiple of any number of stages. Counts start again after it, so that they cannot overflow


def run(args: Args) -> None:
    """A cube core's whole part of a matmul."""
    asc.init_soc_state()
    if args.options.unit_flag:
        asc.set_mm_layout_transform(True)  # the cube writes L0C in the order in which the fixpipe reads it
    buffers.for_each_stage(BufferFlags.set_empty, args)
    args.options.scheduler(args, asc.get_block_idx(), partial(prefetch, args), partial(run_tile, args))
    buffers.for_each_stage(BufferFlags.wait_empty, args)
    asc.pipe_barrier(asc.PipeID.PIPE_ALL)  # CANN asks this of a kernel that has no TPipe
    if args.options.unit_flag:
        asc.set_mm_layout_transform(False)


@inlined
def prefetch(args: Args, tile: WorkTile) -> None:
    """With a second L1 stage, fetching runs one chunk ahead of multiplying, also from one tile into the next."""
    if args.shifts > 0:  # L1 then holds all of x that the core's part ever covers, in the order of K
        first, chunks = own_border(args), ceil_div(args.k, args.tile_k)
        for chunk in range(first, ceil_div(chunks * (asc.get_block_idx() % args.split_k + 1), args.split_k)):
            k = chunk * args.tile_k
            panels.copy_x(args, tile, buffers.l1_a(args, chunk - first), k, least(args.tile_k, args.k - k))
    if args.l1_stages > 1:
        fetch(args, tile, chunk=0, number=0, stage=0)


def own_border(args: Args, parts_on: int = 0) -> int:
    return border(args, asc.get_block_idx() % args.split_k + parts_on)


@inlined
def run_tile(args: Args, turn: int, tile: WorkTile, next_tile: WorkTile, has_next: bool) -> None:
    """Compute and store a core's tile number `turn`."""
    chunks, ahead = ceil_div(tile.depth, args.tile_k), least(args.l1_stages - 1, 1)
    l1_stage, l0_stage, l0c_stage = first_stages(args, tile, turn)
    l0_c = buffers.l0_c(args, l0c_stage)
    guard_l0_c(BufferFlags.wait_empty, args, l0c_stage)
    if args.options.bias:  # noqa: SIM102 (decided at compile time, and the next at run time)
        if tile.k_start == 0:
            load_bias(args, tile, l0_c, l0_stage)
    for chunk in range(chunks):
        number, fetch_stage = turn * chunks + chunk, next_stage(l1_stage, args.l1_stages)
        if chunk + ahead < chunks:
            fetch(args, tile, chunk + ahead, number + ahead, fetch_stage)
        elif has_next:
            fetch(args, next_tile, 0, number + ahead, fetch_stage)
        l0_stage = multiply(args, tile, l0_c, chunk, number, l1_stage, l0_stage)
        l1_stage = fetch_stage
    store(args, tile, l0c_stage, turn)


@inlined
def first_stages(args: Args, tile: WorkTile, turn: int) -> tuple[int, int, int]:
    """Those of L1, L0 and L0C, from the chunks, blocks and tiles that the core has done.

    A ragged chunk ends K, and so the last part however that shifts. Each of a core's tiles therefore has the same one.
    """
    tiles, each, rest = turn % (STAGE_CYCLE * args.split_k), ceil_div(tile.depth, args.tile_k), tile.depth % args.tile_k
    chunks = own_border(args, tiles) - own_border(args) if args.shifts > 0 else tiles * each
    whole = chunks - tiles * least(rest, 1)
    blocks = whole * ceil_div(args.tile_k, args.base_k) + tiles * ceil_div(rest, args.base_k)
    return chunks % args.l1_stages, blocks % args.l0_stages, tiles % args.l0c_stages


@inlined
def fetch(args: Args, tile: WorkTile, chunk: int, number: int, stage: int) -> None:
    """Bring one chunk of a tile's panels into L1. `number` counts the core's earlier chunks."""
    due = due_x_chunk(args, tile, chunk) if tile.finds_x else chunk
    if args.options.deep_x:
        span = args.x_tile_k // args.tile_k
        x_k, x_depth = find_chunk(tile, chunk // span, args.x_tile_k)
        k, depth = x_k + chunk % span * args.tile_k, least(args.tile_k, tile.depth - chunk * args.tile_k)
        # After a panel of two chunks or more, the previous wait has freed x's slot too, so that copy need not wait.
        early = args.l1_stages > 1 and chunk > 0
        if not early:
            L1_AB.wait_empty(stage)
        if chunk % span == 0:
            panels.copy_x(args, tile, deep_l1_a(args, tile, number), x_k, x_depth)
        if early:
            L1_AB.wait_empty(stage)
    else:
        k, depth = find_chunk(tile, chunk, args.tile_k)
        L1_AB.wait_empty(stage)
        if due == chunk:
            fetch_x(args, tile, chunk, stage)
    args.options.copy_weight(args, tile, buffers.l1_b(args, stage), k, depth, number)
    L1_AB.set_full(stage)
    if due > chunk:  # the cube does not wait for this one; a later chunk's flag covers it
        fetch_x(args, tile, due, stage)


def fetch_x(args: Args, tile: WorkTile, chunk: int, stage: int) -> None:
    l1_a = buffers.l1_a(args, x_slot(args, tile, chunk, stage))
    panels.copy_x(args, tile, l1_a, *find_chunk(tile, chunk, args.tile_k))


@inlined
def x_slot(args: Args, tile: WorkTile, chunk: int, stage: int) -> int:
    """With `keep_x`, whole chunks of x go round a ring of slots. A ragged one stays in the slot after those."""
    whole, ring = count_whole_chunks(args, tile)
    slot = ((tile.x_passed + chunk) % ring if chunk < whole else ring) if tile.x_slots > 0 else stage
    return find_chunk(tile, chunk, args.tile_k)[0] // args.tile_k - own_border(args) if args.shifts > 0 else slot


def count_whole_chunks(args: Args, tile: WorkTile) -> tuple[int, int]:
    """Those of a tile, and those that the ring holds."""
    return tile.depth // args.tile_k, tile.x_slots - least(tile.depth % args.tile_k, 1)


@inlined
def due_x_chunk(args: Args, tile: WorkTile, chunk: int) -> int:
    """The chunk of x to fetch beside a chunk of the weight, or -1, in a tile that finds its first ones in L1.

    A slot is free `l1_stages` chunks after its use. The missing chunks are spread evenly over the steps from then on:
    MTE2 cannot run far ahead of the cube, so it would idle if several steps in a row had none.
    """
    whole, ring = count_whole_chunks(args, tile)
    missing, steps, step = whole - ring, whole - args.l1_stages, chunk + 1 - args.l1_stages
    share = step * missing + steps - 1  # over `steps`, the chunks that are due by now
    return (ring - 1 + share // steps if share % steps < missing else -1) if step > 0 and chunk < whole else -1


def deep_l1_a(args: Args, tile: WorkTile, number: int) -> LocalTensor:
    """The part of a deep panel of x that goes with a core's chunk `number`.

    The panels take their slots in turn. Each lasts a chunk at least, so the flags of the weight's stages guard them.
    """
    chunks, span = ceil_div(args.k, args.tile_k), args.x_tile_k // args.tile_k
    turn, chunk = number // chunks, number % chunks
    l1_a = buffers.l1_a(args, (turn * ceil_div(chunks, span) + chunk // span) % args.l1_stages)
    return l1_a[chunk % span * args.tile_k * padded(tile.rows)]


@inlined
def multiply(args: Args, tile: WorkTile, l0_c: LocalTensor, chunk: int, number: int, l1_stage: int, stage: int) -> int:
    """Add one chunk's product to the sums, starting at this `stage` of L0. Return the next one."""
    left = tile.depth - chunk * args.tile_k
    depth, l1_b = least(args.tile_k, left), buffers.l1_b(args, l1_stage)
    if args.options.deep_x:
        l1_a = deep_l1_a(args, tile, number)
    else:
        l1_a = buffers.l1_a(args, x_slot(args, tile, chunk, l1_stage))
    holds_bias = tile.k_start == 0 and args.options.bias_in_sums
    is_first, is_last = chunk == 0 and not holds_bias, depth == left
    L1_AB.wait_full(l1_stage)
    for k in range(0, depth, args.base_k):
        block_depth = least(args.base_k, depth - k)
        L0_AB.wait_empty(stage)
        panels.load_a(args, tile, buffers.l0_a(args, stage), l1_a, k, block_depth)
        panels.load_b(args, tile, buffers.l0_b(args, stage), l1_b, k, block_depth)
        L0_AB.set_full(stage)
        accumulate(args, tile, l0_c, block_depth, stage, is_first and k == 0, is_last and k + block_depth == depth)
        stage = next_stage(stage, args.l0_stages)
    L1_AB.set_empty(l1_stage)
    return stage


@inlined
def accumulate(args: Args, tile: WorkTile, l0_c: LocalTensor, depth: int, stage: int, first: bool, last: bool) -> None:
    """Add the product of two L0 blocks to the sums. The first starts them, from the bias table if that is used."""
    l0_a, l0_b = buffers.l0_a(args, stage), buffers.l0_b(args, stage)
    from_table = first and (tile.k_start == 0 and args.options.bias_in_table)
    params = cube.mmad_params(args, tile.rows, tile.columns, depth, first and not from_table, last)
    L0_AB.wait_full(stage)
    if from_table:
        asc.mmad(l0_c, l0_a, l0_b, buffers.bias_table(args), params)
        BIAS_TABLE.set_empty()
    else:
        cube.mmad(args, l0_c, l0_a, l0_b, params)
    cube.wait_for_small_mmad(tile.rows, tile.columns)
    L0_AB.set_empty(stage)


@inlined
def load_bias(args: Args, tile: WorkTile, l0_c: LocalTensor, stage: int) -> None:
    """Put a tile's bias into the bias table, or else into the sums."""
    l1_bias, source, width = buffers.l1_bias(args), args.gm.bias[tile.vector_offset(args)], padded(tile.columns)
    L1_BIAS.wait_empty()
    if args.options.bias_in_table:
        cube.copy_vector(l1_bias, source, tile.columns)
    else:
        cube.copy_rows(l1_bias, width, source, tile.columns, 1, 1, args.options.c0)
    L1_BIAS.set_full()
    L1_BIAS.wait_full()
    if args.options.bias_in_table:
        BIAS_TABLE.wait_empty()  # it needs no flag to say that it is full: the first L0 blocks follow on the same pipe
        bursts = ceil_div(width * l1_bias.dtype.sizeof(), 64)
        asc.data_copy(buffers.bias_table(args), l1_bias, asc.DataCopyParams(1, bursts, 0, 0))
    else:
        L0_AB.wait_empty(stage)
        asc.inline(cube.FILL_BF16_ONES, (buffers.l0_a(args, stage), ceil_div(tile.rows, 16)))
        cube.load_fractals(buffers.l0_b(args, stage), l1_bias, width // 16, 1)
        L0_AB.set_full(stage)
        accumulate(args, tile, l0_c, args.options.c0, stage, first=True, last=False)
    L1_BIAS.set_empty()


def store(args: Args, tile: WorkTile, stage: int, turn: int) -> None:
    if args.options.fixpipe_scales:  # as pairs of int32, since the converting copy has no 64-bit form
        source = args.gm.scale[tile.vector_offset(args) * 2]
        L1_SCALE.wait_empty()
        cube.copy_vector(buffers.l1_scale(args, asc.int32), source, 2 * tile.columns)
        L1_SCALE.set_full()
        L1_SCALE.wait_full()
    guard_l0_c(BufferFlags.set_full, args, stage)
    guard_l0_c(BufferFlags.wait_full, args, stage)
    args.options.write_tile(args, tile, buffers.l0_c(args, stage), turn)
    if args.options.fixpipe_scales:
        L1_SCALE.set_empty()
    guard_l0_c(BufferFlags.set_empty, args, stage)


def write_to_y(args: Args, tile: WorkTile, l0_c: LocalTensor, turn: int) -> None:
    cube.fixpipe(args, tile.y(args), l0_c, tile.rows, tile.columns, args.n)
