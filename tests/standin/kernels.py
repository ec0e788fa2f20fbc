"""How the stand-in runs a binary: on the embedded simulator."""

import ctypes
import re
from functools import cache

import numpy as np

from ascmm import simulator
from ascmm.runtime import Pointer, frontend
from tests.standin import device as board

TILING_BYTES = 200  # CANN copies its own TCubeTiling, which is longer than PyAsc's


def load(launch, lowered, chip):
    kind = Simulated if launch.arguments else Kernel
    return kind(launch, lowered, chip)


def _c_type(parameter):
    return ctypes.c_uint64 if "*" in parameter else ctypes.c_float if "float" in parameter else ctypes.c_int32


class Kernel:
    """One that does nothing. `launch` is only the first of this binary's, and good for names and constants."""

    def __init__(self, launch, lowered, chip):
        self.launch, self.lowered, self.chip = launch, lowered, chip
        # The block is laid out as a C compiler would lay out the parameters of the emitted function.
        parameters = re.search(rf"void {lowered.name}\((.*?)\)", lowered.source)[1].split(",")
        fields = [(re.search(r"v\d+_(\w+)$", text)[1], _c_type(text)) for text in parameters]
        self._block = type("Block", (ctypes.Structure,), {"_fields_": fields})

    def decode(self, block):
        assert len(block) == ctypes.sizeof(self._block), "the argument block has the wrong size"
        decoded = self._block.from_buffer_copy(block)
        return {name: getattr(decoded, name) for name, _ in self._block._fields_}

    def knobs(self, values):
        return {name: values.get(name, first) for name, first in self.launch.arguments.items() if type(first) is int}

    def pointer_to(self, operand):
        arguments = self.launch.arguments.items()
        return {each.operand: name for name, each in arguments if isinstance(each, Pointer)}.get(operand)

    def execute(self, values, blocks, memory_at):
        pass

    def time(self, values, blocks, memory_at, warm):
        return board.profile().launch_us, {"scalar": 1.0}


class Simulated(Kernel):
    def __init__(self, launch, lowered, chip):
        super().__init__(launch, lowered, chip)
        self._program = simulator.Program(lowered.ir, lowered.kernel_type, lowered.auto_sync)
        self._kinds = dict(zip(frontend.runtime_arguments(launch), self._program.signature, strict=False))

    def execute(self, values, blocks, memory_at):
        arguments = self._arguments(values, memory_at, lambda at: simulator.Buffer(memory_at(at)) if at else None)
        simulator.execute(simulator.Call(self._program, arguments, blocks, self.chip))

    def time(self, values, blocks, memory_at, warm):
        """Of all its tensors, only the experts' counts decide how long a kernel takes."""
        address = values.get(self.pointer_to("counts"))
        counts = address and memory_at(address)[: 8 * values["groups"]].tobytes()
        arguments = self._arguments(values, memory_at, lambda at: counts if at == address else None)
        return self._time(arguments, counts, blocks, warm, board.profile())

    @cache  # noqa: B019
    def _time(self, arguments, counts, blocks, warm, profile):
        if counts:
            buffer = simulator.Buffer(np.frombuffer(counts, np.int64).copy())
            arguments = tuple(buffer if each == counts else each for each in arguments)
        call = simulator.Call(self._program, arguments, blocks, self.chip)
        timing = simulator.Timing(simulator.Activity(call, warm=warm), profile)
        return timing.latency_us, {pipe: busy / timing.latency_us for pipe, busy in timing.busy_us.items()}

    def _arguments(self, values, memory_at, buffer_at):
        def tiling_at(address):
            assert memory_at(address).size >= TILING_BYTES, "the kernel reads past its tiling"
            return memory_at(address)[: TILING_BYTES - 4].tobytes()

        readers = {"int32": int, "fp32": float, "pointer": buffer_at, "tiling": tiling_at}
        readers["struct"] = lambda address: memory_at(address).tobytes()
        return tuple(readers[kind](values[name]) for name, kind in self._kinds.items())
