"""How each back end behaves. Code outside `backends/` asks these records, and never tests a back end's name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    source_of_times: str  # as a report words it
    simulated: bool  # it runs on the host's CPUs, can be any chip, and has no noise
    embedded: bool = False  # its times depend on our simulator and profile, not on CANN
    batch_size: int = 1  # configs that it times together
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
        default_trials=4,
        timeout_s=1800,
        shortlist_on=EMBEDDED,
    ),
    # Exporting a profile takes far longer than the kernels in it. A hung kernel has a limit of its own, so the timeout
    # is for a batch's compiles and for each try at its export.
    DEVICE: Traits("measured on the device", simulated=False, batch_size=4, timeout_s=600),
}
