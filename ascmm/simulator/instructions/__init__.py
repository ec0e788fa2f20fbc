"""The instructions that the simulator knows. Importing a module here registers its instructions with the lowering."""

from ascmm.simulator.instructions import (
    casts,
    control,
    copies,
    cross_core,
    dataflow,
    dataflow_950,
    elementwise,
    locks,
    queues,
    rearranging,
    reductions,
    scalar_access,
)
