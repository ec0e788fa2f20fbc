"""The kernels of the family `direct`: the cube pipeline alone, for a plain, a grouped and a batched matmul."""

from dataclasses import replace
from math import prod
from typing import Any

import asc
from asc import ConstExpr, GlobalAddress
from asc.runtime.config import KernelType

from ascmm.hardware import Target
from ascmm.kernels import panels, pipeline, schedulers
from ascmm.kernels.arguments import CompileOptions, Tiling, global_tensors
from ascmm.operations import MATMUL
from ascmm.problems import Problem
from ascmm.records import Config
from ascmm.runtime import Launch, Pointer
from ascmm.search_spaces.direct import trims, x_slots


def plan(problem: Problem, target: Target, config: Config) -> Launch:
    """A caller may replace the arguments `cumulative`, and a batch's strides and pitches."""
    options = replace(compile_options(problem, config), deep_x=config["x_tile_k"] > 0)
    kernel, arguments = ascmm_direct, launch_arguments(problem, target, config, options)
    if problem.groups > 1:
        kernel = ascmm_grouped
    elif problem.batch > 1:
        kernel, arguments["batch"] = ascmm_batched, problem.batch
        for name, shape, *_ in MATMUL.tensors(problem)[:2]:
            arguments |= {f"{name}_batch_stride": prod(shape[1:]), f"{name}_pitch": shape[2]}
    return Launch(kernel, config["blocks"], arguments, bypassing_l2=("weight",) * config["bypass_l2"])


def compile_options(problem: Problem, config: Config) -> CompileOptions:
    stacked = schedulers.GroupScheduler() if problem.groups > 1 else schedulers.BatchScheduler()
    return CompileOptions(
        problem.scheme,
        problem.out_dtype,
        problem.layout,
        problem.bias,
        problem.token_scale,
        # A single row lies the same way in both layouts, unless it has a pitch.
        x_layout="mk" if problem.m == problem.batch == 1 else problem.x_layout,
        unit_flag=bool(config["unit_flag"]),
        scheduler=stacked if problem.is_stack else schedulers.BlockScheduler(),
        copy_weight=panels.copy_weight,
        write_tile=pipeline.write_to_y,
    )


def launch_arguments(problem: Problem, target: Target, config: Config, options: CompileOptions) -> dict[str, Any]:
    """Those of any kernel on the cube pipeline."""
    types = {"x": problem.dtype, "weight": problem.dtype, "y": options.out_dtype, "bias": problem.bias_dtype}
    arguments: dict[str, Any] = pointers(**types, scale="int32", counts="int64")
    arguments |= {name: value for name, value in config.items() if name in Tiling._fields}
    sizes = {"m": problem.m, "n": problem.n, "k": problem.k, "groups": problem.groups}
    derived = {"x_slots": x_slots(problem, target, config), **trims(problem, config)._asdict()}
    return arguments | sizes | derived | {"cumulative": 0, "options": options}


def pointers(**types: str) -> dict[str, Pointer]:
    return {f"{name}_pointer": Pointer(name, dtype) for name, dtype in types.items()}


@asc.jit(kernel_type=KernelType.AIC_ONLY, insert_sync=False)
def ascmm_direct(
    x_pointer: GlobalAddress, weight_pointer: GlobalAddress, y_pointer: GlobalAddress, bias_pointer: GlobalAddress,
    scale_pointer: GlobalAddress, m: int, n: int, k: int,
    tile_m: int, tile_n: int, tile_k: int, base_k: int, l1_stages: int, l0_stages: int, l0c_stages: int,
    swizzle: int, stagger: int, x_slots: int, row_trim: int, column_trim: int, wide_tiles: int, x_tile_k: int,
    options: ConstExpr,
) -> None:  # fmt: skip
    tiling = Tiling(
        m, n, k, tile_m, tile_n, tile_k, base_k, l1_stages, l0_stages, l0c_stages, swizzle, stagger,
        x_slots=x_slots, row_trim=row_trim, column_trim=column_trim, wide_tiles=wide_tiles, x_tile_k=x_tile_k,
    )  # fmt: skip
    pipeline.run(tiling, global_tensors(x_pointer, weight_pointer, y_pointer, bias_pointer, scale_pointer), options)


@asc.jit(kernel_type=KernelType.AIC_ONLY, insert_sync=False)
def ascmm_grouped(
    x_pointer: GlobalAddress, weight_pointer: GlobalAddress, y_pointer: GlobalAddress, bias_pointer: GlobalAddress,
    scale_pointer: GlobalAddress, counts_pointer: GlobalAddress, m: int, n: int, k: int,
    tile_m: int, tile_n: int, tile_k: int, base_k: int, l1_stages: int, l0_stages: int, l0c_stages: int,
    swizzle: int, stagger: int, groups: int, cumulative: int, options: ConstExpr,
) -> None:  # fmt: skip
    tiling = Tiling(
        m, n, k, tile_m, tile_n, tile_k, base_k, l1_stages, l0_stages, l0c_stages, swizzle, stagger,
        groups=groups, cumulative=cumulative,
    )  # fmt: skip
    gm = global_tensors(x_pointer, weight_pointer, y_pointer, bias_pointer, scale_pointer, counts_pointer)
    pipeline.run(tiling, gm, options)


@asc.jit(kernel_type=KernelType.AIC_ONLY, insert_sync=False)
def ascmm_batched(
    x_pointer: GlobalAddress, weight_pointer: GlobalAddress, y_pointer: GlobalAddress, m: int, n: int, k: int,
    tile_m: int, tile_n: int, tile_k: int, base_k: int, l1_stages: int, l0_stages: int, l0c_stages: int,
    swizzle: int, stagger: int, batch: int, x_batch_stride: int, x_pitch: int, weight_batch_stride: int,
    weight_pitch: int, options: ConstExpr,
) -> None:  # fmt: skip
    tiling = Tiling(
        m, n, k, tile_m, tile_n, tile_k, base_k, l1_stages, l0_stages, l0c_stages, swizzle, stagger,
        batch=batch, x_batch_stride=x_batch_stride, x_pitch=x_pitch, weight_batch_stride=weight_batch_stride,
        weight_pitch=weight_pitch,
    )  # fmt: skip
    pipeline.run(tiling, global_tensors(x_pointer, weight_pointer, y_pointer), options)
