"""The knobs and rules of `direct`, the hand-written pipelined kernel."""

from collections.abc import Iterator

from ascmm.hardware import FRACTAL_ROWS, chip
from ascmm.records import Problem, Target
from ascmm.search_spaces import sizes
from ascmm.search_spaces.arithmetic import Number, ceil_div, least, most, round_down, round_up, where
from ascmm.search_spaces.description import Family, Knobs, Rule, Schedule, kernel_sources

MOST_L1_STAGES = 4


def unsupported(problem: Problem, target: Target) -> str | None:
    if problem.layout == "kn" and problem.element_bytes != 2:
        return "direct transposes only 16-bit weights"
    return None


def space(problem: Problem, target: Target) -> dict[str, list[int]]:
    unit = sizes.depth_unit(problem)
    depths = [row_bytes // problem.element_bytes for row_bytes in (64, 128, 256, 512, 1024, 2048)]
    tiles = ceil_div(problem.m, 128) * ceil_div(problem.n, 256)
    splits = {2, 4, max(1, target.cores // tiles)} if tiles < target.cores else set()
    return {
        "tile_m": sizes.row_edges(problem),
        "tile_n": sizes.column_edges(problem, target),
        "tile_k": sizes.covering(problem.k, depths[2:], unit),
        "base_k": sizes.covering(problem.k, depths[:4], unit),
        "l1_stages": [2, 3, 4],
        "l0c_stages": [1, 2],
        "unit_flag": [0, 1],
        "swizzle": [1, 4, 16] if problem.m > 512 else [16],
        "split_k": sorted({1, *(parts for parts in splits if parts * 256 <= problem.k)}),
        "keep_x": [0, 1],
    }


def complete(problem: Problem, target: Target, given: Knobs) -> Knobs:
    facts = chip(target.soc)
    knobs = {"l1_stages": 2, "l0_stages": 2, "swizzle": 4, "split_k": 1, "stagger": 1, "keep_x": 0, **given}
    sums = facts.l0c_bytes // (sizes.SUM_BYTES * given.get("l0c_stages", 1))
    l0_edge = facts.l0b_bytes // (knobs["l0_stages"] * given.get("base_k", 1) * problem.element_bytes)

    def edge(*limits: Number) -> Number:
        return most(FRACTAL_ROWS, round_down(least(l0_edge, *limits), FRACTAL_ROWS))

    height = round_up(problem.m, FRACTAL_ROWS)
    rows = knobs.setdefault("tile_m", edge(height, 128, sums // given.get("tile_n", 1)))
    # Narrow tiles where wide ones would leave cores idle, as in decode.
    share = ceil_div(problem.n, most(1, target.cores // (ceil_div(problem.m, rows) * knobs["split_k"])))
    columns = knobs.setdefault("tile_n", edge(round_up(share, FRACTAL_ROWS), 256, sums // rows))
    knobs.setdefault(
        "l0c_stages", where((2 * rows * columns <= sums) & (given.get("unit_flag", 0) == 0), 2, 1)
    )
    knobs.setdefault("unit_flag", where(knobs["l0c_stages"] == 1, 1, 0))

    base_k = sizes.deepest_base_k(problem, facts, rows, columns, knobs["l0_stages"])
    base_k = knobs.setdefault("base_k", least(base_k, given.get("tile_k", base_k)))
    room = facts.l1_bytes - columns * sizes.column_vector_bytes(problem)
    depth = room // (knobs["l1_stages"] * (rows + columns) * problem.element_bytes)
    depth = least(depth, 512 // problem.element_bytes, round_up(problem.k, base_k))
    knobs.setdefault("tile_k", most(base_k, round_down(depth, base_k)))
    knobs.setdefault("blocks", least(target.cores, _tiles(problem, knobs) * knobs["split_k"]))
    return knobs


def rules(problem: Problem, target: Target, knobs: Knobs) -> Iterator[Rule]:
    facts = chip(target.soc)
    rows, columns, tile_k, base_k = (knobs[name] for name in ("tile_m", "tile_n", "tile_k", "base_k"))
    split_k, stages, chunks = knobs["split_k"], knobs["l1_stages"], ceil_div(problem.k, tile_k)
    yield from sizes.l0_rules(
        problem, facts, (rows, columns, base_k), knobs["l0_stages"], knobs["l0c_stages"]
    )

    yield tile_k % sizes.depth_unit(problem) == 0, f"tile_k must be a multiple of {sizes.depth_unit(problem)}"
    yield (base_k <= tile_k) & (base_k <= 4095), "base_k must not pass tile_k or 4095"
    yield stages <= MOST_L1_STAGES, f"L1 has at most {MOST_L1_STAGES} stages"
    panel_rows = rows * where(knobs["keep_x"], chunks, stages) + columns * stages
    l1_bytes = panel_rows * tile_k * problem.element_bytes + columns * sizes.column_vector_bytes(problem)
    yield l1_bytes <= facts.l1_bytes, "the panels overflow L1"

    for switch in ("unit_flag", "stagger", "keep_x"):
        yield knobs[switch] <= 1, f"{switch} is 0 or 1"
    yield (knobs["unit_flag"] == 0) | (knobs["l0c_stages"] == 1), "unit_flag works on a single L0C stage"
    one_panel = (rows >= problem.m) & (split_k == 1)
    yield (knobs["keep_x"] == 0) | one_panel, "keep_x needs all of M in one tile, and no split_k"
    yield split_k <= chunks, "split_k leaves a part with no tile_k of its own"
    yield (split_k == 1) | (not problem.scaled), "a scaled output cannot be summed from parts"
    yield knobs["blocks"] <= target.cores, "blocks must not pass the core count"


def schedule(problem: Problem, target: Target, knobs: Knobs) -> Schedule:
    shared = ("tile_m", "tile_n", "tile_k", "base_k", "blocks", "l1_stages", "l0_stages", "l0c_stages")
    return Schedule(
        **{name: knobs[name] for name in shared},
        unit_flag=knobs["unit_flag"],
        split_k=knobs["split_k"],
        x_reuse=where(knobs["keep_x"], ceil_div(_tiles(problem, knobs), knobs["blocks"]), 1),
        band_tiles=knobs["swizzle"],
        staggered=knobs["stagger"],
    )


def _tiles(problem: Problem, knobs: Knobs) -> Number:
    return ceil_div(problem.m, knobs["tile_m"]) * ceil_div(problem.n, knobs["tile_n"])


DIRECT = Family(
    name="direct",
    knobs={
        "tile_m": 1,
        "tile_n": 1,
        "tile_k": 1,
        "base_k": 1,
        "l1_stages": 1,
        "l0_stages": 1,
        "l0c_stages": 1,
        "unit_flag": 0,
        "swizzle": 1,
        "split_k": 1,
        "stagger": 0,
        "keep_x": 0,
        "blocks": 1,
    },
    space=space,
    complete=complete,
    rules=rules,
    plan="ascmm.kernels.direct:plan",
    sources=kernel_sources("direct", "buffers", "cube"),
    unsupported=unsupported,
    schedule=schedule,
    # Atomic adds land in the order in which cores arrive. Integer sums do not mind.
    reorders_sum=lambda problem, knobs: (knobs["split_k"] > 1) & (problem.dtype != "int8"),
)
