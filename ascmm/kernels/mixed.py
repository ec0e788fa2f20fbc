"""The kernels of the families `w8a8` and `w4a8`: the cube pipeline, with vector cores before it or after it."""

from dataclasses import dataclass
from typing import Any

import asc
from asc import ConstExpr, GlobalTensor
from asc.runtime.config import KernelType

from ascmm.hardware import Target
from ascmm.kernels import dequantising, panels, pipeline, rings, walks, widening
from ascmm.kernels.buffers import make_tiling
from ascmm.kernels.cube import ceil_div, global_tensor, least
from ascmm.kernels.pipeline import Pipeline
from ascmm.kernels.rings import SUM_RING, RingTiling
from ascmm.operations import TensorSpec
from ascmm.records import Config, Problem
from ascmm.runtime import Launch, Pointer
from ascmm.runtime.frontend import derive, extension
from ascmm.search_spaces import pieces

GroupRingTiling: Any = extension(RingTiling, "GroupRingTiling", "groups", "cumulative")


@dataclass(frozen=True)
class Mixed(Pipeline):
    """`out_dtype` is what the cube core stores, and `result_dtype` what the kernel gives."""

    result_dtype: str = "bf16"
    token_scale: bool = False
    widens: bool = False

    @property
    def dequantises(self) -> bool:
        return self.out_dtype == "int32"


def plan(problem: Problem, target: Target, config: Config) -> Launch:
    knobs = {"weight_stages": 0, "weight_piece": 0} | config.knobs
    dequantises, widens, grouped = problem.scaled_by_vectors, problem.weight_dtype == "int4", problem.groups > 1
    form = Mixed(
        dtype="int8",
        out_dtype="int32" if dequantises else problem.out_dtype,
        layout=problem.layout,
        bias=problem.bias,
        unit_flag=bool(knobs.pop("unit_flag")),
        x_layout="mk" if problem.m == 1 else problem.x_layout,  # a single row lies the same way in both
        walk=walks.GroupWalk() if grouped else walks.PlainWalk(),
        copy_weight=widening.read_from_ring if widens else panels.copy_weight,
        write_tile=dequantising.write_to_ring if dequantises else pipeline.write_to_y,
        result_dtype=problem.out_dtype,
        token_scale=problem.token_scale,
        widens=widens,
    )
    types = {"x": "int8", "weight": "int8", "bias": "int32", "token_scale": "fp32", "y": problem.out_dtype}
    types |= {"scale": "int8" if dequantises else "int32", "sum_ring": "int32", "weight_ring": "int8"}
    arguments: dict[str, Any] = {f"{name}_pointer": Pointer(name, dtype) for name, dtype in types.items()}
    arguments |= {"m": problem.m, "n": problem.n, "k": problem.k, "scale_type": 0, "form": form}
    if grouped:
        arguments |= {"counts_pointer": Pointer("counts", "int64"), "groups": problem.groups, "cumulative": 0}
    kernel, blocks = ascmm_mixed_grouped if grouped else ascmm_mixed, knobs.pop("blocks")
    return Launch(kernel, blocks, arguments | knobs, workspaces=_rings(form, config))


def _rings(form: Mixed, config: Config) -> tuple[TensorSpec, ...]:
    rows, columns, depth, blocks = (config[name] for name in ("tile_m", "tile_n", "tile_k", "blocks"))
    found = []
    if form.dequantises:
        shape = blocks, config["sum_stages"], rows, pieces.sum_pitch(columns)
        found.append(TensorSpec("sum_ring", shape, "int32", "workspace"))
    if form.widens:
        lines, length = (columns, depth) if form.weight_along_k else (depth, columns)
        shape = blocks, config["weight_stages"], lines, pieces.weight_pitch(length)
        found.append(TensorSpec("weight_ring", shape, "int8", "workspace"))
    return tuple(found)


@asc.jit(kernel_type=KernelType.MIX_AIC_1_2, insert_sync=False, auto_sync=False)
def ascmm_mixed(
    x_pointer: asc.GlobalAddress, weight_pointer: asc.GlobalAddress, bias_pointer: asc.GlobalAddress,
    scale_pointer: asc.GlobalAddress, token_scale_pointer: asc.GlobalAddress, y_pointer: asc.GlobalAddress,
    sum_ring_pointer: asc.GlobalAddress, weight_ring_pointer: asc.GlobalAddress, m: int, n: int, k: int, scale_type: int,
    tile_m: int, tile_n: int, tile_k: int, base_k: int, l1_stages: int, l0_stages: int, l0c_stages: int,
    swizzle: int, stagger: int, keep_x: int, sum_stages: int, sum_piece: int, weight_stages: int, weight_piece: int,
    form: ConstExpr,
) -> None:  # fmt: skip
    band = least(swizzle, ceil_div(m, tile_m))
    plain = make_tiling(
        m, n, k, tile_m, tile_n, tile_k, base_k, l1_stages, l0_stages, l0c_stages, band, 1, stagger, keep_x
    )
    tiling = derive(
        RingTiling, plain, sum_stages=sum_stages, sum_piece=sum_piece, weight_stages=weight_stages,
        weight_piece=weight_piece, scale_type=scale_type,
    )  # fmt: skip
    x, weight, y = global_tensor(x_pointer), global_tensor(weight_pointer), global_tensor(y_pointer)
    bias, scale, token_scale = (
        global_tensor(bias_pointer),
        global_tensor(scale_pointer),
        global_tensor(token_scale_pointer),
    )
    sum_ring, weight_ring = global_tensor(sum_ring_pointer), global_tensor(weight_ring_pointer)
    if asc.ascend_is_aic():
        pipeline.start(tiling, form)
        pipeline.run_tiles(
            tiling,
            x,
            _either(form.widens, weight_ring, weight),
            bias,
            scale,
            _either(form.dequantises, sum_ring, y),
            form,
        )
        finish_cube(tiling, form)
    else:
        start_vector(tiling, form)
        serve_tiles(tiling, weight, scale, token_scale, y, sum_ring, weight_ring, form)
        finish_vector(tiling, form)


@asc.jit(kernel_type=KernelType.MIX_AIC_1_2, insert_sync=False, auto_sync=False)
def ascmm_mixed_grouped(
    x_pointer: asc.GlobalAddress, weight_pointer: asc.GlobalAddress, bias_pointer: asc.GlobalAddress,
    scale_pointer: asc.GlobalAddress, token_scale_pointer: asc.GlobalAddress, y_pointer: asc.GlobalAddress,
    sum_ring_pointer: asc.GlobalAddress, counts_pointer: asc.GlobalAddress,
    m: int, n: int, k: int, scale_type: int, groups: int, cumulative: int,
    tile_m: int, tile_n: int, tile_k: int, base_k: int, l1_stages: int, l0_stages: int, l0c_stages: int,
    swizzle: int, stagger: int, sum_stages: int, sum_piece: int, form: ConstExpr,
) -> None:  # fmt: skip
    band = least(swizzle, ceil_div(m, tile_m))
    plain = make_tiling(m, n, k, tile_m, tile_n, tile_k, base_k, l1_stages, l0_stages, l0c_stages, band, 1, stagger, 0)
    tiling = derive(
        GroupRingTiling, plain, sum_stages=sum_stages, sum_piece=sum_piece, weight_stages=0, weight_piece=0,
        groups=groups, cumulative=cumulative, scale_type=scale_type,
    )  # fmt: skip
    x, weight, y = global_tensor(x_pointer), global_tensor(weight_pointer), global_tensor(y_pointer)
    bias, scale, token_scale = (
        global_tensor(bias_pointer),
        global_tensor(scale_pointer),
        global_tensor(token_scale_pointer),
    )
    sum_ring, counts = global_tensor(sum_ring_pointer), global_tensor(counts_pointer)
    if asc.ascend_is_aic():
        pipeline.start(tiling, form)
        pipeline.run_groups(tiling, x, weight, bias, scale, sum_ring, counts, form)
        finish_cube(tiling, form)
    else:
        start_vector(tiling, form)
        serve_groups(tiling, scale, token_scale, y, sum_ring, counts, form)
        finish_vector(tiling, form)


@asc.jit
def serve_tiles(
    tiling: RingTiling, weight: GlobalTensor, scale: GlobalTensor, token_scale: GlobalTensor, y: GlobalTensor,
    sum_ring: GlobalTensor, weight_ring: GlobalTensor, form: ConstExpr,
) -> None:  # fmt: skip
    """A vector core's side of `pipeline.run_tiles`.

    The cube core fetches the next tile's first panel before it stores a tile, so the widening runs one tile ahead.
    """
    block, blocks, units = rings.vector_block(), asc.get_block_num(), form.walk.count_units(tiling)
    lag = blocks * form.widens
    for unit in range(block, units + lag, blocks):
        if form.widens:  # noqa: SIM102 (this is decided at compile time, and the next at run time)
            if unit < units:
                widening.widen(tiling, walks.locate(tiling, unit, block), weight, weight_ring, unit // blocks, form)
        if form.dequantises:  # noqa: SIM102
            if unit >= lag:
                tile = walks.locate(tiling, unit - lag, block)
                dequantising.dequantise(tiling, tile, sum_ring, scale, token_scale, y, (unit - lag) // blocks, form)
    if form.widens:
        widening.claim_ring(tiling, ceil_div(units - block, blocks))


@asc.jit
def serve_groups(
    tiling: GroupRingTiling, scale: GlobalTensor, token_scale: GlobalTensor, y: GlobalTensor, sum_ring: GlobalTensor,
    counts: GlobalTensor, form: ConstExpr,
) -> None:  # fmt: skip
    """A vector core's side of `pipeline.run_groups`."""
    block, blocks = rings.vector_block(), asc.get_block_num()
    top, turn, first_unit = tiling.m * 0, tiling.n * 0, block + 0
    for group in range(tiling.groups):
        rows = walks.group_rows(tiling, counts, group, top)
        if rows > 0:
            units = walks.count_units(tiling, rows)
            for unit in range(first_unit, units, blocks):
                tile = walks.locate_in_group(tiling, group, top, rows, unit, block)
                dequantising.dequantise(tiling, tile, sum_ring, scale, token_scale, y, turn, form)
                turn = turn + 1
            top, first_unit = top + rows, walks.first_unit_after(first_unit, units, blocks)


@asc.jit
def finish_cube(tiling: RingTiling, form: ConstExpr) -> None:
    """Takes back the stages that `start_vector` marked as empty, so that no flag stays set."""
    for _stage in range(tiling.sum_stages * form.dequantises):
        SUM_RING.claim()
    pipeline.finish(tiling, form)


@asc.jit
def start_vector(tiling: RingTiling, form: ConstExpr) -> None:
    asc.init_soc_state()
    if form.widens:
        widening.open_weight_buffers()
    if form.dequantises:
        dequantising.open_sum_buffers()
        for _stage in range(tiling.sum_stages):
            SUM_RING.open()


@asc.jit
def finish_vector(tiling: RingTiling, form: ConstExpr) -> None:
    if form.dequantises:
        dequantising.claim_sum_buffers()
    if form.widens:
        widening.claim_weight_buffers()
    asc.pipe_barrier(asc.PipeID.PIPE_ALL)


def _either(condition: bool, then: GlobalTensor, otherwise: GlobalTensor) -> GlobalTensor:
    """PyAsc 1.1.1 has no conditional expression of tensors, even on a constant."""
    return then if condition else otherwise
