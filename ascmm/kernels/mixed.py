"""The kernel of `w8a8`, `w4a8` and `split_k`: the cube pipeline, with vector cores before it or after it."""

from dataclasses import replace
from functools import partial
from math import inf

import asc
from asc import ConstExpr, GlobalAddress
from asc.runtime.config import KernelType

from ascmm.hardware import Target
from ascmm.kernels import direct, finishing, pipeline, rings, swiglu, widening
from ascmm.kernels.arguments import Args, global_tensors
from ascmm.kernels.rings import SUM_RING, UB_INPUTS, UB_RESULTS
from ascmm.kernels.schedulers import WorkTile
from ascmm.operations import TensorSpec
from ascmm.problems import Problem
from ascmm.records import Config
from ascmm.runtime import Launch
from ascmm.runtime.frontend import inlined
from ascmm.search_spaces import mixed


def plan(problem: Problem, target: Target, config: Config) -> Launch:
    """A caller may replace the arguments `cumulative`, `limit` and, where vector cores scale the sums, `scale_type`."""
    launch, workspaces = direct.plan(problem, target, config), []
    arguments = {**Args._field_defaults, **mixed.sum_knobs(problem, config), **launch.arguments}
    options = arguments["options"]
    if not (options.vectors_finish or problem.scheme.widens):
        return launch
    if options.vectors_finish:
        options = replace(options, write_tile=finishing.write_to_ring)
        shape = launch.blocks, arguments["sum_stages"], config["tile_m"], mixed.sum_pitch(config["tile_n"])
        workspaces.append(TensorSpec("sum_ring", shape, problem.sum_dtype, "workspace"))
    if problem.scheme.widens:
        options = replace(options, copy_weight=widening.read_from_ring)
        lines, length = mixed.as_stored(config["tile_n"], config["tile_k"], problem.layout)
        shape = launch.blocks, config["weight_stages"], lines, mixed.line_pitch(length)
        workspaces.append(TensorSpec("weight_ring", shape, "int8", "workspace"))
    if problem.scheme.is_fused:
        options = replace(options, scheduler=swiglu.PairScheduler(options.scheduler))
        workspaces.append(TensorSpec("activations", (problem.m, problem.out_columns), "fp32", "workspace"))
    types = dict.fromkeys(("token_scale", "activations", "y_scale"), "fp32")
    if options.dequantises:
        types["scale"] = "int8"  # as bytes, since its type is known only at run time
    arguments |= direct.pointers(problem, sum_ring=problem.sum_dtype, weight_ring="int8", **types)
    arguments |= {"gate_n": mixed.gate_width(problem, config["tile_n"]), "up_lead": mixed.up_lead(problem)}
    arguments |= {"limit": inf, "options": options}
    return replace(launch, kernel=ascmm_mixed, arguments=arguments, workspaces=tuple(workspaces))


@asc.jit(kernel_type=KernelType.MIX_AIC_1_2, insert_sync=False, auto_sync=False)
def ascmm_mixed(
    x_pointer: GlobalAddress, weight_pointer: GlobalAddress, y_pointer: GlobalAddress, bias_pointer: GlobalAddress,
    scale_pointer: GlobalAddress, counts_pointer: GlobalAddress, token_scale_pointer: GlobalAddress,
    sum_ring_pointer: GlobalAddress, weight_ring_pointer: GlobalAddress, activations_pointer: GlobalAddress,
    y_scale_pointer: GlobalAddress,
    m: int, n: int, k: int, x_pitch: int, weight_pitch: int, weight_batch_stride: int, groups: int, cumulative: int,
    tile_m: int, tile_n: int, tile_k: int, base_k: int, l1_stages: int, l0_stages: int, l0c_stages: int,
    swizzle: int, stagger: int, x_slots: int, row_trim: int, column_trim: int, wide_tiles: int,
    split_k: int, shifts: int, scale_type: int, sum_stages: int, sum_piece: int, weight_stages: int, weight_piece: int,
    gate_n: int, up_lead: int, limit: float, options: ConstExpr,
) -> None:  # fmt: skip
    gm = global_tensors(
        x_pointer, weight_pointer, y_pointer, bias_pointer, scale_pointer, counts_pointer, token_scale_pointer,
        sum_ring_pointer, weight_ring_pointer, activations_pointer, y_scale_pointer,
    )  # fmt: skip
    args = Args(
        options, gm, m, n, k, x_pitch, weight_pitch, weight_batch_stride, groups, cumulative,
        tile_m, tile_n, tile_k, base_k, l1_stages, l0_stages, l0c_stages,
        swizzle, stagger, x_slots, row_trim, column_trim, wide_tiles,
        split_k=split_k, shifts=shifts, scale_type=scale_type, sum_stages=sum_stages, sum_piece=sum_piece,
        weight_stages=weight_stages, weight_piece=weight_piece, gate_n=gate_n, up_lead=up_lead, limit=limit,
    )  # fmt: skip
    if asc.ascend_is_aic():
        pipeline.run(args)
        finishing.for_each_free_stage(SUM_RING.wait_empty, args)  # so that no flag stays set
    else:
        run_vector_core(args)


def run_vector_core(args: Args) -> None:
    """It goes through the same tiles as its cube core."""
    options, widens = args.options, args.options.scheme.widens
    buffers = range(mixed.SUM_BUFFERS + mixed.WEIGHT_BUFFERS * widens)
    asc.init_soc_state()
    for buffer in buffers:
        UB_INPUTS.set_empty(buffer)
        UB_RESULTS.set_empty(buffer)
    finishing.for_each_free_stage(SUM_RING.set_empty, args)

    prefetch = partial(widening.widen, args, turn=0) if widens else None
    tiles, rows = options.scheduler(args, rings.vector_block(), prefetch, partial(serve_tile, args))

    if widens:
        widening.wait_for_ring(args, tiles)
    if options.splits:
        finishing.join_last_barrier(args, tiles)
    if options.scheme.is_fused:
        swiglu.quantise(args, rows)
    for buffer in buffers:
        UB_INPUTS.wait_empty(buffer)
        UB_RESULTS.wait_empty(buffer)
    asc.pipe_barrier(asc.PipeID.PIPE_ALL)


@inlined
def serve_tile(args: Args, turn: int, tile: WorkTile, next_tile: WorkTile, has_next: bool) -> None:
    """A vector core's side of `pipeline.run_tile`.

    The cube core fetches the next tile's first panel before it stores a tile, so the widening runs one tile ahead.
    """
    if args.options.scheme.widens:  # noqa: SIM102 (decided at compile time, and the next at run time)
        if has_next:
            widening.widen(args, next_tile, turn + 1)
    if args.options.scheme.is_fused:
        if turn % 2 == 1:
            swiglu.activate(args, tile, turn)
    elif args.options.vectors_finish:
        finishing.finish_tile(args, tile, turn)
