"""What a config must pass on a device or on CANN's simulator, before it runs and after."""

from collections.abc import Iterator
from contextlib import contextmanager

from ascmm.backends import sim
from ascmm.checks.reference import Arrays, Reference, reference_for
from ascmm.hardware import Target
from ascmm.records import AnyProblem, Config, Measurement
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


def require_safe(problem: AnyProblem, target: Target, config: Config) -> str:
    """Look for hazards on the embedded simulator, since a hang costs a device many minutes.

    Returns the reason that an `ok` measurement must carry: empty, unless the check could not be made in full.
    """
    if family(config.family).needs_device:
        return ""
    try:
        found = sim.hazards(problem, target, config)
    except Unsupported as error:
        return f"not checked for hazards: the embedded simulator cannot run {error.args[0]}"
    if found.status != "ok":
        raise Rejected(found)
    return found.reason


def require_right(problem: AnyProblem, outputs: Arrays, config: Config, reference: Reference | None = None) -> None:
    if mismatch := (reference or reference_for(problem)).mismatch(outputs, config):
        raise Rejected(Measurement("wrong", reason=mismatch))
