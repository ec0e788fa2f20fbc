"""The knobs and rules of `norm` and `mdl`, the two schedules of CANN's Matmul API.

The device validates no tiling, so the rules here restate the assertions of CANN's CPU-debug build.
"""

from collections.abc import Iterator
from functools import partial

from ascmm.arithmetic import Number, ceil_div, largest_within, least, most, round_down, round_up, where
from ascmm.hardware import BLOCK_BYTES, FRACTAL_ROWS, Target, chip, even_edge
from ascmm.problems import Problem
from ascmm.provenance import pyasc_is_dev
from ascmm.search_spaces import sizes
from ascmm.search_spaces.description import Family, Knobs, Rule, Schedule

SIDES = ("a", "base_m", "step_m"), ("b", "base_n", "step_n")  # x, and the weight
STEPS = (1, 2, 4, 8, 16)  # powers of two, so that one step always divides another


def unsupported(problem: Problem, target: Target) -> str | None:
    if problem.dtype == "bf16":
        return "PyAsc cannot compile the Matmul API for bf16"
    block_elements = BLOCK_BYTES // problem.element_bytes
    if problem.layout == "nz" and (problem.n % FRACTAL_ROWS or problem.k % block_elements):
        return f"the Matmul API needs an nz weight with N a multiple of 16 and K of {block_elements}"
    return None


def space(mdl: bool, problem: Problem, target: Target) -> dict[str, list[int]]:
    depths = [row_bytes // problem.element_bytes for row_bytes in (128, 256, 512)]
    values = {
        "base_m": sizes.covering(problem.m, (32, 64, 128, 256)),
        "base_n": sizes.covering(problem.n, (32, 64, 128, 256), problem.column_unit),
        "base_k": sizes.covering(problem.k, depths, problem.depth_unit),
        "region_m": [0, *(even_edge(problem.m, parts) for parts in (4, 10) if problem.m >= 256 * parts)],
        "region_n": [0, *(even_edge(problem.n, parts) for parts in (5, 20) if problem.n >= 256 * parts)],
        "iterate_order": [0, 1] if problem.m > 256 else [1],
    }
    if mdl:
        values |= {"step_k_a": [2, 4, 8], "step_k_b": [2, 4]}
    return values


def complete(mdl: bool, problem: Problem, target: Target, given: Knobs) -> Knobs:
    facts = chip(target.soc)
    knobs = {"step_m": 1, "step_n": 1, "iterate_order": 0, "l0c_stages": 1, "static": 0, **given}
    knobs.setdefault("unit_flag", where(knobs["l0c_stages"] == 1, 1, 0))
    stated = [given.get(name, 1) for name in ("base_m", "base_n", "base_k")]
    l0_stages = knobs.setdefault("l0_stages", sizes.fitting_l0_stages(problem, facts, *stated))
    sums = facts.l0c_bytes // (sizes.SUM_BYTES * knobs["l0c_stages"])
    l0_edge = facts.l0b_bytes // (l0_stages * stated[2] * problem.element_bytes)

    def edge(extent: int, unit: Number, *limits: Number) -> Number:
        return most(unit, round_down(least(round_up(extent, unit), l0_edge, *limits), unit))

    rows = knobs.setdefault("base_m", edge(problem.m, FRACTAL_ROWS, 128, sums // stated[1]))
    rounded = (mdl and _rounds_columns(problem)) & ((knobs["step_n"] > 1) | (knobs["static"] == 1))
    column_unit = where(rounded, 32, problem.column_unit)
    columns = knobs.setdefault("base_n", edge(problem.n, column_unit, 256, sums // rows))
    base_k = knobs.setdefault("base_k", sizes.deepest_base_k(problem, facts, rows, columns, l0_stages))
    for name, base in (("region_m", rows), ("region_n", columns)):  # 0 stands for one base block
        knobs[name] = where(given.get(name, 0) == 0, base, given.get(name, 0))
    knobs.setdefault("blocks", least(target.cores, _regions(problem, knobs)))

    room = sizes.l1_room(problem, facts, columns) // base_k
    return (_fill_mdl_l1 if mdl else _fill_norm_l1)(knobs, room, ceil_div(problem.k, base_k))


def _fill_norm_l1(knobs: dict[str, Number], room: Number, rounds: Number) -> Knobs:
    """`room` is L1 in rows of one `base_k`. Each operand may fill half of it, or what the other leaves."""
    taken = knobs["depth_b1"] * knobs["base_n"] if "depth_b1" in knobs else room // 2
    for side, edge, step in SIDES:
        slots = least((room - taken) // knobs[edge], most(2, rounds * knobs[step]))
        taken = knobs.setdefault(f"depth_{side}1", most(1, slots)) * knobs[edge]
    return knobs


def _fill_mdl_l1(knobs: dict[str, Number], room: Number, rounds: Number) -> Knobs:
    """As for NORM, in panels as deep as let two of them fit."""
    steps_k, free, taken = {}, {}, room // 2
    for side, edge, step in SIDES:
        panels = knobs.get(f"depth_{side}1", 0) // knobs[step]
        implied = where(knobs[step] > 1, rounds, where(panels % 2 == 0, panels // 2, panels))
        pinned = knobs.get(f"step_k_{side}", implied)
        free[side] = pinned == 0
        deepest = largest_within(least((room - taken) // (2 * knobs[edge]), rounds), STEPS)
        steps_k[side] = where(free[side], deepest, pinned)
        taken = least(room, 2 * steps_k[side] * knobs[step] * knobs[edge])
    # Equal steps always agree. Others must divide each other, and so must their counts of panels.
    a, b = steps_k.values()
    agree = _one_divides(a, b) & _one_divides(ceil_div(rounds, a), ceil_div(rounds, b))
    common = where(free["a"], where(free["b"], least(a, b), b), a)
    blocks = {}
    for side, _, step in SIDES:
        step_k = where(free[side], where(agree, steps_k[side], common), steps_k[side])
        blocks[side] = knobs[step] * knobs.setdefault(f"step_k_{side}", step_k)
    taken = knobs.get("depth_b1", blocks["b"]) * knobs["base_n"]
    for side, edge, _ in SIDES:
        buffers = where(2 * blocks[side] * knobs[edge] <= room - taken, 2, 1)
        taken = knobs.setdefault(f"depth_{side}1", buffers * blocks[side]) * knobs[edge]
    return {"k_reorder": 1, **knobs}


def rules(mdl: bool, problem: Problem, target: Target, knobs: Knobs) -> Iterator[Rule]:
    facts = chip(target.soc)
    rows, columns, base_k = knobs["base_m"], knobs["base_n"], knobs["base_k"]
    yield from sizes.l0_rules(problem, facts, (rows, columns, base_k), knobs["l0_stages"], knobs["l0c_stages"])

    panel_rows = knobs["depth_a1"] * rows + knobs["depth_b1"] * columns
    yield panel_rows * base_k <= sizes.l1_room(problem, facts, columns), "the depths overflow L1"
    yield knobs["blocks"] <= target.cores, "blocks must not pass the core count"
    for switch in ("iterate_order", "unit_flag", "static", *["k_reorder"] * mdl):
        yield knobs[switch] <= 1, f"{switch} is 0 or 1"
    yield (knobs["static"] == 0) | pyasc_is_dev(), "a static tiling needs the pyasc-dev build"
    if problem.layout == "nz":
        yield knobs["region_n"] % FRACTAL_ROWS == 0, "region_n must be a multiple of 16 for an nz weight"
    yield columns % problem.column_unit == 0, "base_n must be a multiple of 32 for an int8 kn weight"
    yield from _miscomputed_rules(mdl, problem, knobs)
    if mdl:
        yield from _mdl_rules(knobs, rounds=ceil_div(problem.k, base_k))


def _miscomputed_rules(mdl: bool, problem: Problem, knobs: Knobs) -> Iterator[Rule]:
    """Tilings that CANN accepts and then computes wrongly."""
    # Here CANN keeps x in L0 until the kernel ends (matmul_utils.h), so a core's second region reuses its first's.
    one_block = (problem.k <= knobs["base_k"]) & (least(knobs["region_m"], problem.m) <= knobs["base_m"])
    cached = (knobs["static"] == 1) & one_block & (_regions(problem, knobs) > knobs["blocks"])
    yield cached == 0, "CANN miscomputes a static tiling with several regions a core, where x is one base block"
    if mdl and _rounds_columns(problem):
        one_column = (knobs["step_n"] == 1) & (knobs["static"] == 0)
        yield (
            one_column | (knobs["base_n"] % 32 == 0),
            "CANN miscomputes int8 with step_n above 1 or a static tiling, unless base_n is a multiple of 32",
        )


def _rounds_columns(problem: Problem) -> bool:
    """Whether MDL rounds a block's offset in its panel up to 32 columns (scheduler_mdl_base.h)."""
    return problem.element_bytes == 1 and problem.layout != "kn"


def _mdl_rules(knobs: Knobs, rounds: Number) -> Iterator[Rule]:
    for side, _, step_name in SIDES:
        step, step_k, depth = knobs[step_name], knobs[f"step_k_{side}"], knobs[f"depth_{side}1"]
        whole_panels = (depth == step * step_k) | (depth == 2 * step * step_k)
        yield whole_panels, f"depth_{side}1 must be 1 or 2 times {step_name} * step_k_{side}"
        yield (step == 1) | (step_k >= rounds), f"{step_name} above 1 needs step_k_{side} to span K"
    steps = knobs["step_k_a"], knobs["step_k_b"]
    yield _one_divides(*steps), "of step_k_a and step_k_b, one must divide the other"
    counts = (ceil_div(rounds, step) for step in steps)
    yield _one_divides(*counts), "of the two operands' panel counts along K, one must divide the other"


def schedule(mdl: bool, problem: Problem, target: Target, knobs: Knobs) -> Schedule:
    rounds = ceil_div(problem.k, knobs["base_k"])
    down = ceil_div(least(knobs["region_m"], problem.m), knobs["base_m"])
    across = ceil_div(least(knobs["region_n"], problem.n), knobs["base_n"])
    step_a, step_b = (knobs["step_k_a"], knobs["step_k_b"]) if mdl else (1, 1)
    # An operand that L1 holds along all of K serves the tiles that the schedule walks before it moves on.
    x_stays = (step_a if mdl else knobs["depth_a1"]) >= rounds
    weight_stays = (step_b if mdl else knobs["depth_b1"]) >= rounds
    along_n = knobs["iterate_order"] == 1
    return Schedule(
        tile_m=knobs["base_m"],
        tile_n=knobs["base_n"],
        tile_k=least(step_a, step_b) * knobs["base_k"],
        base_k=knobs["base_k"],
        blocks=knobs["blocks"],
        l1_stages=least(2, knobs["depth_a1"] // step_a, knobs["depth_b1"] // step_b),
        l0_stages=knobs["l0_stages"],
        l0c_stages=where(knobs["unit_flag"], 1, knobs["l0c_stages"]),
        unit_flag=knobs["unit_flag"],
        region_m=knobs["region_m"],
        region_n=knobs["region_n"],
        x_reuse=where(x_stays & along_n, across, 1),
        weight_reuse=where(weight_stays & (knobs["iterate_order"] == 0), down, 1),
        staggered=knobs.get("k_reorder", 0),
        api_round="mdl_round_cycles" if mdl else "norm_round_cycles",
    )


def _regions(problem: Problem, knobs: Knobs) -> Number:
    return ceil_div(problem.m, knobs["region_m"]) * ceil_div(problem.n, knobs["region_n"])


def _one_divides(first: Number, second: Number) -> Number:
    return (first % second == 0) | (second % first == 0)


def _family(name: str) -> Family:
    mdl = name == "mdl"
    knobs = {"base_m": 1, "base_n": 1, "base_k": 1, "region_m": 0, "region_n": 0, "step_m": 1, "step_n": 1}
    knobs |= {"step_k_a": 1, "step_k_b": 1, "k_reorder": 0} if mdl else {}
    knobs |= {"depth_a1": 1, "depth_b1": 1, "iterate_order": 0, "l0_stages": 1, "l0c_stages": 1}
    return Family(
        name=name,
        knobs=knobs | {"unit_flag": 0, "static": 0, "blocks": 1},
        space=partial(space, mdl),
        complete=partial(complete, mdl),
        rules=partial(rules, mdl),
        plan="ascmm.kernels.matmul_api:plan",
        revision="a1d54881a2fb",
        unsupported=unsupported,
        schedule=partial(schedule, mdl),
        same_order={"k_reorder": 0} if mdl else {},
    )


NORM, MDL = _family("norm"), _family("mdl")
