"""Where a time is taken: the back end, the chip, its cores and the state of L2."""

from dataclasses import asdict, dataclass
from operator import index
from typing import Any

from ascmm.errors import InputError
from ascmm.hardware.chips import DEFAULT_SOC, chip

CACHE_STATES = ("cold", "warm")


@dataclass(frozen=True)
class Traits:
    """How a back end behaves. Code outside `backends/` asks this record, and never tests a back end's name."""

    source_of_times: str  # as a report words it
    simulated: bool  # it runs on the host's CPUs, can be any chip, and has no noise
    embedded: bool = False  # its times depend on our simulator and profile, not on CANN
    batch_size: int = 1  # configs of one search that it times together
    shapes_together: int = 1
    trial_s: float = 0.06  # about what a trial takes of one worker's time, with its share of the checks
    default_trials: int = 16
    timeout_s: float = 120
    shortlist_on: str = ""  # a faster back end, whose best configs are the only ones worth a trial here


EMBEDDED, DEVICE = "sim", "npu"
# From the furthest from a device to the closest.
BACKEND_TRAITS = {
    EMBEDDED: Traits("simulated, not measured on a device", simulated=True, embedded=True),
    "camodel": Traits(
        "simulated by CANN's model, not measured on a device",
        simulated=True,
        trial_s=120,
        default_trials=4,
        timeout_s=1800,
        shortlist_on=EMBEDDED,
    ),
    # Exporting a profile takes far longer than the kernels in it. A hung kernel has a limit of its own, so the timeout
    # is for a batch's compiles and for each try at its export.
    DEVICE: Traits(
        "measured on the device", simulated=False, batch_size=4, shapes_together=16, trial_s=0.7, timeout_s=600
    ),
}
BACKENDS = tuple(BACKEND_TRAITS)


@dataclass(frozen=True, order=True, slots=True)
class Target:
    """Where a time was taken. Times of different targets are never ranked together."""

    backend: str
    soc: str
    cores: int
    cache: str = "cold"

    def __post_init__(self) -> None:
        object.__setattr__(self, "cores", index(self.cores))  # numpy's 20 is 20, and so has the same row

    def __str__(self) -> str:
        return f"{self.soc}, {self.cores} cores, {self.cache} L2, {self.backend}"

    def to_dict(self) -> dict[str, Any]:
        """For JSON, where a time must never appear without saying whether it is simulated."""
        return asdict(self) | {"simulated": self.simulated}

    @property
    def traits(self) -> Traits:
        return BACKEND_TRAITS[self.backend]

    @property
    def simulated(self) -> bool:
        return self.traits.simulated


def make_target(backend: str = "sim", soc: str = DEFAULT_SOC, cores: int | None = None, cache: str = "cold") -> Target:
    """A checked target; without `cores`, all that the chip has."""
    facts = chip(soc)
    if cores is not None and not 1 <= cores <= facts.cores:
        raise InputError(f"{facts.soc} has {facts.cores} cube cores, so {cores} cannot be used")
    if cache not in CACHE_STATES:
        raise InputError(f"unknown cache state {cache!r}; use {' or '.join(CACHE_STATES)}")
    return Target(backend, facts.soc, cores or facts.cores, cache)
