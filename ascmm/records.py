"""What tuning finds out about a problem: configs, their measurements, and the winners."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NoReturn

from ascmm.hardware import Target
from ascmm.problems import AnyProblem, with_live_rows

# "not run" says nothing of the config: the host lacked memory, say. It is never stored.
Status = Literal["ok", "illegal", "wrong", "crashed", "timeout", "not run"]


@dataclass(frozen=True, slots=True)
class Provenance:
    """What produced a time. A part that played no role is empty."""

    cann: str = ""
    pyasc: str = ""
    simulator: str = ""
    profile: str = ""
    kernel: str = ""
    torch_npu: str = ""
    checks: str = ""  # the version of the checks that a config had to pass
    live_rows: str = ""  # of a `PaddedProblem`


class Config(dict[str, Any]):
    """A kernel family and its integer knobs: a JSON object that is frozen, and so can be a key."""

    @property
    def family(self) -> str:
        return self["family"]

    @property
    def knobs(self) -> dict[str, int]:
        return {name: value for name, value in self.items() if name != "family"}

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Config, (dict(self),)

    def __str__(self) -> str:
        return " ".join([self.family, *(f"{name}={value}" for name, value in self.knobs.items())])

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a Config is frozen; change a copy made with dict(config)")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


VENDOR = Config(family="vendor")


@dataclass(frozen=True, slots=True)
class Measurement:
    """What a back end found out about one config.

    Only an `ok` one has a latency. If that has a reason too, the reason says what was not checked.
    """

    status: Status
    latency_us: float | None = None
    reason: str = ""
    samples_us: tuple[float, ...] = ()
    pipe_shares: Mapping[str, float] = field(default_factory=dict)  # busy part of the time, by pipe
    checked: bool = False  # it passed its check, and so may win

    @property
    def is_unfinished(self) -> bool:
        """Whether its check was cut short."""
        return self.status == "ok" and bool(self.reason) and not self.checked

    @property
    def bounding_pipe(self) -> str:
        return max(self.pipe_shares, key=self.pipe_shares.__getitem__, default="")


@dataclass(frozen=True, slots=True)
class Trial:
    problem: AnyProblem
    target: Target
    config: Config
    provenance: Provenance
    measurement: Measurement


class Verdict(NamedTuple):
    """What is remembered of a config where its trials are not kept, as in a snapshot or a server's table."""

    problem: AnyProblem
    target: Target
    config: Config
    provenance: Provenance
    status: str  # that of its trial, or `withdrawn` for a winner that was taken back
    latency_us: float | None = None


@dataclass(frozen=True, slots=True)
class Winner:
    """The config to serve for a problem on a target, beside the times that it was chosen against."""

    problem: AnyProblem
    target: Target
    config: Config
    provenance: Provenance
    latency_us: float
    spread_us: float = 0.0  # interquartile range of the samples
    baseline_us: float | None = None
    vendor_us: float | None = None
    bounding_pipe: str = ""
    tied: bool = False  # the closest rival could not be told from it
    search: str = ""  # a digest of the settings of the search that chose it
    trials: int = 0  # the budget of that search

    @property
    def timed_problem(self) -> AnyProblem:
        rows = self.provenance.live_rows
        return with_live_rows(self.problem, int(rows)) if rows.isdecimal() else self.problem
