"""The tilings that users have without a tuner."""

from dataclasses import replace

from ascmm.arithmetic import ceil_div, round_up
from ascmm.hardware import FRACTAL_ROWS, Target, even_edge
from ascmm.operations.base import Baseline
from ascmm.problems import Problem


def hand_rule(problem: Problem, target: Target) -> Baseline:
    """The fixed dispatch rule of PyAsc's linear example. For a variant, CATLASS's tiling stands in."""
    if problem.variants:
        family = "w4a8" if problem.scheme.widens else "w8a8" if problem.scaled_by_vectors else "direct"
        return problem, {"family": family, **catlass_knobs(problem)}
    m, n, k, cores = problem.m, problem.n, problem.k, target.cores

    def tiles(rows: int, columns: int) -> int:
        return ceil_div(m, rows) * ceil_div(n, columns)

    short = m % 16 == 0 and n % 16 == 0 and k % 512 == 0 and 2 * tiles(128, 128) <= cores
    many_tiles = tiles(128, 128) > 2 * cores
    if short and k == 1024:
        return _matmul_api(problem, "norm", base=(64, 64, 128))
    if k in (512, 1024) and many_tiles and n <= 512 and 2 * tiles(1024, 128) >= cores:
        return _matmul_api(problem, "mdl", (128, 128, 128), (1024, 128), k_reorder=int(k == 512))
    if short:
        # The example widens the tile to 128 where there are enough tiles, which overflows L0B.
        sizes = {"tile_m": min(m, 64), "tile_n": min(n, 64), "tile_k": 512, "base_k": 512}
        plain = {"l1_stages": 1, "l0_stages": 1, "l0c_stages": 1, "unit_flag": 0, "stagger": 0}
        return problem, {"family": "direct", "swizzle": ceil_div(m, 64), **sizes, **plain}

    rows = 64 if 2 * tiles(128, 128) <= cores else 128
    columns = 64 if 2 * tiles(rows, 128) <= cores else 128
    parts_n = min(ceil_div(n, 128), 4 if n <= 512 else 2, cores)
    grouped = even_edge(m, ceil_div(cores, parts_n)), even_edge(n, parts_n)
    return _matmul_api(problem, "norm", (rows, columns, 128), grouped if many_tiles else (0, 0))


def cann_default(problem: Problem, target: Target) -> Baseline:
    """The tiling from which CANN's MatMulV3 starts: one base block a region, half of L1 an operand.

    Its K reordering is on, so that its cores start at different panels, as ours may.
    """
    base = 128, 256, 128 // problem.element_bytes
    return _matmul_api(problem, "mdl", base, unit_flag=1, k_reorder=1)


def catlass_knobs(problem: Problem) -> dict[str, int]:
    """The tiling of CATLASS's examples, as knobs of the cube pipeline."""
    size = problem.element_bytes
    sizes = {"tile_m": 128, "tile_n": 256, "tile_k": 512 // size, "base_k": 128 // size}
    return sizes | {"l1_stages": 2, "l0_stages": 2, "l0c_stages": 1, "unit_flag": 1, "swizzle": 3, "stagger": 0}


def _matmul_api(
    problem: Problem, family: str, base: tuple[int, int, int], region: tuple[int, int] = (0, 0), **knobs: int
) -> Baseline:
    if problem.dtype == "bf16":  # PyAsc cannot compile this; fp16 moves and multiplies as many bytes
        problem = replace(problem, dtype="fp16", out_dtype=problem.out_dtype.replace("bf16", "fp16"))
    height, width = round_up(problem.m, FRACTAL_ROWS), round_up(problem.n, problem.column_unit)
    knobs |= {
        "base_m": min(base[0], height),
        "base_n": min(base[1], width),
        "base_k": min(base[2], round_up(problem.k, problem.depth_unit)),
        "region_m": min(region[0], height),
        "region_n": min(region[1], width),
    }
    return problem, {"family": family, **knobs}
