"""The kernel of the family `pack_x`: the vector cores put a transposed x into NZ form for the cube pipeline.

A copy that converts to NZ pays for each row. A transposed x has K rows however few its tokens, and every cube core
would convert them all. Here the vector cores share that work, and do it once.
"""

from dataclasses import replace

import asc
from asc import ConstExpr, GlobalTensor, PipeID
from asc.runtime.config import KernelType

from ascmm.hardware import BLOCK_BYTES, SUB_BLOCKS, Target
from ascmm.kernels import direct, pipeline, rings
from ascmm.kernels.buffers import Tiling, make_tiling
from ascmm.kernels.cube import ceil_div, global_tensor, least
from ascmm.operations import TensorSpec
from ascmm.records import Config, Problem
from ascmm.runtime import Launch, Pointer
from ascmm.search_spaces.pieces import UB_BYTES

ALL_PACKED, X_READY = 0, 1  # cross-core flags
ALL_CORES = 0  # the mode of a flag among all vector cores
MOST_ROWS = 4095  # of one copy


def plan(problem: Problem, target: Target, config: Config) -> Launch:
    plain = direct.plan(problem, target, Config(config | {"split_k": 1}))
    form = replace(plain.arguments["form"], x_layout="km_nz")
    packed = TensorSpec(
        "packed_x", (ceil_div(problem.m, form.group), problem.k, form.group), problem.dtype, "workspace"
    )
    arguments = {**plain.arguments, "packed_pointer": Pointer(packed.name, packed.dtype), "form": form}
    return Launch(ascmm_pack_x, plain.blocks, arguments, workspaces=(packed,))


@asc.jit(kernel_type=KernelType.MIX_AIC_1_2, insert_sync=False, auto_sync=False)
def ascmm_pack_x(
    x_pointer: asc.GlobalAddress, weight_pointer: asc.GlobalAddress, bias_pointer: asc.GlobalAddress,
    scale_pointer: asc.GlobalAddress, y_pointer: asc.GlobalAddress, packed_pointer: asc.GlobalAddress,
    m: int, n: int, k: int, tile_m: int, tile_n: int, tile_k: int, base_k: int, l1_stages: int, l0_stages: int,
    l0c_stages: int, swizzle: int, stagger: int, keep_x: int, form: ConstExpr,
) -> None:  # fmt: skip
    band = least(swizzle, ceil_div(m, tile_m))
    tiling = make_tiling(
        m, n, k, tile_m, tile_n, tile_k, base_k, l1_stages, l0_stages, l0c_stages, band, 1, stagger, keep_x
    )
    x, weight, y = global_tensor(x_pointer), global_tensor(weight_pointer), global_tensor(y_pointer)
    bias, scale, packed = global_tensor(bias_pointer), global_tensor(scale_pointer), global_tensor(packed_pointer)
    if asc.ascend_is_aic():
        pipeline.start(tiling, form)
        asc.cross_core_wait_flag(X_READY, rings.CUBE_AND_VECTORS, PipeID.PIPE_S)
        pipeline.run_tiles(tiling, packed, weight, bias, scale, y, form)
        pipeline.finish(tiling, form)
    else:
        asc.init_soc_state()
        pack_own_rows(tiling, x, packed, form)
        asc.cross_core_set_flag(ALL_PACKED, ALL_CORES, PipeID.PIPE_MTE3)
        asc.cross_core_wait_flag(ALL_PACKED, ALL_CORES, PipeID.PIPE_S)
        asc.cross_core_set_flag(X_READY, rings.CUBE_AND_VECTORS, PipeID.PIPE_MTE3)
        asc.pipe_barrier(PipeID.PIPE_ALL)


@asc.jit
def pack_own_rows(tiling: Tiling, x: GlobalTensor, packed: GlobalTensor, form: ConstExpr) -> None:
    """The vector cores take pieces of x's K rows in turn. As a rule each gets one, so nothing is pipelined."""
    cores, groups = asc.get_block_num() * SUB_BLOCKS, ceil_div(tiling.m, form.group)
    piece = least(least(ceil_div(tiling.k, cores), MOST_ROWS), UB_BYTES // BLOCK_BYTES // groups)
    buffer = rings.in_ub(form.element, tiling.m * 0)
    for top in range(asc.get_block_idx() * piece, tiling.k, cores * piece):
        rows = least(piece, tiling.k - top)
        rings.load_rows(buffer, x[top * tiling.m], rows, tiling.m * form.element_bytes)
        asc.pipe_barrier(PipeID.PIPE_ALL)
        for group in range(groups):
            target = packed[(group * tiling.k + top) * form.group]
            asc.data_copy(target, buffer[group * form.group], asc.DataCopyParams(rows, 1, groups - 1, 0))
        asc.pipe_barrier(PipeID.PIPE_ALL)
