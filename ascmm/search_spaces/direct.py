"""The knobs and rules of `direct`, the hand-written pipelined kernel."""

from collections.abc import Iterator

from ascmm.arithmetic import Number, ceil_div, least, most, round_down, round_up, where
from ascmm.hardware import Target, chip
from ascmm.records import CUBE_VARIANTS, Problem
from ascmm.search_spaces import sizes
from ascmm.search_spaces.description import Family, Knobs, Rule, Schedule

MOST_L1_STAGES = 4
DEEP_ROW_BYTES = 1024


def space(problem: Problem, target: Target) -> dict[str, list[int]]:
    unit, height = problem.depth_unit, sizes.tallest(problem)
    depths = [row_bytes // problem.element_bytes for row_bytes in (64, 128, 256, 512, 1024, 2048)]
    tiles = ceil_div(problem.m, 128) * ceil_div(problem.n, 256)
    splits = {2, 4, max(1, target.cores // tiles)} if tiles < target.cores and not problem.is_stack else set()
    deep = DEEP_ROW_BYTES // problem.element_bytes
    deep_x_gains = _takes_deep_x(problem) and problem.m > 32 and problem.k >= deep  # a short x is cheap at any depth
    return {
        "tile_m": sorted({round_up(edge, problem.row_unit) for edge in sizes.row_edges(problem)}),
        "tile_n": sorted({round_up(edge, problem.column_unit) for edge in sizes.column_edges(problem, target)}),
        "tile_k": sizes.covering(problem.k, depths[2:], unit),
        "base_k": sizes.covering(problem.k, depths[:4], unit),
        "l1_stages": [2, 3, 4],
        "l0c_stages": [1, 2],
        "unit_flag": [0, 1],
        "swizzle": [1, 4, 16] + [64] * (height > 4096) if height > 512 else [16],
        "split_k": sorted({1, *(parts for parts in splits if parts * 256 <= problem.k)}),
        "keep_x": [0] if problem.is_stack else [0, 1],
        "x_tile_k": [0, deep] if deep_x_gains else [0],
    }


def complete(problem: Problem, target: Target, given: Knobs) -> Knobs:
    """Each default takes the room that the knobs before it leave."""
    knobs = {"swizzle": 4, "split_k": 1, "stagger": 1, "keep_x": 0, "x_tile_k": 0, **given}
    _fill_tile(problem, target, knobs)
    _fill_depths(problem, target, knobs)
    knobs["x_tile_k"] = where(knobs["x_tile_k"] == knobs["tile_k"], 0, knobs["x_tile_k"])  # 0 stands for tile_k
    # Another routing may have more tiles than the one that is timed.
    units = target.cores if problem.groups > 1 else _tiles(problem, knobs) * knobs["split_k"]
    knobs.setdefault("blocks", least(target.cores, units))
    return knobs


def _fill_tile(problem: Problem, target: Target, knobs: dict[str, Number]) -> None:
    facts, size = chip(target.soc), problem.element_bytes
    rows: Number = knobs.get("tile_m", problem.row_unit)
    columns: Number = knobs.get("tile_n", problem.column_unit)
    base_k: Number = knobs.get("base_k", 1)
    l1_rows = sizes.l1_room(problem, facts, knobs.get("tile_n", 256)) // most(base_k, knobs.get("tile_k", 1))
    l1_rows = l1_rows // knobs.setdefault("l1_stages", where(2 * (rows + columns) <= l1_rows, 2, 1))
    l0_stages = knobs.setdefault("l0_stages", sizes.fitting_l0_stages(problem, facts, rows, columns, base_k))
    sums = facts.l0c_bytes // (sizes.SUM_BYTES * knobs.get("l0c_stages", 1))

    def edge(unit: int, *limits: Number) -> Number:
        l0_edge = facts.l0b_bytes // (l0_stages * base_k * size)
        return most(unit, round_down(least(l0_edge, *limits), unit))

    height = least(round_up(sizes.tallest(problem), problem.row_unit), where(knobs["keep_x"], 512, 128))
    room = l1_rows - knobs.get("tile_n", l1_rows // 2)
    rows = knobs.setdefault("tile_m", edge(problem.row_unit, height, sums // columns, room))
    # Narrow tiles where wide ones would leave cores idle, as in decode.
    share = ceil_div(problem.n, most(1, target.cores // (sizes.row_tiles(problem, rows) * knobs["split_k"])))
    unit = problem.column_unit
    columns = knobs.setdefault("tile_n", edge(unit, round_up(share, unit), 256, sums // rows, l1_rows - rows))
    knobs.setdefault("l0c_stages", where((2 * rows * columns <= sums) & (knobs.get("unit_flag", 0) == 0), 2, 1))
    knobs.setdefault("unit_flag", where(knobs["l0c_stages"] == 1, 1, 0))


def _fill_depths(problem: Problem, target: Target, knobs: dict[str, Number]) -> None:
    facts, size, unit = chip(target.soc), problem.element_bytes, problem.depth_unit
    rows, columns, keep_x, split_k = knobs["tile_m"], knobs["tile_n"], knobs["keep_x"], knobs["split_k"]
    line = 512 // size  # rows of this length are copied fastest
    room = sizes.l1_room(problem, facts, columns) - keep_x * rows * round_up(problem.k, line)
    deepest = least(line, room // (knobs["l1_stages"] * (columns + rows * (keep_x == 0))))
    deepest = most(unit, round_down(least(deepest, where(split_k > 1, problem.k // split_k, line)), unit))
    fitting = sizes.deepest_base_k(problem, facts, rows, columns, knobs["l0_stages"])
    base_k = knobs.setdefault("base_k", least(fitting, knobs.get("tile_k", deepest)))
    knobs.setdefault("tile_k", most(base_k, round_down(least(deepest, round_up(problem.k, base_k)), base_k)))


def rules(problem: Problem, target: Target, knobs: Knobs) -> Iterator[Rule]:
    facts = chip(target.soc)
    rows, columns, tile_k, base_k = (knobs[name] for name in ("tile_m", "tile_n", "tile_k", "base_k"))
    split_k, stages, chunks = knobs["split_k"], knobs["l1_stages"], ceil_div(problem.k, tile_k)
    yield from sizes.l0_rules(problem, facts, (rows, columns, base_k), knobs["l0_stages"], knobs["l0c_stages"])

    squares = (rows % problem.row_unit == 0) & (columns % problem.column_unit == 0)
    yield squares, "int8 is transposed in squares, so that edge of a tile must be a multiple of 32"
    yield tile_k % problem.depth_unit == 0, f"tile_k must be a multiple of {problem.depth_unit}"
    yield (base_k <= tile_k) & (base_k <= 4095), "base_k must not pass tile_k or 4095"
    yield stages <= MOST_L1_STAGES, f"L1 has at most {MOST_L1_STAGES} stages"
    x_depth = where(knobs["keep_x"], chunks * tile_k, stages * most(tile_k, knobs["x_tile_k"]))
    yield rows * x_depth + columns * stages * tile_k <= sizes.l1_room(problem, facts, columns), "the panels overflow L1"

    for switch in ("unit_flag", "stagger", "keep_x"):
        yield knobs[switch] <= 1, f"{switch} is 0 or 1"
    yield (knobs["unit_flag"] == 0) | (knobs["l0c_stages"] == 1), "unit_flag works on a single L0C stage"
    one_panel = (rows >= problem.m) & (split_k == 1)
    yield (knobs["keep_x"] == 0) | one_panel, "keep_x needs all of M in one tile, and no split_k"
    whole = (knobs["keep_x"] == 0) & (split_k == 1)
    yield whole | (not problem.is_stack), "keep_x and split_k are not for groups or a batch"
    yield split_k <= chunks, "split_k leaves a part with no tile_k of its own"
    yield (split_k == 1) | (not problem.scaled), "a scaled output cannot be summed from parts"
    yield knobs["blocks"] <= target.cores, "blocks must not pass the core count"
    yield knobs["x_tile_k"] % tile_k == 0, "x_tile_k must be a multiple of tile_k"
    may_be_deep = (knobs["x_tile_k"] == 0) | (whole & _takes_deep_x(problem))
    yield may_be_deep, "x_tile_k is not for keep_x, split_k, a transposed x, groups or a batch"


def schedule(problem: Problem, target: Target, knobs: Knobs) -> Schedule:
    shared = DIRECT.knobs.keys() - {"swizzle", "stagger", "keep_x"}  # a `Schedule` has the others by the same name
    return Schedule(
        **{name: knobs[name] for name in shared},
        x_reuse=where(knobs["keep_x"], ceil_div(_tiles(problem, knobs), knobs["blocks"]), 1),
        band_tiles=knobs["swizzle"],
        staggered=knobs["stagger"],
    )


def _tiles(problem: Problem, knobs: Knobs) -> Number:
    return sizes.row_tiles(problem, knobs["tile_m"]) * ceil_div(problem.n, knobs["tile_n"])


def _takes_deep_x(problem: Problem) -> bool:
    return problem.x_layout == "mk" and not problem.is_stack


DIRECT = Family(
    name="direct",
    knobs=dict.fromkeys(("tile_m", "tile_n", "tile_k", "base_k", "l1_stages", "l0_stages", "l0c_stages"), 1)
    | {"unit_flag": 0, "swizzle": 1, "split_k": 1, "stagger": 0, "keep_x": 0, "blocks": 1, "x_tile_k": 0},
    space=space,
    complete=complete,
    rules=rules,
    plan="ascmm.kernels.direct:plan",
    revision="96796ccc4af6",
    schedule=schedule,
    # Atomic adds land in the order in which cores arrive. Integer sums do not mind.
    reorders_sum=lambda problem, knobs: (knobs["split_k"] > 1) & (not problem.scheme.is_exact),
    same_order={"stagger": 0},
    variants=CUBE_VARIANTS,
)
