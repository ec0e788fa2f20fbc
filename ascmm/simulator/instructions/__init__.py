"""The instructions that the simulator knows. Importing a module here registers its instructions with the lowering."""

from ascmm.simulator.instructions import (
    casts,
    control,
    copies,
    cross_core,
    dataflow,
    elementwise,
    queues,
    rearranging,
    reductions,
    scalar_access,
)

__all__ = [
    "casts",
    "control",
    "copies",
    "cross_core",
    "dataflow",
    "elementwise",
    "queues",
    "rearranging",
    "reductions",
    "scalar_access",
]
