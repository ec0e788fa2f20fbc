"""What each instruction costs, in cycles. The simulator and the closed-form estimate both charge these."""

from typing import NamedTuple

from ascmm.arithmetic import Number, least, round_up, where
from ascmm.hardware import Chip, Profile

# Published by CANN's performance tests and case studies, and so not fitted.
MOVE_CYCLES = 2
MOVE_LATENCY_CYCLES = 28
MMAD_LATENCY_CYCLES = 53
PLAIN_COPY_SPEEDUP = 1.2  # over a copy that converts row-major to NZ
STATIC_SCALAR_SHARE = 0.6  # of the Matmul API's scalar time, with its tiling fixed at compile time
LEAST_VECTOR_CYCLES = 3
RAGGED_COUNT_CYCLES = 16
SCALAR_UB_CYCLES = 10  # of one value: a scalar add in the case studies takes 34 for two reads and a write

# Published decode times do not jump where the weights outgrow L2, but rise between these multiples of its size.
RETENTION_RANGE = 0.4, 1.7
FULL_L2_MIB = 192
LINE_BYTES = 512
PIECE_BYTES = 128  # the least that a transfer moves


class TransferShape(NamedTuple):
    """A transfer's shape in global memory."""

    rows: Number
    row_bytes: Number
    pitch_bytes: Number
    converts: bool


def launch_us(profile: Profile, blocks: Number) -> Number:
    return profile.launch_us + profile.launch_per_block_us * blocks


def load_cycles(
    chip: Chip, profile: Profile, shape: TransferShape, cores: Number, miss_share: Number, crowding: Number
) -> Number:
    """GM to L1, while `cores` do the same: bound by the core's own engine, by L2 or by HBM."""
    lines, size_bytes = _touched(shape, LINE_BYTES), _touched(shape, PIECE_BYTES) * PIECE_BYTES
    rate = profile.load_bytes_per_cycle * (1 if shape.converts else PLAIN_COPY_SPEEDUP)
    own = _bottleneck(lines * profile.load_line_cycles, size_bytes / rate)
    own = own * (1 + crowding * profile.crowding_slowdown + least(miss_share, 1) * profile.miss_slowdown)
    return profile.load_cycles + _bottleneck(
        own, *_shared_load_cycles(chip, profile, shape, size_bytes, cores, miss_share)
    )


def store_cycles(chip: Chip, profile: Profile, shape: TransferShape, cores: Number) -> Number:
    """L0C to GM. A row that does not start on a line costs L2 far more than its bytes."""
    size_bytes = shape.rows * shape.row_bytes
    own = _bottleneck(shape.rows * profile.store_row_cycles, size_bytes / profile.store_bytes_per_cycle)
    return _bottleneck(own, _shared_store_cycles(chip, profile, shape, cores))


def ub_load_cycles(chip: Chip, profile: Profile, shape: TransferShape, cores: Number, miss_share: Number) -> Number:
    """GM to UB, as `load_cycles`."""
    size_bytes = _touched(shape := _joined(shape), PIECE_BYTES) * PIECE_BYTES
    own = profile.ub_copy_cycles + size_bytes / profile.ub_load_bytes_per_cycle
    return _bottleneck(own, *_shared_load_cycles(chip, profile, shape, size_bytes, cores, miss_share))


def ub_store_cycles(chip: Chip, profile: Profile, shape: TransferShape, cores: Number) -> Number:
    """UB to GM, as `store_cycles`."""
    size_bytes = _touched(shape := _joined(shape), PIECE_BYTES) * PIECE_BYTES
    own = profile.ub_copy_cycles + size_bytes / profile.ub_store_bytes_per_cycle
    return _bottleneck(own, _shared_store_cycles(chip, profile, shape, cores))


def hbm_bytes_per_cycle(chip: Chip, profile: Profile) -> float:
    return chip.hbm_gb_s * 1e3 / chip.clock_mhz * profile.hbm_efficiency


def move_cycles(chip: Chip, profile: Profile, size_bytes: Number, to_l0a: bool) -> Number:
    rate = chip.l0a_bytes_per_cycle if to_l0a else chip.l0b_bytes_per_cycle
    return MOVE_CYCLES + size_bytes / (rate * profile.mte1_efficiency)


def multiply_cycles(chip: Chip, profile: Profile, macs: Number, element_bytes: int) -> Number:
    return profile.mmad_cycles + macs / chip.macs_per_cycle(element_bytes)


def l2_share(chip: Chip) -> float:
    """A chip with less L2 has fewer of its slices, and so less of its bandwidth."""
    return chip.l2_mib / FULL_L2_MIB


def retained_share(chip: Chip, cycle_bytes: float) -> float:
    """How much of its data a launch finds in L2, if that data comes round once in every `cycle_bytes`."""
    all_kept, none_kept = RETENTION_RANGE
    return min(1, max(0, (none_kept - cycle_bytes / (chip.l2_mib * 2**20)) / (none_kept - all_kept)))


def _shared_load_cycles(
    chip: Chip, profile: Profile, shape: TransferShape, size_bytes: Number, cores: Number, miss_share: Number
) -> tuple[Number, Number]:
    """The time that L2 and HBM each need to serve this load to all cores."""
    l2 = size_bytes * cores / (profile.l2_bytes_per_cycle * l2_share(chip))
    hbm = (size_bytes + shape.rows * profile.hbm_row_bytes) * miss_share * cores / hbm_bytes_per_cycle(chip, profile)
    return l2, hbm


def _shared_store_cycles(chip: Chip, profile: Profile, shape: TransferShape, cores: Number) -> Number:
    unaligned_share = 1 - _alignment(shape) / LINE_BYTES
    l2_cycles_per_byte = (
        1 / profile.l2_write_bytes_per_cycle + unaligned_share / profile.unaligned_write_bytes_per_cycle
    )
    return shape.rows * shape.row_bytes * cores * l2_cycles_per_byte / l2_share(chip)


def _joined(shape: TransferShape) -> TransferShape:
    """Rows without gaps are one long row, which is taken to start on a line."""
    rows, row_bytes, pitch_bytes, converts = shape
    apart = (rows > 1) & (pitch_bytes != row_bytes)
    joined = where(apart, rows, 1), where(apart, row_bytes, rows * row_bytes), where(apart, pitch_bytes, LINE_BYTES)
    return TransferShape(*joined, converts)


def _alignment(shape: TransferShape) -> Number:
    """The power of two, up to a line, on which every row starts."""
    return least(shape.pitch_bytes & -shape.pitch_bytes, LINE_BYTES)


def _touched(shape: TransferShape, unit_bytes: int) -> Number:
    """The aligned units that a transfer touches, on average over where its rows start."""
    step = least(_alignment(shape), unit_bytes)
    return shape.rows * (round_up(shape.row_bytes, step) + unit_bytes - step) / unit_bytes


def _bottleneck(*cycles: Number) -> Number:
    """Close to the largest, but queues build up before a resource is full."""
    return sum(each**6.0 for each in cycles) ** (1 / 6)
