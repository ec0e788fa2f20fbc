"""Each chip: its architecture and published figures in `data/chips.json`, fitted rates in `data/profile.json`."""

import json
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from pathlib import Path

from ascmm.architectures import ARCHITECTURES, Architecture, CoreKind
from ascmm.architectures import BLOCK_BYTES as BLOCK_BYTES
from ascmm.architectures import FRACTAL_BYTES as FRACTAL_BYTES
from ascmm.architectures import FRACTAL_ROWS as FRACTAL_ROWS
from ascmm.errors import InputError
from ascmm.records import CACHE_STATES, Target

DATA = Path(__file__).with_name("data")
DEFAULT_SOC = "Ascend910B3"
_SHIPPED = json.loads((DATA / "profile.json").read_bytes())


@dataclass(frozen=True)
class Chip:
    """Sizes are from CANN's platform files and rates from its performance tests. Buffers are per core."""

    soc: str
    cores: int
    clock_mhz: int
    l2_mib: int
    hbm_gb_s: int
    architecture: str = "c220"
    fp16_macs_per_cycle: int = 4096
    fp32_macs_per_cycle: int = 1024
    l0a_bytes_per_cycle: int = 256
    l0b_bytes_per_cycle: int = 128
    queue_depth: int = 32
    compiled_as: str = ""  # for a chip that PyAsc does not know, one that it does with the same cores

    @property
    def design(self) -> Architecture:
        return ARCHITECTURES[self.architecture]

    @property
    def cube(self) -> CoreKind:
        return self.design.core_kinds["cube"]

    @property
    def vector(self) -> CoreKind:
        return self.design.core_kinds["vector"]

    @cached_property
    def l1_bytes(self) -> int:
        return self.cube.memories["L1"].size_bytes

    @cached_property
    def l0a_bytes(self) -> int:
        return self.cube.memories["L0A"].size_bytes

    @cached_property
    def l0b_bytes(self) -> int:
        return self.cube.memories["L0B"].size_bytes

    @cached_property
    def l0c_bytes(self) -> int:
        return self.cube.memories["L0C"].size_bytes

    @cached_property
    def bias_table_bytes(self) -> int:
        return self.cube.memories["BT"].size_bytes

    def macs_per_cycle(self, element_bytes: int) -> int:
        if element_bytes == 4:
            return self.fp32_macs_per_cycle
        return self.fp16_macs_per_cycle * 2 // element_bytes


CHIPS = {soc: Chip(soc, **facts) for soc, facts in json.loads((DATA / "chips.json").read_bytes()).items()}


@cache
def chip(soc: str) -> Chip:
    """The chip called `soc`, in any letter case, with or without the leading "Ascend"."""
    for name, candidate in CHIPS.items():
        if soc.lower().removeprefix("ascend") == name.lower().removeprefix("ascend"):
            return candidate
    raise InputError(f"unknown chip {soc!r}; known chips: {', '.join(CHIPS)}")


def make_target(backend: str = "sim", soc: str = DEFAULT_SOC, cores: int | None = None, cache: str = "cold") -> Target:
    """A checked target; without `cores`, all that the chip has."""
    facts = chip(soc)
    if cores is not None and not 1 <= cores <= facts.cores:
        raise InputError(f"{facts.soc} has {facts.cores} cube cores, so {cores} cannot be used")
    if cache not in CACHE_STATES:
        raise InputError(f"unknown cache state {cache!r}; use {' or '.join(CACHE_STATES)}")
    return Target(backend, facts.soc, cores or facts.cores, cache)


@dataclass(frozen=True)
class Profile:
    """The timing constants that are fitted to measurements rather than published."""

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
    # A profile without the constants below takes the shipped values.
    conflict_pitch_bytes: float = _SHIPPED["conflict_pitch_bytes"]  # rows this far apart are copied at half the rate
    l1_write_bytes_per_cycle: float = _SHIPPED["l1_write_bytes_per_cycle"]  # MTE1 waits while L1 is written
    # Vector cores, and kernels that use them
    mixed_launch_us: float = _SHIPPED["mixed_launch_us"]  # more, to start both kinds of core
    ub_latency_cycles: float = _SHIPPED["ub_latency_cycles"]  # of a copy that finds its data in L2
    ub_miss_cycles: float = _SHIPPED["ub_miss_cycles"]  # more, if the data comes from HBM
    ub_copy_cycles: float = _SHIPPED["ub_copy_cycles"]  # for each copy
    ub_load_bytes_per_cycle: float = _SHIPPED["ub_load_bytes_per_cycle"]
    ub_store_bytes_per_cycle: float = _SHIPPED["ub_store_bytes_per_cycle"]
    write_back_cost: float = _SHIPPED["write_back_cost"]  # of a byte that HBM takes, in bytes that it gives
    vector_latency_cycles: float = _SHIPPED["vector_latency_cycles"]  # which shows wherever a barrier or a flag follows
    scalar_read_cycles: float = _SHIPPED["scalar_read_cycles"]  # from GM, through the scalar unit's cache
    cross_core_cycles: float = _SHIPPED["cross_core_cycles"]  # from a set to its wait on another core

    def to_json(self, *, defaults: bool = True) -> str:
        """Without `defaults`, the constants that a profile may omit are left out while they have the shipped values."""
        values = {
            each.name: getattr(self, each.name)
            for each in fields(self)
            if defaults or getattr(self, each.name) != each.default
        }
        return json.dumps({name: float(f"{value:.4g}") for name, value in values.items()}, indent=2)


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
