"""`norm` and `mdl`: CANN's Matmul API, run over the regions of the output that fall to each core."""

from dataclasses import dataclass
from typing import Any

import asc
from asc.runtime.config import KernelType

from ascmm.hardware import Target
from ascmm.kernels.cube import LARGEST_STRIDE, Form, ceil_div, global_tensor, least
from ascmm.records import Config, Problem
from ascmm.runtime import Launch, Pointer
from ascmm.runtime.frontend import ASC_DTYPES
from ascmm.search_spaces.sizes import SUM_BYTES, column_vector_bytes


@dataclass(frozen=True)
class ApiOptions:
    """What the API takes as C++ template arguments. Each new value costs a compile."""

    form: Form
    mdl: bool
    unit_flag: bool
    k_reorder: bool
    long_rows: bool
    static_sizes: tuple[int, ...]  # base M, N and K, then the region's; empty for a run-time tiling

    @property
    def static(self) -> bool:
        return bool(self.static_sizes)


def plan(problem: Problem, target: Target, config: Config) -> Launch:
    tiling = fill_tiling(problem, config)
    sizes = ("base_m", "base_n", "base_k", "single_core_m", "single_core_n", "single_core_k")
    template = ApiOptions(
        Form(problem.dtype, problem.out_dtype, problem.layout, problem.bias),
        mdl=config.family == "mdl",
        unit_flag=bool(config["unit_flag"]),
        k_reorder=bool(config.get("k_reorder")),
        long_rows=max(problem.k, problem.n if problem.layout == "kn" else 0) > LARGEST_STRIDE,
        static_sizes=tuple(getattr(tiling, name) for name in sizes) if config["static"] else (),
    )
    arguments = {
        "x_pointer": Pointer("x", problem.dtype),
        "weight_pointer": Pointer("weight", problem.dtype),
        "bias_pointer": Pointer("bias", problem.bias_dtype),
        "scale_pointer": Pointer("scale", "uint64"),
        "y_pointer": Pointer("y", problem.out_dtype),
        "tiling": tiling,
        "template": template,
    }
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


def new_matmul(template: ApiOptions) -> Any:
    def in_gm(dtype: str, packed: bool = False, transposed: bool = False) -> Any:
        layout = asc.CubeFormat.NZ if packed else asc.CubeFormat.ND
        return asc.adv.MatmulType(asc.TPosition.GM, layout, ASC_DTYPES[dtype], transposed)

    form = template.form
    sizes = ("basic_m", "basic_n", "basic_k", "single_core_m", "single_core_n", "single_core_k")
    # Built here because PyAsc's `get_mm_config` and `get_mdl_config` give NORM whatever they are asked for.
    config = asc.adv.MatmulConfig(
        do_norm=not template.mdl,
        do_multi_data_load=template.mdl,
        en_unit_flag=template.unit_flag,
        enable_kdim_reorder_load=template.k_reorder,
        intrinsics_check=template.long_rows,
        **dict(zip(sizes, template.static_sizes, strict=False)),
    )
    return asc.adv.Matmul(
        a=in_gm(form.dtype),
        b=in_gm(form.dtype, packed=form.layout == "nz", transposed=form.layout != "kn"),
        c=in_gm(form.out_dtype),
        bias=in_gm("int32" if form.dtype == "int8" else form.dtype),
        matmul_config=config,
    )


def column_stride(k: Any, form: Form) -> Any:
    """The weight's elements from one output column to the next."""
    return {"nk": k, "kn": 1, "nz": form.group}[form.layout]


@asc.jit(kernel_type=KernelType.AIC_ONLY, matmul_cube_only=True)
def ascmm_matmul_api(
    x_pointer: asc.GlobalAddress,
    weight_pointer: asc.GlobalAddress,
    bias_pointer: asc.GlobalAddress,
    scale_pointer: asc.GlobalAddress,
    y_pointer: asc.GlobalAddress,
    tiling: asc.adv.TCubeTiling,
    template: asc.ConstExpr,
) -> None:
    x, weight, y = global_tensor(x_pointer), global_tensor(weight_pointer), global_tensor(y_pointer)
    bias, scale = global_tensor(bias_pointer), global_tensor(scale_pointer)
    m, n, k, region_m, region_n = tiling.m, tiling.n, tiling.k_a, tiling.single_core_m, tiling.single_core_n
    pipe, matmul = asc.TPipe(), new_matmul(template)
    # A cube-only kernel never touches the workspace, so any pointer serves.
    if template.static:
        asc.adv.register_matmul(pipe, y_pointer, matmul)
        matmul.set_org_shape(m, n, k)
    else:
        asc.adv.register_matmul(pipe, y_pointer, matmul, tiling)

    down = ceil_div(m, region_m)
    for region in range(asc.get_block_idx(), down * ceil_div(n, region_n), asc.get_block_num()):
        row, column = region % down * region_m, region // down * region_n
        matmul.set_tail(least(region_m, m - row), least(region_n, n - column), k)
        matmul.set_tensor_a(x[row * k], False)
        matmul.set_tensor_b(weight[column * column_stride(k, template.form)], template.form.layout != "kn")
        if template.form.bias:
            matmul.set_bias(bias[column])
        if template.form.scaled:
            matmul.set_quant_vector(scale[column])
        matmul.iterate_all(y[row * n + column])
    matmul.end()
