"""The timing constants that are fitted to measurements: shipped in `data/`, or written by `ascmm calibrate`."""

import json
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

from ascmm.errors import InputError
from ascmm.hardware.architectures import ARCHITECTURES
from ascmm.hardware.chips import DATA, chip


@dataclass(frozen=True)
class Profile:
    # Launch and issue
    launch_us: float
    launch_per_block_us: float
    issue_cycles: float  # of the scalar unit, for each instruction
    flag_cycles: float  # from a set to its wait
    # On the core
    mmad_cycles: float  # beyond an Mmad's multiplications
    mte1_efficiency: float  # of the published rates from L1 to L0
    # The Matmul API's scalar code
    api_start_cycles: float
    api_region_cycles: float
    api_block_cycles: float
    norm_round_cycles: float
    mdl_round_cycles: float
    # One core's loads
    memory_latency_cycles: float
    load_cycles: float  # for each copy
    load_line_cycles: float  # for each request, of a 512-byte line or less
    load_bytes_per_cycle: float
    crowding_slowdown: float  # when 24 cores read the same lines
    miss_slowdown: float  # when the data comes from HBM
    # One core's stores
    store_row_cycles: float
    store_bytes_per_cycle: float
    # Shared by all cores
    l2_bytes_per_cycle: float
    l2_write_bytes_per_cycle: float
    unaligned_write_bytes_per_cycle: float  # for rows that start inside a line
    hbm_efficiency: float  # of the published bandwidth
    hbm_row_bytes: float  # what each row of a copy costs beyond its own bytes
    conflict_pitch_bytes: float  # rows this far apart are copied at half the rate
    l1_write_bytes_per_cycle: float  # MTE1 waits while L1 is written
    # Vector cores, and kernels that use them
    mixed_launch_us: float  # more, to start both kinds of core
    ub_latency_cycles: float  # of a copy that finds its data in L2
    ub_miss_cycles: float  # more, if the data comes from HBM
    ub_copy_cycles: float  # for each copy
    ub_load_bytes_per_cycle: float
    ub_store_bytes_per_cycle: float
    write_back_cost: float  # of a byte that HBM takes, in bytes that it gives
    vector_latency_cycles: float  # which shows wherever a barrier or a flag follows
    scalar_read_cycles: float  # from GM, through the scalar unit's cache
    cross_core_cycles: float  # from a set to its wait on another core

    def to_json(self) -> str:
        return json.dumps({name: float(f"{value:.4g}") for name, value in asdict(self).items()}, indent=2)


def load_profile(path: Path | str) -> Profile:
    """Read a profile that `ascmm calibrate` wrote. A constant that it lacks takes the shipped value."""
    try:
        values = json.loads(Path(path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: cannot read this profile: {error}") from error
    if not values or not isinstance(values, dict):
        raise InputError(f"{path}: not a profile, which is a JSON object of timing constants")
    if unknown := values.keys() - {constant.name for constant in fields(Profile)}:
        raise InputError(f"{path}: not a profile, or a newer ascmm's; unknown constants: {', '.join(sorted(unknown))}")
    for name, value in values.items():
        if type(value) not in (int, float) or not 0 < value < 1e9:
            raise InputError(f"{path}: {name} must be a positive number, not {value!r}")
    return replace(SHIPPED_PROFILE, **values)


SHIPPED_PROFILE = Profile(**json.loads((DATA / "profile.json").read_bytes()))
SHIPPED_PROFILES = {name: load_profile(DATA / each.profile) for name, each in ARCHITECTURES.items()}


def profile_for(soc: str, profile: Profile = SHIPPED_PROFILE) -> Profile:
    """`SHIPPED_PROFILE`, the default everywhere, stands for the one that is shipped for the chip's architecture."""
    return SHIPPED_PROFILES[chip(soc).architecture] if profile == SHIPPED_PROFILE else profile
