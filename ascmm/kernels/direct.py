"""The kernel of the family `direct`: the cube pipeline alone, for a plain, a grouped and a batched matmul."""

from math import prod

import asc
from asc import ConstExpr, GlobalAddress
from asc.runtime.config import KernelType

from ascmm.hardware import Target
from ascmm.kernels import panels, pipeline, schedulers
from ascmm.kernels.arguments import Args, CompileOptions, global_tensors
from ascmm.operations import MATMUL
from ascmm.problems import Problem
from ascmm.records import Config
from ascmm.runtime import Launch, Pointer
from ascmm.search_spaces.direct import keeping


def plan(problem: Problem, target: Target, config: Config) -> Launch:
    """A caller may replace the arguments `cumulative`, and a batch's strides and pitches."""
    m, n, k, weight = problem.m, problem.n, problem.k, MATMUL.tensors(problem)[1].shape[problem.is_stack :]
    scheduler = schedulers.group_scheduler if problem.groups > 1 else schedulers.block_scheduler
    steps = {"scheduler": scheduler, "copy_weight": panels.copy_weight, "write_tile": pipeline.write_to_y}
    options = CompileOptions.of(problem, config, **steps)
    arguments = pointers(problem, scale="int32", counts="int64") | {"options": options}
    arguments |= {"m": m, "n": n, "k": k, "groups": problem.groups, "batch": problem.batch, "cumulative": 0}
    arguments |= {"x_pitch": m if options.x_layout == "km" else k, "x_batch_stride": m * k}
    arguments |= {"weight_pitch": weight[1], "weight_batch_stride": prod(weight)}
    arguments |= keeping(problem, target, config)
    arguments |= {name: value for name, value in config.items() if name in Args._fields}
    return Launch(ascmm_direct, config["blocks"], arguments, bypassing_l2=("weight",) * config["bypass_l2"])


def pointers(problem: Problem, **more: str) -> dict[str, object]:
    """The pointers that every matmul kernel takes, and those to `more` tensors, with their types."""
    types = {"x": problem.dtype, "weight": problem.dtype, "y": problem.out_dtype, "bias": problem.bias_dtype, **more}
    return {f"{name}_pointer": Pointer(name, dtype) for name, dtype in types.items()}


@asc.jit(kernel_type=KernelType.AIC_ONLY, insert_sync=False)
def ascmm_direct(
    x_pointer: GlobalAddress, weight_pointer: GlobalAddress, y_pointer: GlobalAddress, bias_pointer: GlobalAddress,
    scale_pointer: GlobalAddress, counts_pointer: GlobalAddress,
    m: int, n: int, k: int, x_pitch: int, weight_pitch: int, weight_batch_stride: int, groups: int, cumulative: int,
    tile_m: int, tile_n: int, tile_k: int, base_k: int, l1_stages: int, l0_stages: int, l0c_stages: int,
    swizzle: int, stagger: int, x_slots: int, row_trim: int, column_trim: int, wide_tiles: int,
    x_tile_k: int, batch: int, x_batch_stride: int, options: ConstExpr,
) -> None:  # fmt: skip
    gm = global_tensors(x_pointer, weight_pointer, y_pointer, bias_pointer, scale_pointer, counts_pointer)
    args = Args(
        options, gm, m, n, k, x_pitch, weight_pitch, weight_batch_stride, groups, cumulative,
        tile_m, tile_n, tile_k, base_k, l1_stages, l0_stages, l0c_stages,
        swizzle, stagger, x_slots, row_trim, column_trim, wide_tiles, x_tile_k, batch, x_batch_stride,
    )  # fmt: skip
    pipeline.run(args)
