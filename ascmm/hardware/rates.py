"""What each instruction costs, in cycles. The simulator and the closed-form estimate both charge these."""

from typing import NamedTuple

from ascmm.arithmetic import Number, least, most, round_up, where
from ascmm.hardware.architectures import BLOCK_BYTES
from ascmm.hardware.chips import Chip
from ascmm.hardware.profiles import Profile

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
PIECE_BYTES = 128  # the least that a transfer to or from UB moves
LEAST_REQUEST_BYTES = 64  # however badly a row starts: asc-devkit's copies at an odd pitch take eight requests a line
LONGEST_JOINED_ROW_BYTES = 384  # CANN's own matmul leaves rows up to this length to the copy, if they have no gaps
FULL_CROWD = 24  # the most cube cores of any 910B


class TransferShape(NamedTuple):
    """A transfer's shape in global memory."""

    rows: Number
    row_bytes: Number
    pitch_bytes: Number
    converts: bool
    start_bytes: Number = LINE_BYTES  # its start, or any number of which that is a multiple


def launch_us(profile: Profile, blocks: Number, mixed: Number = False) -> Number:
    return profile.launch_us + profile.launch_per_block_us * blocks + profile.mixed_launch_us * mixed


def load_cycles(
    chip: Chip, profile: Profile, shape: TransferShape, cores: Number, miss_share: Number, readers: Number
) -> Number:
    """GM to L1, while `cores` do the same and `readers` of them want the same lines.

    It is bound by the core's own engine, by L2 or by HBM.
    """
    size_bytes = shape.rows * shape.row_bytes
    streaming = size_bytes / profile.load_bytes_per_cycle
    # Rows that lie a large power of two apart fall into few of L2's slices.
    conflicts = (shape.rows > 1) * _lowest_bit(shape.pitch_bytes) / profile.conflict_pitch_bytes
    own = streaming * (1 + conflicts if shape.converts else 1 / PLAIN_COPY_SPEEDUP)
    own = _bottleneck(own, _requests(shape) * profile.load_line_cycles)
    own = own * (1 + (readers - 1) / (FULL_CROWD - 1) * profile.crowding_slowdown)
    own = own + streaming * least(miss_share, 1) * profile.miss_slowdown
    shared = _shared_load_cycles(chip, profile, shape, size_bytes, cores, miss_share)
    return profile.load_cycles + _bottleneck(own, *shared)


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


def move_cycles(chip: Chip, profile: Profile, size_bytes: Number, to_l0a: bool, refill_share: Number) -> Number:
    """L1 to L0. For each byte that it reads, `refill_share` bytes come into L1 and hold it up."""
    rate = (chip.l0a_bytes_per_cycle if to_l0a else chip.l0b_bytes_per_cycle) * profile.mte1_efficiency
    return MOVE_CYCLES + size_bytes / rate + size_bytes * refill_share / profile.l1_write_bytes_per_cycle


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
    rows, row_bytes, pitch_bytes, converts, _ = shape
    apart = (rows > 1) & (pitch_bytes != row_bytes)
    joined = where(apart, rows, 1), where(apart, row_bytes, rows * row_bytes), where(apart, pitch_bytes, LINE_BYTES)
    return TransferShape(*joined, converts)


def _requests(shape: TransferShape) -> Number:
    """A plain copy asks for each line that it touches. One that converts cuts its rows into equal, aligned requests.

    So a row of 512 bytes takes one request if it starts on a line, and eight if it starts 64 bytes later. One of 96
    bytes takes three.
    """
    if not shape.converts:
        return _touched(shape, LINE_BYTES)
    starts = where(shape.rows > 1, shape.pitch_bytes, 0) | shape.start_bytes | LINE_BYTES
    request_bytes = least(
        most(_lowest_bit(starts), LEAST_REQUEST_BYTES), most(_lowest_bit(shape.row_bytes), BLOCK_BYTES)
    )
    gapless = (shape.row_bytes == shape.pitch_bytes) & (shape.row_bytes % BLOCK_BYTES == 0)
    joined = gapless & (shape.row_bytes <= LONGEST_JOINED_ROW_BYTES)
    return shape.rows * where(joined, shape.row_bytes / LINE_BYTES, most(1, shape.row_bytes / request_bytes))


def _lowest_bit(value: Number) -> Number:
    return value & -value


def _alignment(shape: TransferShape) -> Number:
    """The power of two, up to a line, on which every row starts."""
    return _lowest_bit(shape.pitch_bytes | shape.start_bytes | LINE_BYTES)


def _touched(shape: TransferShape, unit_bytes: int) -> Number:
    """The aligned units that a transfer touches, on average over where its rows start."""
    step = least(_alignment(shape), unit_bytes)
    return shape.rows * (round_up(shape.row_bytes, step) + unit_bytes - step) / unit_bytes


def _bottleneck(*cycles: Number) -> Number:
    """Close to the largest, but queues build up before a resource is full."""
    return sum(each**6.0 for each in cycles) ** (1 / 6)
