"""The instructions that the simulator knows. Importing a module here registers its instructions with the lowering."""

from ascmm.simulator.instructions import across_lanes, control, copies, dataflow, elementwise, library, products, queues
