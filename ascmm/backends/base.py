"""What the tuner asks of a back end, and the faults after which a process cannot use its device again."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from ascmm.errors import CannotRun
from ascmm.hardware import Target
from ascmm.problems import AnyProblem
from ascmm.records import Config, Measurement, Status

# CANN's error codes, from torch_npu's NPUErrorCodes.h.
FAULTS: dict[str, tuple[Status, str]] = {
    "507014": ("timeout", "the cube core timed out"),
    "507034": ("timeout", "the vector core timed out"),
    "507046": ("timeout", "the kernel did not end in time"),
    "507015": ("crashed", "the cube core raised an exception"),
    "507035": ("crashed", "the vector core raised an exception"),
}
OUT_OF_MEMORY = re.compile(r"out of memory|(?<!PID:)\b207001\b")


class Request(NamedTuple):
    """The arguments of one `Backend.measure`."""

    problem: AnyProblem
    target: Target
    configs: Sequence[Config]
    samples: int = 20  # that a noisy back end takes of each, interleaved
    leader_us: float | None = None  # a config that is far behind this gets fewer
    known: Mapping[Config, Measurement] = {}  # trials that passed, and searches for hazards: neither is done again


class Backend(Protocol):
    """Runs configs on one device. A config's failure is a `Measurement`; a broken host raises `BackendError`."""

    def measure(
        self, problem: AnyProblem, target: Target, configs: Sequence[Config], **options: Any
    ) -> list[Measurement]:
        """Time each config. The options are a `Request`'s. It may leave the costly look at the numbers to `check`."""

    def check(self, problem: AnyProblem, target: Target, config: Config) -> Measurement:
        """Time one config and compare its output with the reference. No config wins unchecked."""


class DeviceFault(Exception):
    """The process is poisoned and must be replaced. `config` was running at the time, if that is known."""

    def __init__(self, status: Status, reason: str, config: Config | None = None) -> None:
        super().__init__(status, reason, config)
        self.status, self.reason, self.config = status, reason, config

    def __str__(self) -> str:
        return self.reason


@contextmanager
def blaming(config: Config | None) -> Iterator[None]:
    """Turn the errors of PyAsc's runtime and of torch_npu into a `DeviceFault`."""
    try:
        yield
    except RuntimeError as error:
        # An error from torch_npu's task queue has its code below the first line.
        text, message = str(error), str(error).strip().partition("\n")[0]
        if OUT_OF_MEMORY.search(text):
            raise CannotRun(f"the device has no memory left; is a server using it? {message}") from error
        for code, (status, reason) in FAULTS.items():
            if re.search(rf"(?<!PID:)\b{code}\b", text):
                raise DeviceFault(status, f"{reason} (CANN error {code})", config) from error
        raise DeviceFault("crashed", message, config) from error
