"""The kernels of the family `direct`: the cube pipeline alone, for a plain, a grouped and a batched matmul."""

from math import prod
from typing import Any

import asc
from asc import ConstExpr
from asc.runtime.config import KernelType

from ascmm.hardware import Target
from ascmm.kernels import pipeline
from ascmm.kernels.buffers import DeepTiling, make_tiling
from ascmm.kernels.cube import ceil_div, global_tensor, least
from ascmm.kernels.pipeline import Pipeline
from ascmm.kernels.walks import BatchTiling, BatchWalk, GroupTiling, GroupWalk, PlainWalk
from ascmm.operations import MATMUL
from ascmm.records import Config, Problem
from ascmm.runtime import Launch, Pointer
from ascmm.runtime.frontend import derive


def plan(problem: Problem, target: Target, config: Config) -> Launch:
    knobs, atomic = config.knobs, config["split_k"] > 1
    deep_x = "x_tile_k" in knobs
    out_dtype = problem.sum_dtype if atomic else problem.out_dtype
    kernel, walk, walk_arguments = _choose_kernel(problem, deep_x)
    # A single row lies the same way in both layouts, unless it has a pitch.
    x_layout = "mk" if problem.m == problem.batch == 1 else problem.x_layout
    unit_flag = bool(knobs.pop("unit_flag"))
    arguments = {
        "x_pointer": Pointer("x", problem.dtype),
        "weight_pointer": Pointer("weight", problem.dtype),
        "bias_pointer": Pointer("bias", problem.bias_dtype),
        "scale_pointer": Pointer("scale", "int32"),  # as pairs, since the converting copy has no 64-bit form
        "y_pointer": Pointer("y", out_dtype),
        "m": problem.m,
        "n": problem.n,
        "k": problem.k,
        "form": Pipeline(
            problem.dtype, out_dtype, problem.layout, problem.bias, atomic, unit_flag, x_layout, deep_x, walk
        ),
    }
    blocks = knobs.pop("blocks")
    return Launch(kernel, blocks, arguments | knobs | walk_arguments, accumulates=atomic)


def _choose_kernel(problem: Problem, deep_x: bool) -> tuple[Any, PlainWalk, dict[str, Any]]:
    """The kernel, its walk, and the arguments of that. A caller may replace `cumulative`, the strides and pitches."""
    if problem.groups > 1:
        arguments = {"counts_pointer": Pointer("counts", "int64"), "groups": problem.groups, "cumulative": 0}
        return ascmm_grouped, GroupWalk(), arguments
    if problem.batch > 1:
        arguments = {"batch": problem.batch}
        for name, shape, *_ in MATMUL.tensors(problem)[:2]:
            arguments |= {f"{name}_batch_stride": prod(shape[1:]), f"{name}_pitch": shape[2]}
        return ascmm_batched, BatchWalk(), arguments
    return ascmm_deep_x if deep_x else ascmm_direct, PlainWalk(), {}


@asc.jit(kernel_type=KernelType.AIC_ONLY, insert_sync=False)
def ascmm_direct(
    x_pointer: asc.GlobalAddress, weight_pointer: asc.GlobalAddress, bias_pointer: asc.GlobalAddress,
    scale_pointer: asc.GlobalAddress, y_pointer: asc.GlobalAddress, m: int, n: int, k: int,
    tile_m: int, tile_n: int, tile_k: int, base_k: int, l1_stages: int, l0_stages: int, l0c_stages: int,
    swizzle: int, split_k: int, stagger: int, keep_x: int, form: ConstExpr,
) -> None:  # fmt: skip
    band = least(swizzle, ceil_div(m, tile_m))
    tiling = make_tiling(
        m, n, k, tile_m, tile_n, tile_k, base_k, l1_stages, l0_stages, l0c_stages, band, split_k, stagger, keep_x
    )
    x, weight, y = global_tensor(x_pointer), global_tensor(weight_pointer), global_tensor(y_pointer)
    bias, scale = global_tensor(bias_pointer), global_tensor(scale_pointer)
    pipeline.start(tiling, form)
    pipeline.run_tiles(tiling, x, weight, bias, scale, y, form)
    pipeline.finish(tiling, form)


@asc.jit(kernel_type=KernelType.AIC_ONLY, insert_sync=False)
def ascmm_deep_x(
    x_pointer: asc.GlobalAddress, weight_pointer: asc.GlobalAddress, bias_pointer: asc.GlobalAddress,
    scale_pointer: asc.GlobalAddress, y_pointer: asc.GlobalAddress, m: int, n: int, k: int,
    tile_m: int, tile_n: int, tile_k: int, x_tile_k: int, base_k: int, l1_stages: int, l0_stages: int, l0c_stages: int,
    swizzle: int, stagger: int, form: ConstExpr,
) -> None:  # fmt: skip
    band = least(swizzle, ceil_div(m, tile_m))
    plain = make_tiling(m, n, k, tile_m, tile_n, tile_k, base_k, l1_stages, l0_stages, l0c_stages, band, 1, stagger, 0)
    tiling = derive(DeepTiling, plain, x_tile_k=x_tile_k)
    x, weight, y = global_tensor(x_pointer), global_tensor(weight_pointer), global_tensor(y_pointer)
    bias, scale = global_tensor(bias_pointer), global_tensor(scale_pointer)
    pipeline.start(tiling, form)
    pipeline.run_tiles(tiling, x, weight, bias, scale, y, form)
    pipeline.finish(tiling, form)


@asc.jit(kernel_type=KernelType.AIC_ONLY, insert_sync=False)
def ascmm_grouped(
    x_pointer: asc.GlobalAddress, weight_pointer: asc.GlobalAddress, bias_pointer: asc.GlobalAddress,
    scale_pointer: asc.GlobalAddress, y_pointer: asc.GlobalAddress, counts_pointer: asc.GlobalAddress,
    m: int, n: int, k: int, groups: int, cumulative: int,
    tile_m: int, tile_n: int, tile_k: int, base_k: int, l1_stages: int, l0_stages: int, l0c_stages: int,
    swizzle: int, stagger: int, form: ConstExpr,
) -> None:  # fmt: skip
    band = least(swizzle, ceil_div(m, tile_m))
    plain = make_tiling(m, n, k, tile_m, tile_n, tile_k, base_k, l1_stages, l0_stages, l0c_stages, band, 1, stagger, 0)
    tiling = derive(GroupTiling, plain, groups=groups, cumulative=cumulative)
    x, weight, y = global_tensor(x_pointer), global_tensor(weight_pointer), global_tensor(y_pointer)
    bias, scale = global_tensor(bias_pointer), global_tensor(scale_pointer)
    pipeline.start(tiling, form)
    pipeline.run_groups(tiling, x, weight, bias, scale, y, global_tensor(counts_pointer), form)
    pipeline.finish(tiling, form)


@asc.jit(kernel_type=KernelType.AIC_ONLY, insert_sync=False)
def ascmm_batched(
    x_pointer: asc.GlobalAddress, weight_pointer: asc.GlobalAddress, y_pointer: asc.GlobalAddress,
    m: int, n: int, k: int, batch: int, x_batch_stride: int, x_pitch: int, weight_batch_stride: int, weight_pitch: int,
    tile_m: int, tile_n: int, tile_k: int, base_k: int, l1_stages: int, l0_stages: int, l0c_stages: int,
    swizzle: int, stagger: int, form: ConstExpr,
) -> None:  # fmt: skip
    band = least(swizzle, ceil_div(m, tile_m))
    plain = make_tiling(m, n, k, tile_m, tile_n, tile_k, base_k, l1_stages, l0_stages, l0c_stages, band, 1, stagger, 0)
    tiling = derive(
        BatchTiling, plain, batch=batch, x_batch_stride=x_batch_stride, x_pitch=x_pitch,
        weight_batch_stride=weight_batch_stride, weight_pitch=weight_pitch,
    )  # fmt: skip
    x, weight, y = global_tensor(x_pointer), global_tensor(weight_pointer), global_tensor(y_pointer)
    pipeline.start(tiling, form)
    pipeline.run_tiles(tiling, x, weight, y, y, y, form)  # it has no bias or scale to read
    pipeline.finish(tiling, form)
