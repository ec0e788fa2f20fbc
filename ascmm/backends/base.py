"""What the tuner asks of a back end."""

from collections.abc import Sequence
from typing import Protocol

from ascmm.records import AnyProblem, Config, Measurement, Target


class Backend(Protocol):
    """Runs configs on one device. A config's failure is a `Measurement`; a broken host raises `BackendError`."""

    def measure(
        self,
        problem: AnyProblem,
        target: Target,
        configs: Sequence[Config],
        *,
        samples: int = 20,
        leader_us: float | None = None,
    ) -> list[Measurement]:
        """Time each config. A noisy back end takes `samples` of each, interleaved, and fewer of one that is far
        behind `leader_us`. A back end may leave the costly look at the numbers to `check`."""

    def check(self, problem: AnyProblem, target: Target, config: Config) -> Measurement:
        """Time one config and compare its output with the reference. No config wins unchecked."""
