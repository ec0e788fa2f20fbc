"""What a config must pass on a device or on CANN's simulator, before it runs."""

from collections.abc import Callable

from ascmm.backends import sim
from ascmm.backends.base import blaming
from ascmm.hardware import Target
from ascmm.problems import AnyProblem
from ascmm.records import Config, Measurement
from ascmm.runtime.binaries import CompileError
from ascmm.search_spaces import IllegalConfig, family
from ascmm.simulator import Unsupported


def judged(config: Config, trial: Callable[[], Measurement]) -> Measurement:
    """A config that cannot be compiled has failed. One that harms the device raises a `DeviceFault`."""
    try:
        with blaming(config):
            return trial()
    except IllegalConfig as error:
        return Measurement("illegal", reason=str(error))
    except CompileError as error:
        return Measurement("crashed", reason=str(error))


def screen(problem: AnyProblem, target: Target, config: Config, found: Measurement | None = None) -> Measurement:
    """Look for hazards on the embedded simulator, since a hang costs a device many minutes.

    Gives the config's measurement, less its times, for the case that its numbers are right. If the simulator cannot run
    the kernel at all, the numbers alone decide. `found` is what `sim.hazards` gave, if another process has called it.
    """
    try:
        if not found:
            found = Measurement("ok") if family(config.family).needs_device else sim.hazards(problem, target, config)
    except Unsupported as error:
        reason = f"not checked for hazards: the embedded simulator cannot run {error.args[0]}"
        return Measurement("ok", reason=f"{reason}, so only its numbers were compared", checked=True)
    return Measurement("ok", reason=found.reason, checked=not found.reason) if found.status == "ok" else found
