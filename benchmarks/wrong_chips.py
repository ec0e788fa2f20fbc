"""Made-up chips for which the search's cost model is wrong in form, and not only in its constants.

Each has one effect that neither the simulator nor the cost model knows, and every rate off by a random factor between
1/2 and 2.
"""

import random
from dataclasses import asdict

from ascmm.hardware import SHIPPED_PROFILE, Profile
from ascmm.hardware.architectures import MTE2
from ascmm.hardware.rates import LINE_BYTES
from ascmm.simulator import Timing


class CopyCliff(Timing):
    """A load of more than 32 KiB takes twice as long."""

    def _transfer_cycles(self, kind, work):
        busy, latency = super()._transfer_cycles(kind, work)
        return busy * (2 if work.pipe == MTE2 and work.size_bytes > 2**15 else 1), latency


class LongRows(Timing):
    """Each line of a row after its first adds half to the time of a load."""

    def _transfer_cycles(self, kind, work):
        busy, latency = super()._transfer_cycles(kind, work)
        further_lines = max(0, work.row_bytes / LINE_BYTES - 1) if work.pipe == MTE2 and work.converts else 0
        return busy * (1 + further_lines / 2), latency


class PowerCap(Timing):
    """With more than 16 cores at work, the chip slows down by half."""

    def __init__(self, activity, profile):
        super().__init__(activity, profile)
        self.latency_us *= 1.5 if activity.blocks > 16 else 1


def wrong_rates(seed):
    chance = random.Random(seed)
    constants = asdict(SHIPPED_PROFILE)
    for name in constants:
        if name.endswith(("_cycles", "_us", "_per_cycle", "_efficiency")):
            constants[name] *= 2 ** chance.uniform(-1, 1)
    return Profile(**constants)


WRONG_CHIPS = {timing: wrong_rates(seed) for seed, timing in enumerate((CopyCliff, LongRows, PowerCap))}


def latencies_us(simulation):
    """On each of the chips."""
    return [timing(simulation.activity, profile).latency_us for timing, profile in WRONG_CHIPS.items()]
