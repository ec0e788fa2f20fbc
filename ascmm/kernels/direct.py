"""`direct`: a hand-written cube kernel, pipelined with flags. Sizes and knobs are run-time arguments.

A core takes output tiles in turn. For each, MTE2 fetches panels of x and the weight into L1, a chunk of K at a
time; MTE1 cuts them into blocks in L0; the cube sums their products in L0C; and the fixpipe stores the tile.
"""

from typing import NamedTuple

import asc
from asc import ConstExpr, GlobalTensor, LocalTensor
from asc.runtime.config import KernelType

from ascmm.kernels import buffers, cube
from ascmm.kernels.buffers import BIAS, BIAS_TABLE, BLOCKS, PANELS, SCALE, SUMS, Tiling, next_stage
from ascmm.kernels.cube import Form, ceil_div, global_tensor, least, padded
from ascmm.kernels.frontend import record
from ascmm.kernels.launch import Launch, Pointer
from ascmm.records import Config, Problem, Target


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


def plan(problem: Problem, target: Target, config: Config) -> Launch:
    knobs, atomic = config.knobs, config["split_k"] > 1
    out_dtype = problem.sum_dtype if atomic else problem.out_dtype
    arguments = {
        "x_pointer": Pointer("x", problem.dtype),
        "weight_pointer": Pointer("weight", problem.dtype),
        "bias_pointer": Pointer("bias", problem.bias_dtype),
        "scale_pointer": Pointer("scale", "int32"),  # as pairs, since the converting copy has no 64-bit form
        "y_pointer": Pointer("y", out_dtype),
        "m": problem.m,
        "n": problem.n,
        "k": problem.k,
        "form": Form(problem.dtype, out_dtype, problem.layout, problem.bias, atomic, bool(knobs.pop("unit_flag"))),
    }
    blocks = knobs.pop("blocks")
    return Launch(ascmm_direct, blocks, arguments | knobs, accumulates=atomic)


@asc.jit
def locate(tiling: Tiling, unit: int) -> Tile:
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
        shift=asc.get_block_idx() * tiling.stagger,
    )


@asc.jit
def fetch(
    tiling: Tiling,
    x: GlobalTensor,
    weight: GlobalTensor,
    tile: Tile,
    chunk: int,
    stage: int,
    with_x: bool,
    form: ConstExpr,
) -> None:
    """Bring one chunk of a tile's panels into L1. A ragged chunk is always the last."""
    depth = least(tiling.tile_k, tile.depth - chunk * tiling.tile_k)
    rotated = (chunk + tile.shift) % (tile.depth // tiling.tile_k) if depth == tiling.tile_k else chunk
    k = tile.k_start + rotated * tiling.tile_k

    PANELS.claim(stage)
    if with_x:
        x_panel = buffers.x_panel(tiling, chunk if tiling.keep_x == 1 else stage, form)
        cube.copy_rows(x_panel, padded(tile.rows), x[tile.row * tiling.k + k], tile.rows, depth, tiling.k, form)
    panel, width = buffers.weight_panel(tiling, stage, form), padded(tile.columns)
    if form.layout == "nk":
        cube.copy_rows(panel, width, weight[tile.column * tiling.k + k], tile.columns, depth, tiling.k, form)
    elif form.layout == "kn":
        cube.copy_rows(panel, tiling.tile_k, weight[k * tiling.n + tile.column], depth, tile.columns, tiling.n, form)
    else:
        source = weight[k * padded(tiling.n) + tile.column * form.group]
        cube.copy_groups(panel, source, width, ceil_div(depth, form.group), padded(tiling.n), form)
    PANELS.publish(stage)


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
    """Move `depth` columns of both panels to L0, packed at the tile's own size, as Mmad will read them."""
    a, b = buffers.x_block(tiling, stage, form), buffers.weight_block(tiling, stage, form)
    down, across, groups = ceil_div(tile.rows, 16), ceil_div(tile.columns, 16), ceil_div(depth, form.group)
    BLOCKS.claim(stage)
    for row in range(down):
        cube.load_fractals(a[row * groups * form.fractal], x_panel[k * down * 16 + row * form.fractal], groups, down)
    if form.layout == "kn":
        for group in range(groups):
            source = panel[k * 16 + group * form.fractal]
            cube.load_fractals(b[group * across * form.fractal], source, across, tiling.tile_k // 16, True)
    else:
        cube.load_fractals(b, panel[k * across * 16], groups * across, 1)
    BLOCKS.publish(stage)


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
def multiply(
    tiling: Tiling, tile: Tile, sums: LocalTensor, chunk: int, l1_stage: int, l0_stage: int, form: ConstExpr
) -> int:
    """Add one chunk's product to the sums, and return the next L0 stage."""
    done = chunk * tiling.tile_k
    depth = least(tiling.tile_k, tile.depth - done)
    x_panel = buffers.x_panel(tiling, chunk if tiling.keep_x == 1 else l1_stage, form)
    panel = buffers.weight_panel(tiling, l1_stage, form)
    empty = chunk == 0 and (tile.k_start != 0 or form.sums_start_empty)
    last = done + depth == tile.depth
    PANELS.receive(l1_stage)
    for k in range(0, depth, tiling.base_k):
        block_depth = least(tiling.base_k, depth - k)
        load_blocks(tiling, tile, x_panel, panel, k, block_depth, l0_stage, form)
        sum_blocks(tiling, tile, sums, block_depth, l0_stage, empty and k == 0, last and k + block_depth == depth, form)
        l0_stage = next_stage(l0_stage, tiling.l0_stages)
    PANELS.open(l1_stage)
    return l0_stage


@asc.jit
def load_bias(tiling: Tiling, tile: Tile, bias: GlobalTensor, sums: LocalTensor, stage: int, form: ConstExpr) -> None:
    """Put a tile's bias into the bias table. That takes no bf16, which instead starts the sums as ones @ bias."""
    vector, width = buffers.bias_vector(tiling, form), padded(tile.columns)
    BIAS.claim()
    if form.bias_in_table:
        cube.copy_vector(vector, bias[tile.column], tile.columns)
    else:
        cube.copy_rows(vector, width, bias[tile.column], tile.columns, 1, 1, form)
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
def store(tiling: Tiling, tile: Tile, y: GlobalTensor, scale: GlobalTensor, stage: int, form: ConstExpr) -> None:
    if form.scaled:
        SCALE.claim()
        cube.copy_vector(buffers.scale_vector(tiling, form, asc.int32), scale[2 * tile.column], 2 * tile.columns)
        SCALE.publish()
        SCALE.receive()
    if form.sums_need_events:
        SUMS.publish(stage)
        SUMS.receive(stage)
    sums, scales = buffers.sum_block(tiling, stage, form), buffers.scale_vector(tiling, form)
    cube.fixpipe(y[tile.row * tiling.n + tile.column], sums, scales, tile.rows, tile.columns, tiling.n, form)
    if form.scaled:
        SCALE.open()
    if form.sums_need_events:
        SUMS.open(stage)


@asc.jit
def run_tiles(
    tiling: Tiling,
    x: GlobalTensor,
    weight: GlobalTensor,
    bias: GlobalTensor,
    scale: GlobalTensor,
    y: GlobalTensor,
    form: ConstExpr,
) -> None:
    """With a second L1 stage, fetching runs one chunk ahead of multiplying, also from one tile into the next."""
    core, cores = asc.get_block_idx(), asc.get_block_num()
    units = ceil_div(tiling.m, tiling.tile_m) * ceil_div(tiling.n, tiling.tile_n) * tiling.split_k
    ahead = least(1, tiling.l1_stages - 1)
    if ahead == 1 and core < units:
        fetch(tiling, x, weight, locate(tiling, core), 0, 0, True, form)

    # PyAsc miscompiles a loop variable that starts from a constant, or from another's value.
    l1_stage, l0_stage, l0c_stage = tiling.m * 0, tiling.n * 0, tiling.k * 0
    for unit in range(core, units, cores):
        tile, upcoming = locate(tiling, unit), locate(tiling, least(unit + cores, units - 1))
        chunks, sums = ceil_div(tile.depth, tiling.tile_k), buffers.sum_block(tiling, l0c_stage, form)
        with_x, more = tiling.keep_x == 0 or unit == core, unit + cores < units
        if form.sums_need_events:
            SUMS.claim(l0c_stage)
        if form.bias:  # noqa: SIM102 (this is decided at compile time, and the next at run time)
            if tile.k_start == 0:
                load_bias(tiling, tile, bias, sums, l0_stage, form)
        for chunk in range(chunks):
            stage = next_stage(l1_stage, tiling.l1_stages)
            if chunk + ahead < chunks:
                fetch(tiling, x, weight, tile, chunk + ahead, stage, with_x, form)
            elif more:
                fetch(tiling, x, weight, upcoming, 0, stage, tiling.keep_x == 0, form)
            l0_stage = multiply(tiling, tile, sums, chunk, l1_stage, l0_stage, form)
            l1_stage = next_stage(l1_stage, tiling.l1_stages)
        store(tiling, tile, y, scale, l0c_stage, form)
        l0c_stage = next_stage(l0c_stage, tiling.l0c_stages)


@asc.jit(kernel_type=KernelType.AIC_ONLY, insert_sync=False)
def ascmm_direct(
    x_pointer: asc.GlobalAddress, weight_pointer: asc.GlobalAddress, bias_pointer: asc.GlobalAddress,
    scale_pointer: asc.GlobalAddress, y_pointer: asc.GlobalAddress, m: int, n: int, k: int,
    tile_m: int, tile_n: int, tile_k: int, base_k: int, l1_stages: int, l0_stages: int, l0c_stages: int,
    swizzle: int, split_k: int, stagger: int, keep_x: int, form: ConstExpr,
) -> None:  # fmt: skip
    tiling = Tiling(
        m=m, n=n, k=k, tile_m=tile_m, tile_n=tile_n, tile_k=tile_k, base_k=base_k,
        l1_stages=l1_stages, l0_stages=l0_stages, l0c_stages=l0c_stages,
        swizzle=least(swizzle, ceil_div(m, tile_m)), split_k=split_k, stagger=stagger, keep_x=keep_x,
    )  # fmt: skip
    x, weight, y = global_tensor(x_pointer), global_tensor(weight_pointer), global_tensor(y_pointer)
    bias, scale = global_tensor(bias_pointer), global_tensor(scale_pointer)
    asc.init_soc_state()
    if form.atomic:
        asc.set_atomic_add(form.sum)
    if form.unit_flag:
        asc.set_mm_layout_transform(True)  # the cube writes L0C in the order in which the fixpipe reads it
    buffers.open_all(tiling, form)
    run_tiles(tiling, x, weight, bias, scale, y, form)
    buffers.claim_all(tiling, form)
    asc.pipe_barrier(asc.PipeID.PIPE_ALL)  # CANN asks this of a kernel that has no TPipe
    if form.unit_flag:
        asc.set_mm_layout_transform(False)
    if form.atomic:
        asc.set_atomic_none()
