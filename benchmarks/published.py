"""Turns a row of published timings into simulations of our own kernels. It reads no measured column."""

import re
from collections.abc import Iterator, Mapping

from ascmm.arithmetic import ceil_div, round_up
from ascmm.backends.sim import Simulation
from ascmm.hardware import CHIPS, chip, make_target
from ascmm.records import CACHE_STATES, DTYPE_BYTES, Problem, Target
from ascmm.search_spaces import cann_default, default_config, hand_rule, legal_or_none
from ascmm.search_spaces.sizes import even_edge

Row = Mapping[str, str]
Knobs = dict[str, int | str]


def simulations(row: Row) -> list[Simulation]:
    """The nearest config for a `tiling` row, a few sensible ones for a `vendor` row, and none for others."""
    try:
        problem, target = problem_of(row), target_of(row)
        if not problem or not target or row["kind"] not in ("tiling", "vendor"):
            return []
        candidates = list(
            vendor_tilings(problem, target) if row["kind"] == "vendor" else stated_tilings(row, problem, target)
        )
    except ValueError:  # a cell that is no number
        return []
    configs = list(dict.fromkeys(filter(None, (legal_or_none(problem, target, knobs) for knobs in candidates))))
    configs = configs or list(filter(None, [default_config(problem, target)]))
    rotating = re.search(r"(\d+) rotating weights", row["timing_method"])
    between_bytes = (int(rotating[1]) - 1) * problem.n * problem.k * problem.element_bytes if rotating else 0
    chosen = configs if row["kind"] == "vendor" else configs[:1]
    return [Simulation(problem, target, config, between_bytes) for config in chosen]


def method(row: Row) -> str:
    """Events around a launch see more than the profiler's task duration."""
    stated = row["timing_method"].lower()
    if "events" in stated:
        return "back-to-back events" if "back-to-back" in stated else "framework events"
    return "framework events" if "tflops" in stated else ""


def problem_of(row: Row) -> Problem | None:
    # PyAsc cannot compile the Matmul API for bf16; fp16 moves and multiplies as many bytes.
    dtype, out_dtype = (row[column].replace("bf16", "fp16") for column in ("dtype", "out_dtype"))
    if row["layout_a"] == "KM" or dtype not in DTYPE_BYTES:
        return None
    return Problem(
        number(row, "m"), number(row, "n"), number(row, "k"), dtype, out_dtype, layout=row["layout_b"].lower() or "kn"
    )


def target_of(row: Row) -> Target | None:
    cores = number(row, "cube_cores")
    if "950" in row["soc"]:
        return None
    # An unnamed part is taken for the commonest one with its core count or clock.
    guess = "910B1" if "1.85" in row["soc"] else "910B3" if cores == 20 else "910B2"
    named = [soc for soc in CHIPS if soc.removeprefix("Ascend") in row["soc"]]
    facts = chip(max(named, key=len, default=guess))
    # Where the source is silent: a loop timed by events leaves L2 warm, and CANN's tools clear it for each run.
    cache = row["cache"] if row["cache"] in CACHE_STATES else "warm" if method(row) else "cold"
    return make_target("sim", facts.soc, min(cores or facts.cores, facts.cores), cache)


def vendor_tilings(problem: Problem, target: Target) -> Iterator[Knobs]:
    """CANN's default, tiles that load all cores evenly, an order that spares L2, and split-K for few tiles."""
    if default := cann_default(problem, target):
        yield default[1]
    for rows in (128, 64):
        down = ceil_div(problem.m, rows)
        waves = ceil_div(down * ceil_div(problem.n, 256), target.cores)
        if waves <= 4:
            columns = min(256, even_edge(problem.n, max(1, waves * target.cores // down)))
            tile = {"base_m": even_edge(problem.m, down), "base_n": columns}
            yield {"family": "mdl", **tile, "step_k_a": 2, "step_k_b": 2, "k_reorder": 0}
    if problem.least_traffic_bytes > chip(target.soc).l2_mib * 2**19:
        yield {"family": "direct", "swizzle": 16, "stagger": 0}
    parts = target.cores // (ceil_div(problem.m, 128) * ceil_div(problem.n, 256))
    if parts > 1 and problem.m >= 64 and problem.k >= 8192:
        yield {"family": "direct", "split_k": parts, "stagger": 0}


def stated_tilings(row: Row, problem: Problem, target: Target) -> Iterator[Knobs]:
    """Nearest first."""
    family = next((name for name in ("norm", "mdl") if name in row["schedule"].lower()), "direct")
    family = "direct" if number(row, "split_k") > 1 else family
    if "pyasc" in (row["impl"] + row["source_repo"]).lower() and (rule := hand_rule(problem, target)):
        # PyAsc's linear example is the hand rule, which knows the knobs that a row leaves out.
        rows = number(row, "base_m") or number(row, "l1_m")
        same_family = rule[1].family == family or not row["schedule"]
        if same_family and rows in (0, rule[1].get("base_m"), rule[1].get("tile_m")):
            yield rule[1]
    blocks = stated(blocks=min(number(row, "blocks"), target.cores))
    yield from (knobs | blocks for knobs in (direct_tilings if family == "direct" else matmul_api_tilings)(row))


def matmul_api_tilings(row: Row) -> Iterator[Knobs]:
    """The stated tiling, and then ever less of it, for where our rules are stricter than its source's."""
    mdl = "mdl" in row["schedule"].lower()
    base = {f"base_{side}": number(row, f"base_{side}") for side in "mnk"}
    for side in "mn":
        base[f"base_{side}"] = min(base[f"base_{side}"], round_up(number(row, side), 16))
    outline = stated(**base, region_m=number(row, "single_core_m"), region_n=number(row, "single_core_n"))
    outline |= stated(iterate_order=number(row, "iterate_order"))
    outline |= {"family": "mdl" if mdl else "norm", "l0_stages": l0_stages(row)}
    # CANN's stock MDL has the unit flag off; its NORM and its own operator have it on.
    outline["unit_flag"] = int(not mdl or "MatMulV3" in row["impl"] or "unit flag" in row["notes"])
    outline |= {"k_reorder": int("reorder" in row["notes"].lower())} if mdl else {}

    l1: Knobs = {}
    for operand, side in (("a", "m"), ("b", "n")):
        depth, base_k = number(row, f"depth_{operand}1"), number(row, "base_k") or 64
        step = max(1, number(row, f"l1_{side}") // (number(row, f"base_{side}") or 2**24))
        l1_k = number(row, f"l1_k_{operand}") or number(row, "l1_k")
        step_k = ceil_div(l1_k, base_k) or depth // 2 or min(depth, 1) or l1.get("step_k_a", 0)
        if mdl and step_k:
            depth = step * step_k * (1 if 0 < depth < 2 * step * step_k else 2)
        l1 |= stated(**{f"step_{side}": step, f"depth_{operand}1": depth, f"step_k_{operand}": step_k * mdl})
    yield outline | l1
    if mdl and (step_k := min(l1.get("step_k_a", 0), l1.get("step_k_b", 0))):
        yield outline | {"step_k_a": step_k, "step_k_b": step_k}
    yield outline
    yield outline | {"l0_stages": 1}
    yield {"family": outline["family"]}


def direct_tilings(row: Row) -> Iterator[Knobs]:
    l1_k = number(row, "l1_k") or min(number(row, "l1_k_a"), number(row, "l1_k_b"))
    tile = {f"tile_{side}": number(row, f"l1_{side}") or number(row, f"base_{side}") for side in "mn"}
    knobs = {"family": "direct", "l0c_stages": number(row, "db_l0c") or 1, "stagger": 0}
    knobs |= stated(**tile, tile_k=l1_k, base_k=number(row, "base_k"))
    knobs |= stated(split_k=number(row, "split_k"))
    if l0_stages(row) == 2:
        yield knobs | {"l0_stages": 2, "l1_stages": 2}
    yield knobs | {"l0_stages": 1, "l1_stages": 1, "unit_flag": 0}
    yield knobs | {"l0_stages": 1, "l1_stages": 1, "unit_flag": 0, "tile_n": max(16, round_up(tile["tile_n"] // 2, 16))}
    yield {"family": "direct"}


def l0_stages(row: Row) -> int:
    return min(number(row, "db_l0a") or 2, number(row, "db_l0b") or 2)


def number(row: Row, column: str) -> int:
    """0 for an empty cell."""
    return int(float(row.get(column) or 0))


def stated(**knobs: int) -> Knobs:
    return {name: value for name, value in knobs.items() if value}
