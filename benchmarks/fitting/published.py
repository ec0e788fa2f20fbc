"""Turns a row of published timings into simulations of our own kernels. It reads no measured column."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ascmm.arithmetic import ceil_div, round_up
from ascmm.backends.sim import Simulation
from ascmm.hardware import CACHE_STATES, CHIPS, SHIPPED_PROFILE, SUB_BLOCKS, Target, chip, even_edge, make_target
from ascmm.problems import DTYPE_BYTES, Problem
from ascmm.records import Config
from ascmm.search_spaces import cann_default, default_config, family, hand_rule, legal_or_none, load_plugin
from ascmm.simulator import Fault
from fitting.model import FittedModel
from fitting.vendor_matmul import VendorMatmul, Walk

Row = Mapping[str, str]
Knobs = dict[str, int | str]

OFFSETS = Path(__file__).with_name("timing_offsets.json")
SHIPPED_MODEL = FittedModel(SHIPPED_PROFILE, json.loads(OFFSETS.read_text()))


def predict_us(row: Row, found: Sequence[Simulation | VendorMatmul], model: FittedModel = SHIPPED_MODEL) -> float:
    """The time of the fastest simulation, if it were timed as the row was. NaN without any."""
    return model.predict_us(found, method(row), extras(row, found)) if found else float("nan")


def simulations(row: Row) -> list[Simulation | VendorMatmul]:
    """The nearest config for a `tiling` row, a few sensible ones for a `vendor` row, and none for others."""
    try:
        problem, target = problem_of(row), target_of(row)
        if not problem or not target or kind(row) not in ("tiling", "vendor"):
            return []
        between_bytes = other_weights_bytes(row, problem)
        if problem.dtype == "int8":
            return [Simulation(problem, target, each, between_bytes) for each in int8_tilings(row, problem, target)]
        if kind(row) == "vendor":
            return [VendorMatmul(problem, target, *each, between_bytes) for each in vendor_tilings(problem, target)]
        plain = replace(problem, x_layout="mk")
        if "MatMulV3" in row["impl"] and "mdl" in row["schedule"].lower() and number(row, "split_k") <= 1:
            with suppress(Fault):  # CANN's own rules are looser than those of our family
                knobs = family("mdl").complete(plain, target, next(stated_tilings(row, plain, target)))
                return [VendorMatmul(problem, target, knobs, stated_walk(row), between_bytes)]
        configs = (legal_or_none(plain, target, knobs) for knobs in stated_tilings(row, plain, target))
        config = next(filter(None, configs), None) or default_config(plain, target)
    except ValueError:  # a cell that is no number
        return []
    if not config:
        return []
    if config.family == "mdl" and problem != plain:
        return [VendorMatmul(problem, target, config, stated_walk(row), between_bytes)]
    return [Simulation(problem if "tile_m" in config else plain, target, config, between_bytes)]


def other_weights_bytes(row: Row, problem: Problem) -> int:
    """What passes through L2 between two timed launches on one weight."""
    rotating = re.search(r"(\d+) rotating weights", row["timing_method"])
    return (int(rotating[1]) - 1) * problem.n * problem.k * problem.element_bytes if rotating else 0


def kind(row: Row) -> str:
    """A row that is a `reference` for its transposed x alone counts as what it would be otherwise."""
    if (row["kind"], row["layout_a"]) != ("reference", "KM"):
        return row["kind"]
    if not number(row, "base_m") or "own tiling" in row["impl"]:
        return "vendor"
    return "tiling" if row.get("template") == "BASE" else "reference"


def method(row: Row) -> str:
    """Events around a launch see more than the profiler's task duration, and so does a launch among other kernels."""
    stated = row["timing_method"].lower()
    if "inside a model" in stated:
        return "inside a model"
    if "events" in stated:
        return "back-to-back events" if "back-to-back" in stated else "framework events"
    return "framework events" if "tflops" in stated else ""


def extras(row: Row, simulations: Sequence[Simulation | VendorMatmul]) -> dict[str, float]:
    """What a row's time includes beyond the simulated launch, in multiples of the fitted offsets."""
    problem, target, found = simulations[0].problem, simulations[0].target, dict[str, float]()
    if repacked_bytes := getattr(simulations[0], "repacked_bytes", 0):
        found |= {"repacking": 1, "vector pass, each MB": repacked_bytes / 1e6}
    if "dynamicquant" in row.get("includes", "").lower():
        found |= {"DynamicQuant": 1, "vector pass, each MB": 2 * problem.m * problem.k / 1e6}
        found["DynamicQuant, each row of a core"] = ceil_div(problem.m, SUB_BLOCKS * target.cores)
    if problem.scaled_by_vectors:  # the published kernels take longer than ours over their last tile
        found["dequantising, each row of a tile"] = min(problem.m, 128)
    return found


def problem_of(row: Row, true_bf16: bool = False) -> Problem | None:
    # PyAsc cannot compile the Matmul API for bf16; fp16 moves and multiplies as many bytes.
    dtype, out_dtype = (
        row[column] if true_bf16 else row[column].replace("bf16", "fp16") for column in ("dtype", "out_dtype")
    )
    if dtype not in DTYPE_BYTES:
        return None
    layouts = {"layout": row["layout_b"].lower() or "kn", "x_layout": row["layout_a"].lower() or "mk"}
    sizes = (number(row, side) for side in "mnk")
    if dtype == "int8" and "dequantis" in row.get("includes", ""):
        layouts["layout"] = layouts["layout"].replace("nz", "kn_nz")  # as torch_npu packs it
        return Problem(*sizes, dtype, "bf16", token_scale="token" in row.get("scales", ""), **layouts)
    return Problem(*sizes, dtype, out_dtype, **layouts)


def target_of(row: Row) -> Target | None:
    cores = number(row, "cube_cores")
    if "950" in row["soc"]:
        return None
    # An unnamed part is taken for the commonest one with its core count or clock.
    guess = "910B1" if "1.85" in row["soc"] else "910B3" if cores == 20 else "910B2"
    named = [soc for soc in CHIPS if soc.removeprefix("Ascend") in row["soc"]]
    facts = chip(max(named, key=len, default=guess))
    # Where the source is silent: a loop timed by events leaves L2 warm, and CANN's tools clear it for each run.
    cache = row["cache"] if row["cache"] in CACHE_STATES else "warm" if "events" in method(row) else "cold"
    return make_target("sim", facts.soc, min(cores or facts.cores, facts.cores), cache)


def vendor_tilings(problem: Problem, target: Target) -> Iterator[tuple[Config, Walk]]:
    """CANN's default, tiles that load all cores evenly, and split-K for few tiles."""
    plain = replace(problem, x_layout="mk", layout=problem.layout.replace("nz", "nk"))
    if not (default := cann_default(plain, target)):
        return
    tilings = [{"family": "mdl", **{f"base_{side}": default[1][f"base_{side}"] for side in "mnk"}}]
    tilings += [{"family": "mdl", "base_m": rows, "base_n": columns} for rows, columns in even_tiles(plain, target)]
    configs = list(dict.fromkeys(legal_or_none(plain, target, knobs | {"k_reorder": 0}) for knobs in tilings))
    for config in filter(None, configs):
        yield config, fitting_walk(problem, target, config)
    parts = target.cores // (ceil_div(problem.m, 128) * ceil_div(problem.n, 256))
    if parts > 1 and problem.m >= 64 and problem.k >= 8192 and configs[0]:
        yield configs[0], Walk(problem.m, problem.n, split_k=parts)


def int8_tilings(row: Row, problem: Problem, target: Target) -> list[Config]:
    """Our own kernel, with the stated tile or, for CANN's, with CATLASS's default and the even ones."""
    outline = {"family": "w8a8" if problem.scaled_by_vectors else "direct", "stagger": 0}
    if kind(row) == "tiling":
        knobs = next(each for each in direct_tilings(row) if each["family"] == "direct") | outline
        knobs.pop("split_k", None)
        tilings = [knobs | {"keep_x": 1}] * ("held in L1" in row["impl"]) + [knobs, outline]
    else:
        tiles = [(min(128, round_up(problem.m, 16)), 256), *even_tiles(problem, target)]
        tilings = [outline | {"tile_m": rows, "tile_n": columns, "swizzle": 16} for rows, columns in tiles]
    configs = list(dict.fromkeys(filter(None, (legal_or_none(problem, target, knobs) for knobs in tilings))))
    return configs[:1] if kind(row) == "tiling" else configs


def even_tiles(problem: Problem, target: Target) -> Iterator[tuple[int, int]]:
    """Rows and columns that load all cores evenly, where there are few waves of tiles."""
    for rows in (128, 64):
        down = ceil_div(problem.m, rows)
        waves = ceil_div(down * ceil_div(problem.n, 256), target.cores)
        if waves <= 4:
            columns = even_edge(problem.n, max(1, waves * target.cores // down))
            yield even_edge(problem.m, down), min(256, round_up(columns, problem.column_unit))


def fitting_walk(problem: Problem, target: Target, config: Config) -> Walk:
    """Blocks that, with their panels, take about half of L2."""
    m, n, room = problem.m, problem.n, chip(target.soc).l2_mib * 2**19 / problem.element_bytes
    while (m + n) * problem.k + m * n > room and max(m, n) > 1024:
        m, n = (ceil_div(m, 2), n) if m > n else (m, ceil_div(n, 2))
    return Walk(ceil_div(m, config["region_m"]), ceil_div(n, config["region_n"]))


def stated_walk(row: Row) -> Walk:
    found = re.search(r"l2blk=([1-9]\d*)x([1-9]\d*);order=(\d)", row.get("swizzle", ""))
    return Walk(*map(int, found.groups())) if found else Walk(number(row, "m"), number(row, "n"))


def stated_tilings(row: Row, problem: Problem, target: Target) -> Iterator[Knobs]:
    """Nearest first."""
    name = next((name for name in ("norm", "mdl") if name in row["schedule"].lower()), "direct")
    name = "direct" if number(row, "split_k") > 1 else name
    if "pyasc" in (row["impl"] + row["source_repo"]).lower() and (rule := hand_rule(problem, target)):
        # PyAsc's linear example is the hand rule, which knows the knobs that a row leaves out.
        rows = number(row, "base_m") or number(row, "l1_m")
        same_family = rule[1].family == name or not row["schedule"]
        if same_family and rows in (0, rule[1].get("base_m"), rule[1].get("tile_m")):
            yield rule[1]
    blocks = stated(blocks=min(number(row, "blocks"), target.cores))
    yield from (knobs | blocks for knobs in (direct_tilings if name == "direct" else matmul_api_tilings)(row))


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
    knobs |= stated(split_k=number(row, "split_k"), swizzle=int(re.match(r"\d*", row.get("swizzle", ""))[0] or 0))
    if l0_stages(row) == 2:
        buffered = knobs | {"l0_stages": 2, "l1_stages": 2}
        if number(row, "single_core_m") and number(row, "single_core_n"):
            load_plugin(Path(__file__).with_name("vendor_regions.py"))
            regions = {f"region_{side}": number(row, f"single_core_{side}") for side in "mn"}
            yield buffered | regions | {"family": "regions", "x_tile_k": number(row, "l1_k_a")}
        yield buffered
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
