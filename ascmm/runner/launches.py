"""Runs a script's launches on the simulator, in the script's own memory, and keeps what became of each."""

import inspect
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from asc.codegen.errors import CodegenError
from asc.codegen.specialization import PointerArgType

from ascmm import simulator
from ascmm.backends import sim
from ascmm.checks.reference import Arrays
from ascmm.hardware import SHIPPED_PROFILE, Target, chip, make_target, profile_for
from ascmm.report.timeline import trace_document
from ascmm.runtime import Launch, frontend
from ascmm.simulator import Activity, Buffer, Fault, Timing, Unsupported
from ascmm.user_kernels import memory
from ascmm.user_kernels.checking import new_workspaces


class LaunchFailed(Exception):
    """What the script sees of a fault, or of a kernel that the simulator cannot run."""


class Launches:
    def __init__(self, pad_bytes: int = 0, trace_folder: Path | None = None) -> None:
        self._pad_bytes, self._trace_folder = pad_bytes, trace_folder
        self.outcomes = Counter[tuple[str, str, int, str]]()  # by kernel, chip, blocks, and time or failure
        self.faults = 0

    def run(self, kernel: Any, soc: str, blocks: int | None, /, *args: Any, **kwargs: Any) -> None:
        """As `kernel[blocks](*args, **kwargs)`. With no number of blocks, there is one for each cube core."""
        __tracebackhide__ = True  # for pytest
        options = {name: kwargs.pop(name) for name in kernel.get_config_keywords() if name in kwargs}
        bound = inspect.signature(kernel.fn).bind(*args, **kwargs)
        bound.apply_defaults()
        launch = Launch(kernel, int(chip(soc).cores if blocks is None else blocks), bound.arguments, options=options)
        self.run_launch(launch, make_target("sim", soc), {})

    def run_launch(self, launch: Launch, target: Target, regions: Arrays) -> None:
        """`regions` is the memory behind those arguments that are pointers already, as a tunable kernel's are."""
        __tracebackhide__ = True
        kind = launch.kernel.__name__, target.soc, launch.blocks
        try:
            self.outcomes[(*kind, self._simulate(launch, target, regions))] += 1
            return
        except Fault as fault:
            self.faults += 1
            failure = f"fault: {fault}"
        except Unsupported as error:
            failure = f"unsupported: the simulator cannot run {error.args[0]}"
        except CodegenError as error:  # its frames hold freed IR, and pytest would crash as it prints them
            raise error.with_traceback(None) from None
        self.outcomes[(*kind, failure)] += 1
        raise LaunchFailed(failure)  # outside the handlers, so that no traceback of ours hangs on it

    def _simulate(self, launch: Launch, target: Target, given: Arrays) -> str:
        launch, regions = _with_pointers(launch)
        regions |= {**given, **new_workspaces(launch)}
        if {**launch.kernel.default_options, **launch.options}.get("always_compile"):  # its globals may have changed
            frontend.lower(launch, target.soc, anew=True)
        padding = np.full(self._pad_bytes, simulator.POISON, np.uint8)
        copies = {name: Buffer(np.concatenate([region, padding])) for name, region in regions.items()}
        simulator.execute(sim.make_call(launch, target, copies))
        outcome = self._time(launch, target, regions)  # before they change, as its loops may depend on them
        for name, region in regions.items():
            if not np.array_equal(region, result := copies[name].data[: region.size]):  # an input may be read-only
                region[:] = result
        return outcome

    def _time(self, launch: Launch, target: Target, regions: Arrays) -> str:
        call = sim.make_call(launch, target, {name: Buffer(region) for name, region in regions.items()})
        try:
            activity = Activity(call, warm=target.cache == "warm", operand_bytes={})
            timing = Timing(activity, profile_for(target.soc, SHIPPED_PROFILE))
        except (Fault, Unsupported) as error:  # a timing computes no values, and the kernel's loops may need them
            return f"not timed: {': '.join(error.args)}"
        if self._trace_folder:
            path = self._trace_folder / f"{self.outcomes.total() + 1:04}-{launch.kernel.__name__}.json"
            path.write_text(json.dumps(trace_document(timing, f"{launch.kernel.__name__} on {target.soc}")))
        pipe, busy_us = max(timing.busy_us.items(), key=lambda entry: entry[1])
        return f"{timing.latency_us:.2f} us simulated, busiest pipe {pipe} ({busy_us / timing.latency_us:.0%})"


def _with_pointers(launch: Launch) -> tuple[Launch, dict[str, np.ndarray]]:
    """As on a device, a view is the address of its first element, and arrays that overlap share their memory."""
    values, arrays = dict(launch.arguments), {}
    for name, value in frontend.runtime_arguments(launch).items():
        if not memory.is_array(value):
            continue
        if not (dtype := memory.dtype_name(value)):
            raise Unsupported(f"the argument {name} of type {value.dtype}")
        if isinstance(launch.kernel.get_arg_type(value), PointerArgType):
            arrays[name] = value
        else:  # pyasc-dev takes a tensor with no dimensions as a number
            values[name] = simulator.NUMPY_DTYPES[dtype].type(value.item())
    pointers, sizes = memory.pointers_and_regions(arrays)
    regions = {name: memory.host_bytes(arrays[name], size) for name, size in sizes.items()}
    return replace(launch, arguments=values | pointers), regions
