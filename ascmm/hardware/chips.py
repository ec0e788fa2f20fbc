"""Each chip: its architecture, and its published figures in `data/chips.json`."""

import json
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ascmm.errors import InputError
from ascmm.hardware.architectures import ARCHITECTURES, Architecture, CoreKind

DATA = Path(__file__).with_name("data")
DEFAULT_SOC = "Ascend910B3"


def _size_of(memory: str) -> Any:
    return cached_property(lambda facts: facts.cube.memories[memory].size_bytes)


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
    l1_bytes, l0a_bytes, l0b_bytes, l0c_bytes, bias_table_bytes = map(_size_of, ("L1", "L0A", "L0B", "L0C", "BT"))

    @property
    def design(self) -> Architecture:
        return ARCHITECTURES[self.architecture]

    @property
    def cube(self) -> CoreKind:
        return self.design.core_kinds["cube"]

    @property
    def vector(self) -> CoreKind:
        return self.design.core_kinds["vector"]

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
