"""`norm` and `mdl`: CANN's Matmul API, run over the regions of the output that fall to each core."""

from typing import Any

import asc
from asc import ConstExpr, GlobalAddress
from asc.runtime.config import KernelType

from ascmm.hardware import Target
from ascmm.kernels.arguments import CompileOptions, ceil_div, global_tensors, least
from ascmm.kernels.cube import LARGEST_STRIDE
from ascmm.kernels.direct import pointers
from ascmm.problems import Problem
from ascmm.records import Config
from ascmm.runtime import Launch
from ascmm.runtime.frontend import ASC_DTYPES
from ascmm.search_spaces.sizes import SUM_BYTES, column_vector_bytes


def plan(problem: Problem, target: Target, config: Config) -> Launch:
    tiling, mdl = fill_tiling(problem, config), config.family == "mdl"
    # The API takes these as C++ template arguments, so each new value costs a compile.
    template = {
        "do_norm": not mdl,
        "do_multi_data_load": mdl,
        "en_unit_flag": bool(config["unit_flag"]),
        "enable_kdim_reorder_load": bool(config.get("k_reorder")),
        "intrinsics_check": max(problem.k, problem.n if problem.layout == "kn" else 0) > LARGEST_STRIDE,
    }
    for axis in "mnk" if config["static"] else "":
        region = f"single_core_{axis}"
        template |= {f"basic_{axis}": config[f"base_{axis}"], region: getattr(tiling, region)}
    arguments = pointers(problem, scale="uint64") | {"tiling": tiling, "options": CompileOptions.of(problem, config)}
    arguments |= {"template": tuple(template.items()), "static": bool(config["static"])}
    return Launch(ascmm_matmul_api, config["blocks"], arguments)


def fill_tiling(problem: Problem, config: Config) -> Any:
    rows, columns = config["base_m"], config["base_n"]
    panel_rows = config["depth_a1"] * rows + config["depth_b1"] * columns
    same_name = ("base_m", "base_n", "base_k", "step_m", "step_n", "depth_a1", "depth_b1", "iterate_order")
    return asc.adv.TCubeTiling(
        **{name: config[name] for name in same_name},
        used_core_num=config["blocks"],
        m=problem.m,
        n=problem.n,
        k_a=problem.k,
        k_b=problem.k,
        single_core_m=min(config["region_m"], problem.m),
        single_core_n=min(config["region_n"], problem.n),
        single_core_k=problem.k,
        step_k_a=config.get("step_k_a", 1),
        step_k_b=config.get("step_k_b", 1),
        db_l0a=config["l0_stages"],
        db_l0b=config["l0_stages"],
        db_l0c=config["l0c_stages"],
        is_bias=int(problem.bias),
        share_l1_size=panel_rows * config["base_k"] * problem.element_bytes + columns * column_vector_bytes(problem),
        share_l0c_size=rows * columns * SUM_BYTES * config["l0c_stages"],
    )


def new_matmul(options: CompileOptions, template: Any) -> Any:
    def in_gm(dtype: str, packed: bool = False, transposed: bool = False) -> Any:
        layout = asc.CubeFormat.NZ if packed else asc.CubeFormat.ND
        return asc.adv.MatmulType(asc.TPosition.GM, layout, ASC_DTYPES[dtype], transposed)

    return asc.adv.Matmul(
        a=in_gm(options.scheme.x),
        b=in_gm(options.scheme.x, packed=options.layout == "nz", transposed=options.layout != "kn"),
        c=in_gm(options.out_dtype),
        bias=in_gm(options.scheme.bias),
        # PyAsc's `get_mm_config` and `get_mdl_config` give NORM whatever they are asked for.
        matmul_config=asc.adv.MatmulConfig(**dict(template)),
    )


def column_stride(k: Any, options: CompileOptions) -> Any:
    """The weight's elements from one output column to the next."""
    return {"nk": k, "kn": 1, "nz": options.c0}[options.layout]


@asc.jit(kernel_type=KernelType.AIC_ONLY, matmul_cube_only=True)
def ascmm_matmul_api(
    x_pointer: GlobalAddress, weight_pointer: GlobalAddress, y_pointer: GlobalAddress, bias_pointer: GlobalAddress,
    scale_pointer: GlobalAddress, tiling: asc.adv.TCubeTiling,
    options: ConstExpr, template: ConstExpr, static: ConstExpr,
) -> None:  # fmt: skip
    gm = global_tensors(x_pointer, weight_pointer, y_pointer, bias_pointer, scale_pointer)
    m, n, k, region_m, region_n = tiling.m, tiling.n, tiling.k_a, tiling.single_core_m, tiling.single_core_n
    pipe, matmul = asc.TPipe(), new_matmul(options, template)
    # A cube-only kernel never touches the workspace, so any pointer serves.
    if static:
        asc.adv.register_matmul(pipe, y_pointer, matmul)
        matmul.set_org_shape(m, n, k)
    else:
        asc.adv.register_matmul(pipe, y_pointer, matmul, tiling)

    down = ceil_div(m, region_m)
    for region in range(asc.get_block_idx(), down * ceil_div(n, region_n), asc.get_block_num()):
        row, column = region % down * region_m, region // down * region_n
        matmul.set_tail(least(region_m, m - row), least(region_n, n - column), k)
        matmul.set_tensor_a(gm.x[row * k], False)
        matmul.set_tensor_b(gm.weight[column * column_stride(k, options)], options.layout != "kn")
        if options.bias:
            matmul.set_bias(gm.bias[column])
        if options.fixpipe_scales:
            matmul.set_quant_vector(gm.scale[column])
        matmul.iterate_all(gm.y[row * n + column])
    matmul.end()
