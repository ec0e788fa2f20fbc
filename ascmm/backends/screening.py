"""What a config must pass on a device or on CANN's simulator, before it runs and after."""

from collections.abc import Iterator
from contextlib import contextmanager

from ascmm.backends import sim
from ascmm.hardware import Target
from ascmm.problems import AnyProblem
from ascmm.records import Config, Measurement
from ascmm.runtime.binaries import CompileError
from ascmm.search_spaces import IllegalConfig, family
from ascmm.simulator import Unsupported


class Rejected(Exception):
    """A config has failed, and the process is none the worse for it."""

    def __init__(self, measurement: Measurement) -> None:
        self.measurement = measurement


@contextmanager
def compiling() -> Iterator[None]:
    try:
        yield
    except IllegalConfig as error:
        raise Rejected(Measurement("illegal", reason=str(error))) from error
    except CompileError as error:
        raise Rejected(Measurement("crashed", reason=str(error))) from error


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
    if found.status != "ok":
        raise Rejected(found)
    return Measurement("ok", reason=found.reason, checked=not found.reason)
