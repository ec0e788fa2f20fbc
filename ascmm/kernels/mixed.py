"""The kernel of `w8a8`, `w4a8` and `split_k`: the cube pipeline, with vector cores before it or after it."""

from dataclasses import replace
from functools import partial
from math import inf

import asc
from asc import ConstExpr, GlobalAddress
from asc.runtime.config import KernelType

from ascmm.hardware import Target
from ascmm.kernels import direct, finishing, pipeline, rings, swiglu, widening
from ascmm.kernels.arguments import CompileOptions, GlobalTensors, Tiling, global_tensors
from ascmm.kernels.buffers import BufferFlags
from ascmm.kernels.rings import SUM_RING
from ascmm.kernels.schedulers import WorkTile
from ascmm.operations import TensorSpec
from ascmm.problems import Problem
from ascmm.records import Config
from ascmm.runtime import Launch
from ascmm.runtime.frontend import inlined
from ascmm.search_spaces.mixed import as_stored, gate_width, sum_knobs, sum_pitch, up_lead, weight_pitch


def plan(problem: Problem, target: Target, config: Config) -> Launch:
    """A caller may replace the arguments `cumulative`, `limit` and, where vector cores scale the sums, `scale_type`."""
    config = Config({"split_k": 1, "weight_stages": 0, "weight_piece": 0, **sum_knobs(problem, config), **config})
    options, workspaces = direct.compile_options(problem, config), []
    options = replace(options, dequantises=problem.scaled_by_vectors, splits=config["split_k"] > 1)
    if not (options.vectors_finish or problem.scheme.widens):
        return direct.plan(problem, target, config)
    rows, columns, depth, blocks = (config[name] for name in ("tile_m", "tile_n", "tile_k", "blocks"))
    if options.vectors_finish:
        options = replace(options, write_tile=finishing.write_to_ring)
        shape = blocks, config["sum_stages"], rows, sum_pitch(columns)
        workspaces.append(TensorSpec("sum_ring", shape, problem.sum_dtype, "workspace"))
    if problem.scheme.widens:
        options = replace(options, copy_weight=widening.read_from_ring)
        lines, length = as_stored(columns, depth, problem.layout)
        shape = blocks, config["weight_stages"], lines, weight_pitch(length)
        workspaces.append(TensorSpec("weight_ring", shape, "int8", "workspace"))
    if problem.scheme.is_fused:
        scheduler = swiglu.GroupPairScheduler() if problem.groups > 1 else swiglu.PairScheduler()
        options = replace(options, scheduler=scheduler)
        workspaces.append(TensorSpec("activations", (problem.m, problem.out_columns), "fp32", "workspace"))
    arguments = {"scale_type": 0, "limit": inf, "gate_n": gate_width(problem, columns), "up_lead": up_lead(problem)}
    arguments |= direct.launch_arguments(problem, target, config, options)
    more = direct.pointers(sum_ring=problem.sum_dtype, weight_ring="int8")
    more |= direct.pointers(token_scale="fp32", activations="fp32", y_scale="fp32")
    if options.dequantises:
        more |= direct.pointers(scale="int8")  # as bytes, since its type is known only at run time
    bypassing = ("weight",) * config["bypass_l2"]
    return Launch(ascmm_mixed, blocks, arguments | more, tuple(workspaces), bypassing_l2=bypassing)


@asc.jit(kernel_type=KernelType.MIX_AIC_1_2, insert_sync=False, auto_sync=False)
def ascmm_mixed(
    x_pointer: GlobalAddress, weight_pointer: GlobalAddress, y_pointer: GlobalAddress, bias_pointer: GlobalAddress,
    scale_pointer: GlobalAddress, counts_pointer: GlobalAddress, token_scale_pointer: GlobalAddress,
    sum_ring_pointer: GlobalAddress, weight_ring_pointer: GlobalAddress, activations_pointer: GlobalAddress,
    y_scale_pointer: GlobalAddress, m: int, n: int, k: int,
    tile_m: int, tile_n: int, tile_k: int, base_k: int, l1_stages: int, l0_stages: int, l0c_stages: int,
    swizzle: int, stagger: int, x_slots: int, row_trim: int, column_trim: int, wide_tiles: int, split_k: int,
    groups: int, cumulative: int, scale_type: int, sum_stages: int, sum_piece: int, weight_stages: int,
    weight_piece: int, gate_n: int, up_lead: int, limit: float, options: ConstExpr,
) -> None:  # fmt: skip
    tiling = Tiling(
        m, n, k, tile_m, tile_n, tile_k, base_k, l1_stages, l0_stages, l0c_stages, swizzle, stagger,
        x_slots=x_slots, row_trim=row_trim, column_trim=column_trim, wide_tiles=wide_tiles, split_k=split_k,
        groups=groups, cumulative=cumulative, scale_type=scale_type,
        sum_stages=sum_stages, sum_piece=sum_piece, weight_stages=weight_stages, weight_piece=weight_piece,
        gate_n=gate_n, up_lead=up_lead, limit=limit,
    )  # fmt: skip
    gm = global_tensors(
        x_pointer, weight_pointer, y_pointer, bias_pointer, scale_pointer, counts_pointer, token_scale_pointer,
        sum_ring_pointer, weight_ring_pointer, activations_pointer, y_scale_pointer,
    )  # fmt: skip
    if asc.ascend_is_aic():
        run_cube_core(tiling, gm, options)
    else:
        run_vector_core(tiling, gm, options)


@inlined
def run_cube_core(tiling: Tiling, gm: GlobalTensors, options: CompileOptions) -> None:
    pipeline.start(tiling, options)
    pipeline.run_tiles(tiling, gm, options)
    if options.vectors_finish:
        for _stage in range(finishing.free_stages(tiling, options)):
            SUM_RING.wait_empty()  # so that no flag stays set
    pipeline.finish(tiling, options)


@inlined
def run_vector_core(tiling: Tiling, gm: GlobalTensors, options: CompileOptions) -> None:
    """It goes through the same tiles as its cube core."""
    asc.init_soc_state()
    prefetch = None
    if options.scheme.widens:
        widening.for_each_buffer(BufferFlags.set_empty)
        prefetch = partial(widening.widen, tiling, gm, turn=0, options=options)
    if options.vectors_finish:
        finishing.for_each_buffer(BufferFlags.set_empty)
        for _stage in range(finishing.free_stages(tiling, options)):
            SUM_RING.set_empty()

    each = partial(serve_tile, tiling, gm, options=options)
    tiles, rows = options.scheduler.run(tiling, gm, rings.vector_block(), prefetch, each)

    if options.scheme.widens:
        widening.wait_for_ring(tiling, tiles)
    if options.splits:
        finishing.join_last_barrier(tiling, tiles)
    if options.scheme.is_fused:
        swiglu.quantise(tiling, gm, rows)
    if options.vectors_finish:
        finishing.for_each_buffer(BufferFlags.wait_empty)
    if options.scheme.widens:
        widening.for_each_buffer(BufferFlags.wait_empty)
    asc.pipe_barrier(asc.PipeID.PIPE_ALL)


@inlined
def serve_tile(
    tiling: Tiling, gm: GlobalTensors, turn: int, tile: WorkTile, next_tile: WorkTile, has_next: bool,
    l1_stage: int, l0_stage: int, options: CompileOptions,
) -> tuple[int, int]:  # fmt: skip
    """A vector core's side of `pipeline.run_tile`. The stages are not its own, so it leaves them as they are.

    The cube core fetches the next tile's first panel before it stores a tile, so the widening runs one tile ahead.
    """
    if options.scheme.widens:  # noqa: SIM102 (decided at compile time, and the next at run time)
        if has_next:
            widening.widen(tiling, gm, next_tile, turn + 1, options)
    if options.scheme.is_fused:
        if turn % 2 == 1:
            swiglu.activate(tiling, gm, tile, turn, options)
    elif options.vectors_finish:
        finishing.finish_tile(tiling, gm, tile, turn, options)
    return l1_stage, l0_stage
