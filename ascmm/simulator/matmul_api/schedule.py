"""The instruction stream of one `iterate_all`: a model of CANN's NORM and MDL schedules, for timing.

Each output tile takes one round of (L1 to L0A, L1 to L0B, Mmad) per `baseK`, then one Fixpipe. NORM copies one
round's operands into L1 at a time, and keeps the leading ones for the next output tile. MDL copies panels of
several rounds, and keeps a panel that spans all of K.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import repeat
from typing import NamedTuple

from ascmm.arithmetic import ceil_div, round_up
from ascmm.hardware import BLOCK_BYTES
from ascmm.hardware.architectures import CUBE, FIXPIPE, MTE1, MTE2, SCALAR
from ascmm.simulator.matmul_api.model import Region, RegionShape, Template
from ascmm.simulator.memory import Tile
from ascmm.simulator.reading.instruction import UINT16
from ascmm.simulator.timing.trace import Recorder
from ascmm.simulator.timing.traffic import Probe, ProbeDone
from ascmm.simulator.work import Await, Barrier, Move, Multiply, Overhead, Signal, Transfer, Work


class L1Feed(NamedTuple):
    """How one operand reaches L1 for one output tile."""

    name: str
    argument: int
    layout: str  # as a weight's: "nk" has rows along K
    pitch: int  # of a row in GM, in elements
    panel_rows: int
    panel_rounds: int
    buffers: int  # that its panels take in turn
    cached_rounds: int  # the leading rounds, which have a cache of their own
    resident_rounds: int  # the leading rounds that are in L1 already


class TilePlan(NamedTuple):
    """All that the stream of one output tile depends on."""

    template: Template
    static: bool
    tile: Tile  # at offset 0
    out_bytes: int
    depth: int
    base_k: int
    stages: tuple[int, int]  # of L0A and L0B, and of L0C
    small_mmad_fractals: int
    operands: tuple[str, ...]
    feeds: tuple[L1Feed, L1Feed]


def record_region(recorder: Recorder, region: Region) -> None:
    if not recorder.tiles:
        recorder.add(_work(Overhead, SCALAR, "api_start_cycles", region.matmul.static))
    recorder.turns, tiles = recorder.section(_record_tiles, region.without_addresses(), recorder.turns)
    start = region.output.address // region.output.place.element_bytes
    recorder.tiles += [Tile(start + offset, *sizes) for offset, *sizes in tiles]


def _record_tiles(recorder: Recorder, shape: RegionShape, turns: tuple[int, ...]) -> tuple[tuple[int, ...], list[Tile]]:
    region, tiles = shape.at(repeat(0)), []
    matmul, tiling = region.matmul, region.matmul.tiling
    if region.only in (None, (0, 0)):
        recorder.add(_work(Overhead, SCALAR, "api_region_cycles", matmul.static))
    stages = min(tiling["dbL0A"], tiling["dbL0B"]), 1 if matmul.template.unit_flag else tiling["dbL0C"]
    sizes = region.output.place.element_bytes, tiling["singleCoreK"], tiling["baseK"], stages
    for row, column in region.tile_indices():
        tile = region.tile(row, column)
        feeds = _feed(region, "x", tile, row, column), _feed(region, "weight", tile, column, row)
        rest = *sizes, recorder.kind.small_mmad_fractals, tuple(matmul.operands), feeds
        plan = TilePlan(matmul.template, matmul.static, tile._replace(offset=0), *rest)
        turns = recorder.section(_record_tile, plan, turns)
        tiles.append(tile)
    return turns, tiles


def probe_region(probe: Probe, region: Region) -> None:
    """Note the panels that a core reads first."""
    template, tiling, tile = region.matmul.template, region.matmul.tiling, region.tile(0, 0)
    panel_depth = tiling["baseK"] * max(tiling["stepKa"], tiling["stepKb"])
    panels = ceil_div(tiling["singleCoreK"], panel_depth)
    k = probe.core_id.block % panels * panel_depth if template.mdl and template.k_reorder else 0
    for name in ("x", "weight"):
        feed = _feed(region, name, tile, 0, 0)
        offset = k if feed.layout == "nk" else k * feed.pitch
        probe.note(feed.argument, region.matmul.operands[name].address + offset * template.element_bytes)
    raise ProbeDone


def _feed(region: Region, name: str, tile: Tile, index: int, other_index: int) -> L1Feed:
    """`index` counts tiles along the operand's own side of the output, and `other_index` along the other."""
    template, tiling = region.matmul.template, region.matmul.tiling
    side, other, letter = ("M", "N", "a") if name == "x" else ("N", "M", "b")
    layout = template.x_layout.replace("m", "n") if name == "x" else template.weight_layout
    source = name, region.matmul.operands[name].place.argument, layout, tiling["Ka" if layout == "nk" else side]
    step, depth = tiling[f"step{side}"], tiling[f"depth{letter.upper()}1"]
    rounds = ceil_div(tiling["singleCoreK"], tiling["baseK"])
    # Tiles are visited in groups of `step` along one side, and each group walks the whole other side. So the grouped
    # side's operand is reused all through a walk, and the other operand only within one step of it.
    grouped = (name == "x") == (tiling["iterateOrder"] == 1)
    seen = other_index > 0 if grouped else other_index % tiling[f"step{other}"] > 0
    if not template.mdl:
        need = rounds * step
        cached = depth if depth >= need and (rounds, depth) != (1, 2) else max(0, depth - 2)
        buffers = max(1, depth - cached)
        cached = min(rounds, max(0, cached - rounds * (index % step) * grouped))
        return L1Feed(*source, tile.rows if name == "x" else tile.columns, 1, buffers, cached, cached * seen)

    step_k, extent, base = tiling[f"stepK{letter}"], tiling[f"singleCore{side}"], tiling[f"base{side}"]
    stays = step_k >= rounds and (seen or index % step > 0 or (other_index > 0 and step * base >= extent))
    panel_rows = min(step * base, extent - index // step * step * base)
    return L1Feed(*source, panel_rows, step_k, max(1, depth // (step * step_k)), 0, rounds * stays)


def _record_tile(recorder: Recorder, plan: TilePlan, turns: tuple[int, ...]) -> tuple[int, ...]:
    """`turns` is the buffer that x, the weight, L0 and L0C each used last."""
    *l1_turns, l0_turn, l0c_turn = turns
    add, template, (_, rows, columns, pitch) = recorder.add, plan.template, plan.tile
    rounds, sums = ceil_div(plan.depth, plan.base_k), f"sums {l0c_turn}"
    add(_work(Overhead, SCALAR, "api_block_cycles", plan.static))
    if "bias" in plan.operands:
        add(_work(Transfer, MTE2, 1, columns * 4, columns * 4, False))
    for index in range(rounds):
        add(_work(Overhead, SCALAR, "mdl_round_cycles" if template.mdl else "norm_round_cycles", plan.static))
        finished = []
        for operand, feed in enumerate(plan.feeds):
            if index >= feed.resident_rounds and index % feed.panel_rounds == 0:
                l1_turns[operand] = (l1_turns[operand] + (index >= feed.cached_rounds)) % feed.buffers
                add(*_fetch(plan, feed, index, l1_turns[operand]))
            if (index + 1) % feed.panel_rounds == 0 or index == rounds - 1:
                finished.append(_work(Signal, MTE1, _buffer(feed, index, l1_turns[operand])))
        l0_turn = (l0_turn + 1) % plan.stages[0]
        depth = min(plan.base_k, plan.depth - index * plan.base_k)
        add(*_round(plan, depth, l0_turn, index == 0, index == rounds - 1, sums), *finished)
        if finished:
            recorder.cut()
    if scaled := "scale" in plan.operands:  # it has one buffer, so MTE2 and later panels wait for the previous store
        add(_work(Await, MTE2, "scale used"))
        add(_work(Transfer, MTE2, 1, columns * 8, columns * 8, False))
        add(_work(Signal, MTE2, "scale ready"), _work(Await, FIXPIPE, "scale ready"))
    add(_work(Await, FIXPIPE, "sums ready"))
    add(_work(Transfer, FIXPIPE, rows, columns * plan.out_bytes, pitch * plan.out_bytes, True))
    add(_work(Signal, FIXPIPE, sums), *[_work(Signal, FIXPIPE, "scale used")] * scaled)
    return *l1_turns, l0_turn, (l0c_turn + 1) % plan.stages[1]


def _buffer(feed: L1Feed, index: int, turn: int) -> str:
    return f"{feed.name} cache" if index < feed.cached_rounds else f"{feed.name} {turn}"


def _fetch(plan: TilePlan, feed: L1Feed, index: int, turn: int) -> Iterator[Work]:
    size = plan.template.element_bytes
    depth = min(feed.panel_rounds * plan.base_k, plan.depth - index * plan.base_k)
    if index == 0 or index >= feed.cached_rounds:  # the cache is one buffer, and is claimed once
        yield _work(Await, MTE2, _buffer(feed, index, turn))
    if feed.layout == "nz":
        shape = ceil_div(depth * size, BLOCK_BYTES), feed.panel_rows * BLOCK_BYTES, feed.pitch * BLOCK_BYTES
        yield _work(Transfer, MTE2, *shape, False, feed.argument)
    else:
        rows, length = (feed.panel_rows, depth) if feed.layout == "nk" else (depth, feed.panel_rows)
        copies = rows if feed.pitch > UINT16 else 1
        copy = _work(Transfer, MTE2, rows // copies, length * size, feed.pitch * size, True, feed.argument)
        yield from [copy] * copies
    yield _work(Signal, MTE2, f"{feed.name} ready")
    yield _work(Await, MTE1, f"{feed.name} ready")


@lru_cache(maxsize=1024)
def _round(plan: TilePlan, depth: int, stage: int, first: bool, last: bool, sums: str) -> list[Work]:
    size, rows, columns = plan.template.element_bytes, round_up(plan.tile.rows, 16), round_up(plan.tile.columns, 16)
    depth = round_up(depth, BLOCK_BYTES // size)
    claim_sums, publish_sums = [_work(Await, CUBE, sums)] * first, [_work(Signal, CUBE, "sums ready")] * last
    # With the unit flag, the fixpipe follows the last Mmad piece by piece, and the next tile's first follows it.
    before, after = (publish_sums, claim_sums) if plan.template.unit_flag else (claim_sums, publish_sums)
    return [
        _work(Await, MTE1, f"operands {stage}"),
        _work(Move, MTE1, rows * depth * size, "L0A"),
        _work(Move, MTE1, columns * depth * size, "L0B"),
        _work(Signal, MTE1, "operands ready"),
        _work(Await, CUBE, "operands ready"),
        *before,
        _work(Multiply, CUBE, rows, columns, depth, size),
        *[_work(Barrier, CUBE)] * (plan.tile.rows // 16 * (plan.tile.columns // 16) < plan.small_mmad_fractals),
        _work(Signal, CUBE, f"operands {stage}"),
        *after,
    ]


_work: Callable[..., Work] = lru_cache(maxsize=4096)(lambda kind, *values: kind(*values))
