"""A closed-form estimate of a tiling's time. It orders the search, and ranks borrowed configs in a lookup."""

from ascmm.hardware import SHIPPED_PROFILE, Profile, chip
from ascmm.records import DTYPE_BYTES, Problem, Target
from ascmm.search_spaces import rates
from ascmm.search_spaces.arithmetic import Number, ceil_div, least, most, where
from ascmm.search_spaces.description import Schedule


def estimate_us(
    problem: Problem, target: Target, plan: Schedule, profile: Profile = SHIPPED_PROFILE
) -> Number:
    facts, size = chip(target.soc), problem.element_bytes
    rows, columns = least(plan.tile_m, problem.m), least(plan.tile_n, problem.n)
    region_m, region_n = (
        least(most(plan.region_m, rows), problem.m),
        least(most(plan.region_n, columns), problem.n),
    )
    regions = ceil_div(problem.m, region_m) * ceil_div(problem.n, region_n) * plan.split_k
    tiles = ceil_div(regions, plan.blocks) * ceil_div(region_m, rows) * ceil_div(region_n, columns)
    depth = problem.k / plan.split_k
    rows16, columns16 = ceil_div(rows, 16) * 16, ceil_div(columns, 16) * 16

    cube = rows16 * columns16 * depth / facts.macs_per_cycle(size) + 10 * depth / plan.base_k
    mte1 = depth * size * (rows16 / facts.l0a_bytes_per_cycle + columns16 / facts.l0b_bytes_per_cycle)
    copied = depth * size * (rows / plan.x_reuse + columns / plan.weight_reuse)
    mte2 = copied / 90 + 2 * profile.load_cycles * depth / plan.tile_k
    hbm = problem.least_traffic_bytes * facts.clock_mhz / (facts.hbm_gb_s * 1e3 * profile.hbm_efficiency)
    mte2 = most(mte2, hbm / tiles)
    store = rows * columns * DTYPE_BYTES[problem.out_dtype] / profile.store_bytes_per_cycle
    compute = where(plan.l0_stages > 1, most(cube, mte1), cube + mte1)
    compute = where(plan.l0c_stages > 1, most(compute, store), compute + store)
    tile = where(plan.l1_stages > 1, most(compute, mte2), compute + mte2)
    fill = least(compute, mte2) * least(1, plan.tile_k / depth) + store
    launches = 1 + 2 * (plan.split_k > 1) + plan.matmul_api
    return launches * profile.launch_us + (tiles * tile + fill) / facts.clock_mhz


def accumulation_us(problem: Problem, target: Target, profile: Profile) -> float:
    """Clearing the buffer that a kernel adds into, and casting it to the output: a launch each, and their traffic."""
    sum_bytes, out_bytes = problem.m * problem.n * 4, problem.m * problem.n * DTYPE_BYTES[problem.out_dtype]
    passes = [sum_bytes] if problem.out_dtype == problem.sum_dtype else [sum_bytes, sum_bytes + out_bytes]
    bytes_per_us = profile.l2_write_bytes_per_cycle * chip(target.soc).clock_mhz
    return sum(rates.launch_us(profile, target.cores) + size / bytes_per_us for size in passes)
