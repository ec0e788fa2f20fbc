"""What is to be computed: problems, and the shapes of a workload that lists them."""

from collections.abc import Hashable
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache, total_ordering
from typing import Any, ClassVar, NamedTuple

from ascmm.dtypes import DTYPES
from ascmm.errors import InputError
from ascmm.experts import busy_experts
from ascmm.hardware import BLOCK_BYTES, FRACTAL_ROWS
from ascmm.schemes import EPILOGUES, LAYOUTS, X_LAYOUTS, Scheme, find_scheme

# These are in every problem's name, and have a column each in a database. The others show only where they are set.
BASIC_FIELDS = ("m", "n", "k", "dtype", "out_dtype", "bias", "layout")
CUBE_VARIANTS = frozenset({"kn_nz", "x_layout", "groups", "batch"})  # of `Problem.variants`: they need no vector core
DTYPE_BYTES = {name: dtype.bits // 8 for name, dtype in DTYPES.items()}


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


class _SameAsDtype(str):
    """A `weight_dtype` that only repeats `dtype`, and so follows it through `dataclasses.replace`."""


_same_as = cache(_SameAsDtype)


def _option(default: Any, help: str, choices: tuple[str, ...] = ()) -> Any:
    return field(default=default, metadata={"help": help, "choices": choices})


@dataclass(frozen=True, order=True, slots=True)
class Problem:
    """`y[m, n] = x[m, k] @ weight[n, k].T + bias`, with the weight stored as `layout` says.

    Each field is also a keyword of a lookup, a key of a shapes file and an option of the commands. Its types pick a row
    of `SCHEMES`.
    """

    m: int
    n: int
    k: int
    dtype: str = _option("fp16", "The type of x.")
    out_dtype: str = _option("", "The type of the output.  [default: that of x; int32 for int8]")
    bias: bool = _option(False, "The layer adds a bias.")
    layout: str = _option("nk", "How the weight is stored: [N, K], [K, N], or FRACTAL_NZ of either.", LAYOUTS)
    x_layout: str = _option("mk", "How x is stored: [M, K] or [K, M].", X_LAYOUTS)
    weight_dtype: str = _option("", "The type of the weight: int4 goes with an int8 x.  [default: that of x]")
    token_scale: bool = _option(False, "An int8 x has a scale for each row.")
    groups: int = _option(1, "Experts, each with its own weight, that share the M rows.")
    batch: int = _option(1, "So many separate products, as in torch.bmm.")
    epilogue: str = _option(
        "none", "swiglu_quant: SwiGLU of N's two halves, as int8 with a scale for each row.", (*EPILOGUES,)
    )
    operation: ClassVar[str] = "matmul"

    def __post_init__(self) -> None:
        _normalise(self, int, *SIZE_FIELDS)
        _normalise(self, bool, *FLAG_FIELDS)
        if self.weight_dtype in ("", None, self.dtype) or type(self.weight_dtype) is _SameAsDtype:
            object.__setattr__(self, "weight_dtype", _same_as(self.dtype))
        if not self.out_dtype:
            object.__setattr__(self, "out_dtype", next(iter(self.scheme.outputs), self.dtype))
        if self.epilogue != "none" and self.scheme.token_scale == "always":  # whether or not that is said
            object.__setattr__(self, "token_scale", True)

    def __str__(self) -> str:
        dtypes = self.dtype if self.out_dtype == self.dtype else f"{self.dtype}>{self.out_dtype}"
        later = (name if value is True else f"{name}={value}" for name, value in self.non_defaults().items())
        return " ".join([f"{self.m}x{self.n}x{self.k}", dtypes, self.layout, *["bias"] * self.bias, *later])

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"weight_dtype": str(self.weight_dtype)}

    def non_defaults(self) -> dict[str, Any]:
        """What `BASIC_FIELDS` do not say."""
        defaults = _LATER_DEFAULTS | {"weight_dtype": self.dtype}
        return {name: value for name, default in defaults.items() if (value := getattr(self, name)) != default}

    @property
    def variants(self) -> set[str]:
        """What sets it apart from a plain matmul. A family runs only the variants that it names."""
        further = {"kn_nz": self.layout == "kn_nz", "int8_to_bf16": self.scaled and self.out_dtype == "bf16"}
        return {*self.non_defaults(), *(name for name in further if further[name])}

    @property
    def scheme(self) -> Scheme:
        return find_scheme(self.dtype, self.weight_dtype, self.out_dtype, self.epilogue)

    @property
    def out_columns(self) -> int:
        return self.n // self.scheme.epilogue.sides

    @property
    def is_stack(self) -> bool:
        """Whether it is several products, each with its own weight."""
        return self.groups * self.batch > 1

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """As a caller sees it, whatever its layout."""
        return *[self.groups * self.batch] * self.is_stack, self.n, self.k

    @property
    def live_rows(self) -> int:
        """The rows that hold a token when it is timed. See `PaddedProblem`."""
        return self.m

    @property
    def element_bytes(self) -> int:
        return DTYPE_BYTES[self.dtype]

    @property
    def sum_dtype(self) -> str:
        """The type in which the cube accumulates."""
        return self.scheme.sums

    @property
    def bias_dtype(self) -> str:
        return self.scheme.bias

    @property
    def scaled(self) -> bool:
        return bool(self.scheme.scales)

    @property
    def scale_dtype(self) -> str:
        """The fixpipe can scale columns to fp16, and reads packed scales. All else is the vector cores' work."""
        return "uint64" if self.out_dtype == "fp16" and not self.token_scale and self.scheme.is_exact else "fp32"

    @property
    def scaled_by_vectors(self) -> bool:
        return self.scaled and self.scale_dtype == "fp32"

    @property
    def depth_unit(self) -> int:
        """The multiple to which a depth along K is held."""
        transposes = self.layout in ("kn", "kn_nz") or self.x_layout == "km"
        return max(BLOCK_BYTES // self.element_bytes, FRACTAL_ROWS * transposes)

    @property
    def column_unit(self) -> int:
        """The multiple to which a block's width is held. Bytes are transposed in squares of 32."""
        if self.layout == "kn_nz" and self.scheme.widens:
            return BLOCK_BYTES * 8 // DTYPES[self.weight_dtype].bits  # a whole column group
        return self.depth_unit if self.layout in ("kn", "kn_nz") else FRACTAL_ROWS

    @property
    def row_unit(self) -> int:
        """The same for its height."""
        return self.depth_unit if self.x_layout == "km" else FRACTAL_ROWS

    @property
    def least_traffic_bytes(self) -> int:
        """Each operand read once and the output written once. Of the experts, those that get rows."""
        weight_bytes = busy_experts(self.live_rows, self.groups) * self.n * self.k * DTYPES[self.weight_dtype].bits // 8
        row_bytes = self.k * self.element_bytes + self.out_columns * DTYPE_BYTES[self.out_dtype]
        return self.batch * (self.live_rows * row_bytes + weight_bytes)


@dataclass(frozen=True, slots=True)
class PaddedProblem(Problem):
    """A grouped matmul as it is timed under expert parallelism, where the experts get only the first of its M rows.

    It is never a key. Results are stored under the plain problem, and their provenance has the live rows.
    """

    live_rows: int = 0


SIZE_FIELDS = tuple(each.name for each in fields(Problem) if each.type is int)
FLAG_FIELDS = tuple(each.name for each in fields(Problem) if each.type is bool)
DTYPE_FIELDS = tuple(each.name for each in fields(Problem) if each.name.endswith("dtype"))
OPTION_FIELDS = {each.name: each for each in fields(Problem) if each.metadata}  # all but M, N and K
_LATER_DEFAULTS = {each.name: each.default for each in fields(Problem) if each.name not in BASIC_FIELDS}


@total_ordering
@dataclass(frozen=True, slots=True)
class KernelProblem:
    """A problem of any other operation. `sizes` and `dtypes` are given by name, and kept as sorted pairs."""

    operation: str
    sizes: Any = ()
    dtypes: Any = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "sizes", tuple(sorted(dict(self.sizes).items())))
        object.__setattr__(self, "dtypes", tuple(sorted(dict(self.dtypes).items())))

    def __str__(self) -> str:
        return " ".join([self.operation, *(f"{name}={value}" for name, value in self.sizes + self.dtypes)])

    def __lt__(self, other: object) -> bool:
        """After all matmuls."""
        mine = self.operation, self.dtypes, self.sizes
        return isinstance(other, KernelProblem) and mine < (other.operation, other.dtypes, other.sizes)

    def to_dict(self) -> dict[str, Any]:
        return {"operation": self.operation, "sizes": dict(self.sizes), "dtypes": dict(self.dtypes)}

    non_defaults = to_dict
    variants: ClassVar[frozenset[str]] = frozenset()


AnyProblem = Problem | KernelProblem


def with_live_rows(problem: AnyProblem, rows: int) -> AnyProblem:
    """The problem to time, if only so many of its rows are live."""
    is_padded = isinstance(problem, Problem) and problem.groups > 1 and 0 < rows < problem.m
    return PaddedProblem(**asdict(problem), live_rows=rows) if is_padded else problem


def as_matmul(problem: AnyProblem) -> Problem:
    """For code that only a matmul reaches, such as the cost model's."""
    if not isinstance(problem, Problem):
        raise TypeError(f"{problem} is not a matmul")
    return problem


class Origin(NamedTuple):
    """Where a shape was listed, which tells a report whose counts it may add up."""

    source: str = ""  # the file's path
    workload: str = ""  # tells apart the models of one path: words for a reader, `#`, and a digest
    tokens: int = 0  # of the step that calls it, if the file says. An expert's M is not that
    # If the file is a profile: the median and the sum of this shape's times, and the sum for all of its kernels.
    profiled_us: float | None = None
    profiled_sum_us: float | None = None
    profile_total_us: float | None = None

    def without_times(self) -> "Origin":
        return Origin(self.source, self.workload, self.tokens)


@dataclass(frozen=True, slots=True)
class Shape:
    """A problem as a workload lists it. `count` is its calls per forward pass."""

    problem: AnyProblem
    name: str = ""
    count: int = 1
    origin: Origin = field(default=Origin(), compare=False, repr=False)
    live_share: float = 1.0  # of the M rows. Under expert parallelism the others are padding, which no expert gets

    def __post_init__(self) -> None:
        _normalise(self, int, "count")

    @property
    def layer(self) -> Hashable:
        """All but its M and its count."""
        return self.name, replace(self.problem, m=1) if isinstance(self.problem, Problem) else self.problem


UNREAD = "unread"  # the operation of a file's rows that name no problem which we know. Its size is their first line


class Listing(NamedTuple):
    shape: Shape
    skipped: str = ""  # why it is not tuned
    at_ns: int = 0
