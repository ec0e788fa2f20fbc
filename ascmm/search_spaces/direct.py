"""The knobs and rules of `direct`, the hand-written pipelined kernel."""

from collections.abc import Iterable, Iterator

from ascmm.arithmetic import Number, ceil_div, least, most, round_down, round_up, where
from ascmm.hardware import Target, chip, even_edge
from ascmm.problems import CUBE_VARIANTS, Problem
from ascmm.search_spaces import sizes
from ascmm.search_spaces.description import Family, Knobs, Rule, Schedule

EDGES = (16, 32, 64, 96, 128, 192, 256)  # the usual ones of a tile
MOST_L1_STAGES = 4
MOST_RING_CHUNKS = 2**15  # the kernel squares their number
MOST_PART_VALUES = 12288  # of all parts of K together, that a vector core can add up at a time
DEEP_ROW_BYTES = 1024
PART_ROW_BYTES = 1400  # L1 holds a part of a tall x up to about twice this long; a shorter one means more sums to store


def space(problem: Problem, target: Target) -> dict[str, list[int]]:
    unit, height, size = problem.depth_unit, sizes.tallest(problem), problem.element_bytes
    depths = [row_bytes // size for row_bytes in (64, 128, 256, 512, 1024, 2048)]
    few_tiles = ceil_div(problem.m, 128) * ceil_div(problem.n, 256) < target.cores
    refetches_x = 32 < height <= 512 and not problem.is_stack  # here much of the time goes into fetching x again
    deep = DEEP_ROW_BYTES // size
    deep_x_gains = _takes_deep_x(problem) and problem.m > 32 and problem.k >= deep  # a short x is cheap at any depth
    even = {even_edge(height, ceil_div(height, edge)) for edge in (128, 256, *[192] * refetches_x)}  # no thin last row
    widths = [*_even_widths(problem, target), *_fitting_widths(problem, target, even if refetches_x else ())]
    heights, widths = sizes.covering(height, [*EDGES, *even]), sizes.covering(problem.n, [*EDGES, *widths])
    return {
        "tile_m": sorted({round_up(edge, problem.row_unit) for edge in heights}),
        "tile_n": sorted({round_up(edge, problem.column_unit) for edge in widths}),
        "tile_k": sizes.covering(problem.k, depths[2:], unit),
        "base_k": sizes.covering(problem.k, depths[:4], unit),
        "l1_stages": [2, 3, 4],
        "l0c_stages": [1, 2],
        "unit_flag": [0, 1],
        "swizzle": [1, 4, 16] + [64] * (height > 4096) if height > 512 else [16],
        "split_k": [1, *_splits(problem, target)] if few_tiles or refetches_x else [1],
        "keep_x": [0] if problem.is_stack else [0, 1],
        "x_tile_k": [0, deep] if deep_x_gains else [0],
        "bypass_l2": [0, 1] if problem.m <= 512 and not target.simulated else [0],  # only a device shows its effect
    }


def _splits(problem: Problem, target: Target) -> list[int]:
    """The three that deal out evenly, and cut K into parts of the best length."""
    if problem.is_stack or problem.scaled:
        return []
    best = problem.k * problem.element_bytes / PART_ROW_BYTES
    dividing = (parts for parts in range(2, target.cores + 1) if target.cores % parts == 0 and parts <= 3 * best)
    return sorted(sorted(dividing, key=lambda parts: max(parts / best, best / parts))[:3])


def _even_widths(problem: Problem, target: Target) -> Iterator[int]:
    """Those that give every core the same number of tiles."""
    for rows, widest in ((256, 128), (128, 256), (256, 512)):
        tiles_m = sizes.row_tiles(problem, rows)
        waves = ceil_div(tiles_m * ceil_div(problem.n, widest), target.cores)
        yield even_edge(problem.n, max(1, waves * target.cores // tiles_m))


def _fitting_widths(problem: Problem, target: Target, heights: Iterable[int]) -> Iterator[int]:
    """For each height, the widths that fill one or two stages of L0C, and those that give the cores equal turns."""
    for rows in heights:
        cores = max(1, target.cores // ceil_div(problem.m, rows))
        widest = round_down(min(512, chip(target.soc).l0c_bytes // (sizes.SUM_BYTES * rows)), problem.column_unit)
        turns = ceil_div(problem.n, cores * widest)
        yield from (widest, round_down(widest // 2, problem.column_unit))
        yield from (even_edge(problem.n, cores * each) for each in (turns, turns + 1))


def complete(problem: Problem, target: Target, given: Knobs) -> Knobs:
    """Each default takes the room that the knobs before it leave."""
    knobs = {"swizzle": 4, "split_k": 1, "stagger": 1, "keep_x": 0, "x_tile_k": 0, "bypass_l2": 0, **given}
    _fill_tile(problem, target, knobs)
    _fill_depths(problem, target, knobs)
    knobs["x_tile_k"] = where(knobs["x_tile_k"] == knobs["tile_k"], 0, knobs["x_tile_k"])  # 0 stands for tile_k
    # Another routing may have more tiles than the one that is timed.
    units = target.cores if problem.groups > 1 else _tiles(problem, knobs) * knobs["split_k"]
    x_panels = where(knobs["keep_x"], ceil_div(problem.m, knobs["tile_m"]), 1) * knobs["split_k"]  # a core keeps one
    knobs.setdefault("blocks", most(1, round_down(least(target.cores, units), x_panels)))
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
    room, stages = sizes.l1_room(problem, facts, columns), knobs["l1_stages"]
    beside_all_x = keep_x * (room - rows * round_up(ceil_div(problem.k, split_k), line)) // (stages * columns)
    deepest = least(line, where(beside_all_x >= unit, beside_all_x, room // (stages * (columns + rows))))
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
    part_chunks = ceil_div(chunks, split_k)
    fewest_slots = least(part_chunks, stages + (problem.k % tile_k > 0))
    x_depth = where(knobs["keep_x"], fewest_slots * tile_k, stages * most(tile_k, knobs["x_tile_k"]))
    yield rows * x_depth + columns * stages * tile_k <= sizes.l1_room(problem, facts, columns), "the panels overflow L1"

    for switch in ("unit_flag", "stagger", "keep_x", "bypass_l2"):
        yield knobs[switch] <= 1, f"{switch} is 0 or 1"
    yield (knobs["unit_flag"] == 0) | (knobs["l0c_stages"] == 1), "unit_flag works on a single L0C stage"
    reads_once = rows >= problem.m  # any expert may get all rows
    yield reads_once | (knobs["bypass_l2"] == 0), "bypass_l2 needs one row of tiles, or HBM is read once for each"
    streams_x, down = knobs["keep_x"] == 0, ceil_div(problem.m, rows)
    whole = streams_x & (split_k == 1)
    yield whole | (not problem.is_stack), "keep_x and split_k are not for groups or a batch"
    # So all of a core's tiles read the same x.
    yield streams_x | (knobs["swizzle"] >= down), "keep_x needs all rows of tiles within one swizzle"
    dealt_evenly = knobs["blocks"] % (down * split_k) == 0
    yield streams_x | dealt_evenly, "keep_x needs blocks to be a multiple of split_k times the rows of tiles"
    all_or_none = streams_x | (keeping(problem, target, knobs)["x_slots"] == part_chunks)
    yield all_or_none | (knobs["stagger"] == 1), "x overflows L1, and keeping a part of it needs stagger"
    yield all_or_none | (part_chunks <= MOST_RING_CHUNKS), f"keep_x takes at most {MOST_RING_CHUNKS:,} chunks of K"
    yield split_k <= chunks, "split_k leaves a part with no tile_k of its own"
    yield knobs["blocks"] % split_k == 0, "blocks must be a multiple of split_k"
    yield (split_k == 1) | (not problem.scaled), "the fixpipe cannot scale sums that vector cores add up"
    yield split_k * columns <= MOST_PART_VALUES, "a row of each part of split_k must fit UB"
    yield knobs["blocks"] <= target.cores, "blocks must not pass the core count"
    yield knobs["x_tile_k"] % tile_k == 0, "x_tile_k must be a multiple of tile_k"
    may_be_deep = (knobs["x_tile_k"] == 0) | (whole & _takes_deep_x(problem))
    yield may_be_deep, "x_tile_k is not for keep_x, split_k, a transposed x, groups or a batch"


def keeping(problem: Problem, target: Target, knobs: Knobs) -> Knobs:
    """The kernel's arguments that follow from `keep_x`, as its `Args` describe them.

    A core stays on one row of tiles. So those get equal heights, and all cores share the last turn.
    An edge that lies along an operand's stored rows is not trimmed, since its length sets the rate of a copy.
    """
    rows, columns, tile_k, keep_x = (knobs[name] for name in ("tile_m", "tile_n", "tile_k", "keep_x"))
    split_k, down, chunks = knobs.get("split_k", 1), ceil_div(problem.m, rows), ceil_div(problem.k, tile_k)
    abreast = most(1, knobs["blocks"] // (down * split_k))
    wide_tiles = round_down(ceil_div(problem.n, columns) - 1, abreast)
    last_width = round_up(ceil_div(problem.n - wide_tiles * columns, abreast), problem.column_unit)
    room = sizes.l1_room(problem, chip(target.soc), columns) - columns * knobs["l1_stages"] * tile_k
    slots = keep_x * (room // (rows * tile_k))
    covers_shifted_part = slots >= ceil_div(chunks + split_k - 1, split_k)
    return {
        "x_slots": least(ceil_div(chunks, split_k), slots),
        "shifts": 1 * ((chunks % split_k > 0) & (wide_tiles > 0) & covers_shifted_part),
        "row_trim": keep_x * (problem.x_layout == "mk") * (rows - ceil_div(problem.m, down)),
        "column_trim": keep_x * (problem.layout != "kn") * (columns - last_width),
        "wide_tiles": wide_tiles,
    }


def schedule(problem: Problem, target: Target, knobs: Knobs) -> Schedule:
    turns = ceil_div(_tiles(problem, knobs) * knobs["split_k"], knobs["blocks"])
    chunks = ceil_div(problem.k, knobs["tile_k"] * knobs["split_k"])
    kept = keeping(problem, target, knobs)
    shared = DIRECT.knobs.keys() - {"tile_m", "swizzle", "stagger", "keep_x", "bypass_l2"}
    return Schedule(
        **{name: knobs[name] for name in shared},
        tile_m=knobs["tile_m"] - kept["row_trim"],
        region_n=knobs["tile_n"] - kept["column_trim"] // turns,
        x_reuse=turns / (turns - (turns - 1) * kept["x_slots"] / chunks),
        band_tiles=knobs["swizzle"],
        staggered=knobs["stagger"],
        shifts=kept["shifts"],
    )


def _tiles(problem: Problem, knobs: Knobs) -> Number:
    return sizes.row_tiles(problem, knobs["tile_m"]) * ceil_div(problem.n, knobs["tile_n"])


def _takes_deep_x(problem: Problem) -> bool:
    return problem.x_layout == "mk" and not problem.is_stack


DIRECT = Family(
    name="direct",
    knobs=dict.fromkeys(("tile_m", "tile_n", "tile_k", "base_k", "l1_stages", "l0_stages", "l0c_stages"), 1)
    | {"unit_flag": 0, "swizzle": 1, "split_k": 1, "stagger": 0, "keep_x": 0, "blocks": 1, "x_tile_k": 0}
    | {"bypass_l2": 0},
    space=space,
    complete=complete,
    rules=rules,
    plan="ascmm.kernels.mixed:plan",
    revision="e4f3da70d2c7",
    schedule=schedule,
    same_order={"stagger": 0},
    variants=CUBE_VARIANTS,
)
