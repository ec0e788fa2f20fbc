"""CANN's Matmul API, whose code lives in headers that the IR does not show: its state, limits and numbers.

This checks a kernel's offsets and tiling, and not CANN's code. `schedule` models its timing.
"""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ascmm.arithmetic import ceil_div, round_up
from ascmm.hardware import BLOCK_BYTES, FRACTAL_BYTES, FRACTAL_ROWS, Chip
from ascmm.simulator.call import Machine
from ascmm.simulator.faults import Fault, Unsupported
from ascmm.simulator.instructions.products import dequantise, exact_product
from ascmm.simulator.memory import NUMPY_DTYPES, Place, Rows, Tile
from ascmm.simulator.reading.instruction import UINT16
from ascmm.simulator.running.core import Core

POSITIVE_FIELDS = "baseM baseN baseK depthA1 depthB1 stepM stepN stepKa stepKb dbL0A dbL0B dbL0C"
Tiling = dict[str, int]  # the fields of CANN's TCubeTiling


class Template(NamedTuple):
    """The template arguments of a Matmul object."""

    element_bytes: int
    weight_layout: str
    mdl: bool
    unit_flag: bool
    k_reorder: bool
    long_rows: bool
    static_sizes: tuple[int, ...]  # base M, N and K, then the region's; zeros for a run-time tiling
    x_layout: str = "mk"


class Operand(NamedTuple):
    place: Place
    address: int


@dataclass
class MatmulState:
    template: Template
    tiling: Tiling
    static: bool
    operands: dict[str, Operand] = field(default_factory=dict)
    used: bool = False  # it has run a region since it was registered or ended
    steps: list[tuple[int, int]] = field(default_factory=list)  # of an `iterate` loop: the tiles, from the current one

    def set_sizes(self, **sizes: int) -> None:
        self.tiling = self.tiling | {name: size for name, size in sizes.items() if size != -1}

    def set_operand(self, name: str, place: Place, address: int, transposed: int | None = None) -> None:
        """The object's types only allow a transposed operand. This call says whether it is one."""
        self.operands = self.operands | {name: Operand(place, address)}
        if transposed is not None and name == "x":
            self.template = self.template._replace(x_layout="km" if transposed else "mk")
        if transposed is not None and name == "weight" and self.template.weight_layout != "nz":
            self.template = self.template._replace(weight_layout="nk" if transposed else "kn")

    def disable_bias(self) -> None:
        self.operands = {name: each for name, each in self.operands.items() if name != "bias"}

    def start_iterating(self) -> int:
        self.steps = list(_tile_order(self.tiling))
        return len(self.steps)

    def next_tile(self) -> None:
        del self.steps[0]

    def end(self) -> None:
        self.used = False

    def next_region(self, location: str, output: Operand, *, whole: bool) -> "Region":
        if not whole and not self.steps:
            raise Unsupported(f"get_tensor_c outside `with matmul.iterate()` ({location})")
        x_pitch = self.tiling["M" if self.template.x_layout == "km" else "Ka"]
        pitch = max(x_pitch, self.tiling["N"] if self.template.weight_layout == "kn" else 0)
        if pitch > UINT16 and not self.template.long_rows:
            raise Fault(location, f"a row pitch of {pitch} is cut to 16 bits without intrinsics_check")
        _refuse_what_cann_gets_wrong(location, self)
        self.used = True
        return Region(location, copy(self), output, None if whole else self.steps[0])


class Region(NamedTuple):
    """The part of the output that one `iterate_all` computes or, with `only`, one tile of that."""

    location: str
    matmul: MatmulState
    output: Operand
    only: tuple[int, int] | None = None

    def tile_indices(self) -> list[tuple[int, int]]:
        return [self.only] if self.only else list(_tile_order(self.matmul.tiling))

    def tile(self, row: int, column: int) -> Tile:
        tiling = self.matmul.tiling
        top, left = row * tiling["baseM"], column * tiling["baseN"]
        rows = min(tiling["baseM"], tiling["singleCoreM"] - top)
        columns = min(tiling["baseN"], tiling["singleCoreN"] - left)
        start = self.output.address // self.output.place.element_bytes
        pitch = tiling.get("Kc") or tiling["N"]
        return Tile(start + top * pitch + left, rows, columns, pitch)

    def without_addresses(self) -> "RegionShape":
        matmul, places = self.matmul, (each.place for each in (self.output, *self.matmul.operands.values()))
        state = tuple(matmul.operands), matmul.template, tuple(matmul.tiling.items()), matmul.static
        return RegionShape(self.location, tuple(places), *state, self.only)


class RegionShape(NamedTuple):
    """What regions that differ only in their addresses share."""

    location: str
    places: tuple[Place, ...]  # of the output, and then of the `operands`
    operands: tuple[str, ...]
    template: Template
    tiling: tuple[tuple[str, int], ...]
    static: bool
    only: tuple[int, int] | None

    def at(self, addresses: Iterable[int]) -> Region:
        output, *operands = map(Operand, self.places, addresses)
        named = dict(zip(self.operands, operands, strict=True))
        matmul = MatmulState(self.template, dict(self.tiling), self.static, named)
        return Region(self.location, matmul, output, self.only)


def _tile_order(tiling: Tiling) -> Iterator[tuple[int, int]]:
    """The (row, column) index of each tile (CANN's base block), in the order of the schedule."""
    down, across = (ceil_div(tiling[f"singleCore{side}"], tiling[f"base{side}"]) for side in "MN")
    along_n = tiling["iterateOrder"] == 1
    walked, grouped, group_step = (across, down, tiling["stepM"]) if along_n else (down, across, tiling["stepN"])
    for group in range(0, grouped, group_step):
        for walk in range(walked):
            for member in range(group, min(group + group_step, grouped)):
                yield (member, walk) if along_n else (walk, member)


def register(location: str, template: Template, machine: Machine, tiling: Tiling | None = None) -> None:
    if tiling is None and not all(template.static_sizes):
        raise Fault(location, "the Matmul object has no tiling, so CANN never initialises it")
    checked = dict(tiling) if tiling else _static_tiling(template, machine.call.chip)
    # PyAsc's own tests leave these at 0, and pass on devices. Only MDL reads the steps along K.
    optional = ("dbL0A", "dbL0B", "dbL0C", *(() if template.mdl else ("stepKa", "stepKb")))
    checked |= {name: checked[name] or 1 for name in optional}
    _check_tiling(location, template, checked, machine.call.chip)
    machine.matmul = MatmulState(template, checked, static=tiling is None)


def compute(core: Core, region: Region) -> None:
    place = region.output.place
    for tile, sums in products(core, region):
        core.store(region.location, place, tile.offset * place.element_bytes, tile.pitch, sums)


def products(core: Core, region: Region) -> Iterator[tuple[Tile, np.ndarray]]:
    """The region's product, a tile at a time."""
    template, tiling, operands = region.matmul.template, region.matmul.tiling, region.matmul.operands
    depth, group = tiling["singleCoreK"], BLOCK_BYTES // template.element_bytes

    def read(name: str, offset: int, rows: int, pitch: int, length: int) -> np.ndarray:
        if name not in operands:
            raise Fault(region.location, f"the Matmul object was given no {name}")
        place, address = operands[name]
        size = place.element_bytes
        data = core.rows(region.location, place, Rows(address + offset * size, rows, pitch * size, length * size))
        return data.view(NUMPY_DTYPES[place.dtype])

    def panel(name: str, layout: str, first: int, lines: int, side: str, k: str) -> np.ndarray:
        """So many rows of x or columns of the weight, as [lines, depth]. `side` and `k` name the tiling's sizes."""
        if layout.endswith("k"):
            return read(name, first * tiling[k], lines, tiling[k], depth)
        if layout != "nz":
            return read(name, first, depth, tiling[side], lines).T
        groups = read(name, first * group, ceil_div(depth, group), round_up(tiling[side], 16) * group, lines * group)
        return groups.reshape(-1, lines, group).transpose(1, 0, 2).reshape(lines, -1)[:, :depth]

    for row, column in region.tile_indices():
        tile, top, left = region.tile(row, column), row * tiling["baseM"], column * tiling["baseN"]
        if core.wanted is None or tile in core.wanted:
            x = panel("x", template.x_layout, top, tile.rows, "M", "Ka")
            sums = exact_product(x, panel("weight", template.weight_layout, left, tile.columns, "N", "Kb"))
            if tiling["isBias"] and "bias" in operands:
                sums += read("bias", left, 1, 0, tile.columns)
            if "scale" in operands:
                sums = dequantise(sums, read("scale", left, 1, 0, tile.columns))
            yield tile, sums


def _refuse_what_cann_gets_wrong(location: str, matmul: MatmulState) -> None:
    """From the headers of CANN 8.5.0 and 9.0.0: utils/matmul_utils.h and scheduler/base/scheduler_mdl_base.h."""
    template, tiling = matmul.template, matmul.tiling
    if matmul.static and matmul.used:
        base_m, _, base_k, region_m, _, region_k = template.static_sizes
        if region_k <= base_k and region_m <= base_m:
            reason = "with a static tiling of one base block along M and K, CANN keeps the first region's operands"
            raise Fault(location, f"{reason} in L0: call end() after each iterate_all")
    shares_panel = (matmul.static or tiling["stepN"] > 1) and tiling["singleCoreN"] > tiling["baseN"]
    rounds_offsets = template.mdl and template.element_bytes == 1 and template.weight_layout != "kn"
    if shares_panel and rounds_offsets and tiling["baseN"] % BLOCK_BYTES:
        reason = "MDL rounds a block's place in an int8 weight panel up to 32 columns"
        raise Fault(location, f"{reason}, but baseN is {tiling['baseN']}")


def _static_tiling(template: Template, chip: Chip) -> Tiling:
    base_m, base_n, base_k, m, n, k = template.static_sizes
    x, weight = (
        Side(edge, ceil_div(extent, edge), edge * base_k * template.element_bytes)
        for edge, extent in ((base_m, m), (base_n, n))
    )
    rounds, room_bytes = ceil_div(k, base_k), chip.l1_bytes - base_n * COLUMN_BYTES
    a, b = choose_panels(x, weight, rounds, room_bytes, template.weight_layout == "kn" or base_m > base_n)
    tiling = {"baseM": base_m, "baseN": base_n, "baseK": base_k, "singleCoreM": m, "singleCoreN": n, "singleCoreK": k}
    tiling |= {"M": m, "N": n, "Ka": k, "Kb": k, "isBias": 1, "dbL0C": 1}
    tiling |= {"stepM": a.step, "stepKa": a.step_k, "depthA1": a.step * a.step_k * a.buffers}
    tiling |= {"stepN": b.step, "stepKb": b.step_k, "depthB1": b.step * b.step_k * b.buffers}
    tiling |= {
        "dbL0A": 1 + (2 * x.block_bytes <= chip.l0a_bytes),
        "dbL0B": 1 + (2 * weight.block_bytes <= chip.l0b_bytes),
    }
    # The walk goes along N if that reloads less: only an operand whose panel spans K can stay.
    x_reloads, weight_reloads = m * ceil_div(weight.blocks, b.step), n * ceil_div(x.blocks, a.step)
    along_n = a.step_k == rounds and (b.step_k < rounds or m + weight_reloads < n + x_reloads)
    return tiling | {"iterateOrder": int(along_n)}


def _check_tiling(location: str, template: Template, tiling: Tiling, chip: Chip) -> None:
    for name in POSITIVE_FIELDS.split():
        if tiling[name] < 1:
            raise Fault(location, f"the tiling's {name} is {tiling[name]}")
    width = round_up(tiling["baseN"], BLOCK_BYTES // template.element_bytes if template.weight_layout == "kn" else 16)
    a_bytes, b_bytes = (edge * tiling["baseK"] * template.element_bytes for edge in (tiling["baseM"], width))
    stages = min(tiling["dbL0A"], tiling["dbL0B"])
    for memory, used, size in (
        ("L0A", a_bytes * stages, chip.l0a_bytes),
        ("L0B", b_bytes * stages, chip.l0b_bytes),
        ("L0C", tiling["baseM"] * tiling["baseN"] * 4 * tiling["dbL0C"], chip.l0c_bytes),
        ("L1", a_bytes * tiling["depthA1"] + b_bytes * tiling["depthB1"], chip.l1_bytes),
    ):
        if used > size:
            raise Fault(location, f"overflow: the tiling needs {used} bytes of {memory}, which has {size}")


LEAST_PANEL_FRACTALS = 32
COLUMN_BYTES = 12  # it sets aside a bias and a scale for each column, used or not


class Side(NamedTuple):
    """One operand of a region."""

    edge: int  # of a base block
    blocks: int  # along its side of the output
    block_bytes: int


class Panels(NamedTuple):
    step: int  # base blocks along the operand's side of the output
    step_k: int
    buffers: int


def choose_panels(x: Side, weight: Side, rounds: int, room_bytes: int, x_first: bool) -> tuple[Panels, Panels]:
    """How CANN fills L1 for a static tiling, after its matmul_constant_tiling_impl.h (8.5.0).

    All of both operands if they fit, else all of one. Otherwise one gets deep panels and the other the rest.
    """
    x_bytes, weight_bytes = (side.blocks * rounds * side.block_bytes for side in (x, weight))
    if x_bytes + weight_bytes <= room_bytes:
        return Panels(x.blocks, rounds, 1), Panels(weight.blocks, rounds, 1)
    # CANN stops deepening the streamed panel once MTE1 has this many rounds of work in it.
    groups = x.block_bytes // (x.edge * BLOCK_BYTES)
    moves = (groups if weight.edge > FRACTAL_ROWS else 1) + (x.edge // FRACTAL_ROWS if groups > 1 else 1)

    def streamed(side: Side, room_bytes: int) -> Panels:
        buffers = 2 if 2 * side.block_bytes <= room_bytes else 1
        fitting = room_bytes // (buffers * side.block_bytes)
        enough = max(ceil_div(LEAST_PANEL_FRACTALS, side.block_bytes // FRACTAL_BYTES), LEAST_PANEL_FRACTALS // moves)
        step_k = _divisor(rounds, min(fitting, enough))
        return Panels(_divisor(side.blocks, fitting // rounds) if step_k == rounds else 1, step_k, buffers)

    if x_bytes + weight.block_bytes <= room_bytes:
        return Panels(x.blocks, rounds, 1), streamed(weight, room_bytes - x_bytes)
    if weight_bytes + x.block_bytes <= room_bytes:
        return streamed(x, room_bytes - weight_bytes), Panels(weight.blocks, rounds, 1)

    first, second = (x, weight) if x_first else (weight, x)
    deep = _divisor(rounds, (room_bytes - 2 * second.block_bytes) // (2 * first.block_bytes))
    # CANN divides what is left by the groups of a base block twice too often, so as a rule this is 1.
    shallow = _divisor(deep, (room_bytes - 2 * deep * first.block_bytes) // (2 * second.block_bytes * groups**2))
    return (Panels(1, deep, 2), Panels(1, shallow, 2)) if x_first else (Panels(1, shallow, 2), Panels(1, deep, 2))


def _divisor(count: int, limit: int) -> int:
    """The largest within the limit, or 1."""
    return next((each for each in range(min(limit, count), 1, -1) if count % each == 0), 1)
