"""What cores do to each other's reads: how much goes past the shared L2 to HBM, and which lines they read at once.

A plain matmul's tiles tell which panels it reads, so those are replayed through a cache. Of any other kernel only the
traffic to each operand is known. Reads of one line at one time are served in turn.
"""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain, zip_longest
from math import gcd
from typing import NamedTuple

from ascmm.arithmetic import round_up
from ascmm.hardware import Chip
from ascmm.hardware.architectures import FIXPIPE, MTE2
from ascmm.hardware.rates import LINE_BYTES, retained_share
from ascmm.simulator.call import Call, CoreId, Machine
from ascmm.simulator.memory import Tile
from ascmm.simulator.reading.instruction import Instruction
from ascmm.simulator.reading.lowering import Issue
from ascmm.simulator.work import Multiply, Transfer, Work

Use = tuple[tuple[str, int], float]  # a panel or a tile, and its bytes


def transferred_bytes(counts: Counter[Work], pipe: str) -> int:
    return sum(work.size_bytes * counts[work] for work in counts if isinstance(work, Transfer) and work.pipe == pipe)


def hbm_bytes(stores: list[list[Tile]], counts: Counter[Work], chip: Chip, between_bytes: float) -> float:
    """`stores` has each core's. `between_bytes` is what else passes through L2 between two launches."""
    uses = _uses(stores, counts)
    sizes = dict(uses)
    inputs_bytes = sum(size for (operand, _), size in sizes.items() if operand != "y")
    retained_bytes = inputs_bytes * retained_share(chip, sum(sizes.values()) + between_bytes)
    return max(0, _replay(uses, chip.l2_mib * 2**20) - retained_bytes)


def operand_traffic(
    counts: Mapping[str, Counter[Work]], sizes: Mapping[int, float], chip: Chip, between_bytes: float, bypass: bool
) -> tuple[dict[str, float], float]:
    """The bytes that each kind of core reads from HBM, and the bytes that are written back to it.

    A byte misses once, however often it is read, or with `bypass` each time. An operand that `sizes` lacks is taken to
    be read once. One that the kernel writes and then reads is a workspace, which stays in L2 as far as it fits.
    """
    reads, written, written_first = Counter[tuple[str, int]](), Counter[int](), set[int]()
    for kind, works in counts.items():  # in the order of their first use
        for work, count in works.items():
            if isinstance(work, Transfer) and work.pipe != MTE2:
                written[work.argument] += work.size_bytes * count
                if (kind, work.argument) not in reads:
                    written_first.add(work.argument)
            elif isinstance(work, Transfer) and not bypass:
                reads[kind, work.argument] += work.size_bytes * count
    workspaces = written_first & {argument for _, argument in reads}
    held = {key: min(size, sizes.get(key[1], size)) for key, size in reads.items() if key[1] not in workspaces}
    dirty = {each: min(size, sizes.get(each, 0 if each in workspaces else size)) for each, size in written.items()}

    def overflow(size_bytes: float) -> float:
        return max(0, 1 - chip.l2_mib * 2**20 / max(size_bytes, 1))

    footprint_bytes = sum(held.values()) + sum(dirty.values())
    cold_share = 1 - retained_share(chip, footprint_bytes + between_bytes)
    spilled_share = overflow(sum(dirty[argument] for argument in workspaces))
    missed = {kind: float(bypass and transferred_bytes(works, MTE2)) for kind, works in counts.items()}
    for (kind, argument), size in reads.items():
        missed[kind] += size * spilled_share if argument in workspaces else held[kind, argument] * cold_share
    return missed, sum(dirty.values()) * overflow(footprint_bytes)


def _uses(stores: list[list[Tile]], counts: Counter[Work]) -> list[Use]:
    """A wave of cores at a time, each tile needs a panel of x, one of the weight, and room for itself."""
    tiles = [tile for tile in dict.fromkeys(chain(*zip_longest(*stores))) if tile]
    if not tiles:
        return []
    product_bytes = sum(work.product_bytes * count for work, count in counts.items() if isinstance(work, Multiply))
    areas = Counter((tile.rows, tile.columns) for tile in tiles).items()
    depth_bytes = product_bytes / sum(
        round_up(rows, 16) * round_up(columns, 16) * count for (rows, columns), count in areas
    )
    element_bytes = transferred_bytes(counts, FIXPIPE) / sum(tile.rows * tile.columns for tile in chain(*stores))
    uses: list[Use] = []
    for offset, rows, columns, pitch in tiles:
        row, column = divmod(offset, pitch)
        uses += [(("x", row), rows * depth_bytes), (("weight", column), columns * depth_bytes)]
        uses.append((("y", offset), rows * columns * element_bytes))
    return uses


def _replay(uses: list[Use], free_bytes: float) -> float:
    """The traffic of a least-recently-used cache that starts empty: inputs that miss, and output that is evicted."""
    held: OrderedDict[tuple[str, int], float] = OrderedDict()
    traffic_bytes = 0.0
    for key, size in uses:
        if key in held:
            held.move_to_end(key)
            continue
        held[key] = size
        traffic_bytes += size * (key[0] != "y")
        free_bytes -= size
        while free_bytes < 0:
            (operand, _), evicted = held.popitem(last=False)
            traffic_bytes += evicted * (operand == "y")
            free_bytes += evicted
    return traffic_bytes


class ReadPattern(NamedTuple):
    """How the cube cores read one operand, judged by the first copy that each makes of it."""

    readers: float = 1  # the cores that read one line together, on average
    start_bytes: int = LINE_BYTES  # the power of two, up to a line, on which all those copies start


def read_patterns(call: Call) -> dict[int, ReadPattern]:
    """By the operand's place among the kernel's arguments."""
    starts: dict[int, list[int]] = {}
    for block in range(call.blocks):
        probe = Probe(call, call.core_ids(block)[0])
        with suppress(ProbeDone):
            call.program.run(probe)
        for argument, address in probe.starts.items():
            starts.setdefault(argument, []).append(address)
    return {argument: ReadPattern(_readers(each), gcd(LINE_BYTES, *each)) for argument, each in starts.items()}


def _readers(addresses: list[int]) -> float:
    return sum(count**2 for count in Counter(each // LINE_BYTES for each in addresses).values()) / len(addresses)


class ProbeDone(Exception):
    """Stops a kernel once its first reads are known."""


class Probe(Machine):
    """Runs a kernel as far as its first multiplication."""

    def __init__(self, call: Call, core_id: CoreId) -> None:
        super().__init__(call, core_id)
        self.starts: dict[int, int] = {}

    def code(self, issue: Issue) -> str:
        if issue.memories[1:] == ("GM",) or issue.memories[:1] == ("L0C",):
            return f"machine.run({issue.instruction}, {issue.addresses[1]})"
        return ""

    def note(self, argument: int, address: int) -> None:
        self.starts.setdefault(argument, address)

    def run(self, instruction: Instruction, *addresses: int) -> None:
        work = instruction.work
        if isinstance(work, Transfer) and work.pipe == MTE2:
            self.note(work.argument, *addresses)
        if isinstance(work, Multiply) and len(self.starts) > 1:  # a bias may be multiplied before any panel is read
            raise ProbeDone
