"""The frozen records that pass between the parts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

from ascmm.dtypes import DTYPES
from ascmm.errors import InputError

BACKENDS = ("sim", "camodel", "npu")
CACHE_STATES = ("cold", "warm")
LAYOUTS = ("nk", "kn", "nz")
DTYPE_BYTES = {name: dtype.bits // 8 for name, dtype in DTYPES.items()}

# "not run" says nothing of the config: the host lacked memory, say. It is never stored.
Status = Literal["ok", "illegal", "wrong", "crashed", "timeout", "not run"]


def _normalise(record: object, kind: type, *names: str) -> None:
    """Give equal records one spelling, and so one row in a database: 1 as a flag is True, numpy's 16 is 16."""
    for name in names:
        if type(value := getattr(record, name)) is not kind:
            try:
                if kind(value) != value:
                    raise ValueError
            except (TypeError, ValueError, OverflowError):
                wanted = "true or false" if kind is bool else "a whole number"
                raise InputError(f"{name} must be {wanted}, not {value!r}") from None
            object.__setattr__(record, name, kind(value))


@dataclass(frozen=True, order=True, slots=True)
class Problem:
    """`y[m, n] = x[m, k] @ weight[n, k].T + bias`, with the weight stored as `layout` says.

    The output has the input's dtype unless `out_dtype` names another; int8 gives int32. int8 to fp16
    multiplies each output column by a scale.
    """

    m: int
    n: int
    k: int
    dtype: str = "fp16"
    out_dtype: str = ""
    bias: bool = False
    layout: str = "nk"

    def __post_init__(self) -> None:
        _normalise(self, int, "m", "n", "k")
        _normalise(self, bool, "bias")
        if not self.out_dtype:
            object.__setattr__(self, "out_dtype", "int32" if self.dtype == "int8" else self.dtype)

    def __str__(self) -> str:
        dtypes = self.dtype if self.out_dtype == self.dtype else f"{self.dtype}>{self.out_dtype}"
        return f"{self.m}x{self.n}x{self.k} {dtypes} {self.layout}" + " bias" * self.bias

    @property
    def element_bytes(self) -> int:
        return DTYPE_BYTES[self.dtype]

    @property
    def sum_dtype(self) -> str:
        """The type in which the cube accumulates."""
        return "int32" if self.dtype == "int8" else "fp32"

    @property
    def bias_dtype(self) -> str:
        return "int32" if self.dtype == "int8" else self.dtype

    @property
    def scaled(self) -> bool:
        return self.dtype == "int8" and self.out_dtype == "fp16"

    @property
    def least_traffic_bytes(self) -> int:
        """Each operand read once and the output written once."""
        return (self.m + self.n) * self.k * self.element_bytes + self.m * self.n * DTYPE_BYTES[self.out_dtype]


@dataclass(frozen=True, slots=True)
class Shape:
    """A problem as a workload lists it. `count` is its calls per forward pass."""

    problem: Problem
    name: str = ""
    count: int = 1

    def __post_init__(self) -> None:
        _normalise(self, int, "count")


@dataclass(frozen=True, order=True, slots=True)
class Target:
    """Where a time was taken. Times of different targets are never ranked together."""

    backend: str
    soc: str
    cores: int
    cache: str = "cold"

    def __post_init__(self) -> None:
        _normalise(self, int, "cores")

    def __str__(self) -> str:
        return f"{self.soc}, {self.cores} cores, {self.cache} L2, {self.backend}"

    @property
    def simulated(self) -> bool:
        return self.backend != "npu"


@dataclass(frozen=True, slots=True)
class Provenance:
    """What produced a time. A part that played no role is empty."""

    cann: str = ""
    pyasc: str = ""
    simulator: str = ""
    profile: str = ""
    kernel: str = ""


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

    Only an `ok` one has a latency. If that has a reason too, the reason names a check that could not run.
    """

    status: Status
    latency_us: float | None = None
    reason: str = ""
    samples_us: tuple[float, ...] = ()
    pipe_shares: Mapping[str, float] = field(default_factory=dict)  # busy part of the time, by pipe
    checked: bool = False  # its output was compared with the reference

    @property
    def bounding_pipe(self) -> str:
        return max(self.pipe_shares, key=self.pipe_shares.__getitem__, default="")


@dataclass(frozen=True, slots=True)
class Trial:
    problem: Problem
    target: Target
    config: Config
    provenance: Provenance
    measurement: Measurement


@dataclass(frozen=True, slots=True)
class Winner:
    """The config to serve for a problem on a target, beside the times that it was chosen against."""

    problem: Problem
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
