"""What each instruction costs, in cycles. The simulator and the closed-form estimate both charge these."""

from typing import NamedTuple

from ascmm.hardware import Chip, Profile
from ascmm.search_spaces.arithmetic import Number, least, where

# Published by CANN's performance tests and case studies, and so not fitted.
MOVE_CYCLES = 2
MOVE_LATENCY_CYCLES = 28
STATIC_SCALAR_SHARE = 0.6  # of the Matmul API's scalar time, with its tiling fixed at compile time
FULL_L2_MIB = 192
LINE_BYTES = 512
PIECE_BYTES = 128  # the least that a transfer moves


class Run(NamedTuple):
    """A transfer's shape in global memory."""

    rows: Number
    row_bytes: Number
    pitch_bytes: Number
    converts: bool


def launch_us(profile: Profile, blocks: Number) -> Number:
    return profile.launch_us + profile.launch_per_block_us * blocks


def load_cycles(
    chip: Chip, profile: Profile, run: Run, cores: Number, miss_share: Number, crowding: Number
) -> Number:
    """GM to L1, while `cores` do the same: bound by the core's own engine, by L2 or by HBM."""
    lines, size_bytes = _footprint(run)
    rate = profile.convert_bytes_per_cycle if run.converts else profile.copy_bytes_per_cycle
    own = lines * profile.load_line_cycles + size_bytes / rate
    own = own * where(run.pitch_bytes % 32 == 0, 1, profile.unaligned_slowdown)
    l2 = size_bytes * cores / (profile.l2_bytes_per_cycle * l2_share(chip))
    hbm_bytes_per_cycle = chip.hbm_gb_s * 1e3 / chip.clock_mhz * profile.hbm_efficiency
    hbm = (size_bytes + lines * profile.hbm_line_bytes) * miss_share * cores / hbm_bytes_per_cycle
    return profile.load_cycles + _bottleneck(own, l2 * (1 + crowding * profile.crowding_slowdown), hbm)


def store_cycles(chip: Chip, profile: Profile, run: Run, cores: Number) -> Number:
    lines, size_bytes = _footprint(run)
    own = lines * profile.store_line_cycles + size_bytes / profile.store_bytes_per_cycle
    return _bottleneck(own, size_bytes * cores / (profile.l2_write_bytes_per_cycle * l2_share(chip)))


def move_cycles(chip: Chip, size_bytes: Number, to_l0a: bool) -> Number:
    return MOVE_CYCLES + size_bytes / (chip.l0a_bytes_per_cycle if to_l0a else chip.l0b_bytes_per_cycle)


def multiply_cycles(chip: Chip, profile: Profile, macs: Number, element_bytes: int) -> Number:
    return profile.mmad_cycles + macs / chip.macs_per_cycle(element_bytes)


def l2_share(chip: Chip) -> float:
    """A chip with less L2 has fewer of its slices, and so less of its bandwidth."""
    return chip.l2_mib / FULL_L2_MIB


def _footprint(run: Run) -> tuple[Number, Number]:
    """The lines that a transfer touches and the bytes that it occupies, on average over its rows' alignments."""
    alignment = least(run.pitch_bytes & -run.pitch_bytes, LINE_BYTES)

    def touched(unit: int) -> Number:
        step = least(alignment, unit)
        return run.rows * (-(-run.row_bytes // step) * step + unit - step) / unit

    return touched(LINE_BYTES), touched(PIECE_BYTES) * PIECE_BYTES


def _bottleneck(*cycles: Number) -> Number:
    """Close to the largest, but queues build up before a resource is full."""
    return sum(each**4 for each in cycles) ** 0.25
