"""Turns a row of published vector operators into a simulation of our plain kernel. It reads no measured time."""

from dataclasses import replace
from math import prod

from ascmm.arithmetic import round_up
from ascmm.hardware import chip
from ascmm.runtime import Pointer, frontend
from ascmm.simulator import Activity, Call, Program, Timing
from fitting.elementwise import OPERATORS, Operator, element_bytes

DTYPE_NAMES = {"FLOAT": "fp32", "FLOAT16": "fp16", "DT_BF16": "bf16", "INT32": "int32", "INT64": "int64"}
PIECE_BYTES = 16384  # CANN does not state its own
# The steps of asc-devkit's add, as its source has them. The last piece moves the two inputs to other bank groups.
LADDER = {
    "one core": {"piece": 4096, "stages": 1},
    "all cores": {"piece": 4096, "stages": 1},
    "larger copies": {"piece": 16384, "stages": 1},
    "double buffer": {"piece": 16384},
    "L2 bypass": {"piece": 16384},
    "no bank conflicts": {"piece": 16256},
}
BYPASSING = "L2 bypass", "no bank conflicts"  # these read their inputs without keeping them in L2


class VectorSimulation:
    """As for matmuls, a profiler's run counts as one with a cold L2."""

    def __init__(self, operator, count, blocks, soc, bypass_l2):
        self.count = count
        launch = operator.launch(round_up(count, 32), blocks)
        lowered = frontend.lower(launch, soc)
        values = [None if isinstance(each, Pointer) else each for each in frontend.runtime_arguments(launch).values()]
        call = Call(Program(lowered.ir, lowered.kernel_type, lowered.auto_sync), values, blocks, chip(soc))
        self._activity = Activity(call, warm=False, bypass_l2=bypass_l2)

    def latency_us(self, profile):
        return Timing(self._activity, profile).latency_us


def simulation(row):
    """None where the row lacks its types, or needs more than the plain kernel has."""
    if row["op"] not in OPERATORS or not row["blocks"]:
        return None
    counts = [prod(int(size) for size in shape.split(",") if size) for shape in row["input_shapes"].split(";")]
    inputs = [DTYPE_NAMES.get(name) for name in row["input_dtypes"].split(";")]
    output = DTYPE_NAMES.get(row["output_dtypes"]) if row["output_dtypes"] else inputs[0]
    if not all([*inputs, output]) or (row["op"] != "Cast" and "int64" in inputs):
        return None
    if row["op"] == "SwiGlu":  # its one input holds both halves
        counts, inputs = [counts[0] // 2] * 2, inputs * 2
    if max(counts) > 1:
        inputs = [dtype for dtype, count in zip(inputs, counts, strict=True) if count > 1]
    if set(counts) - {1, max(counts)}:  # a broadcast
        return None
    operator = Operator(row["op"], tuple(inputs), output, PIECE_BYTES // element_bytes(*inputs, output))
    soc = "910B4" if "910B4" in row["soc"] else "910B1" if row["impl"] in LADDER else "910B2"
    operator = replace(operator, **LADDER.get(row["impl"], {}))
    return VectorSimulation(operator, max(counts), int(float(row["blocks"])), chip(soc).soc, row["impl"] in BYPASSING)
