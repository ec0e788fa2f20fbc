"""What the decorator was told about a kernel, checked as soon as it is told."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count, product
from numbers import Integral, Real
from typing import Any

import numpy as np

from ascmm.errors import InputError
from ascmm.search_spaces.legality import LARGEST_KNOB
from ascmm.search_spaces.registry import USER_KERNEL
from ascmm.user_kernels.revision import revision

MOST_CONFIGS = 100_000  # `legal` is called for each
FUNCTIONS = ("reference", "legal", "blocks", "derive")

Knobs = Mapping[str, int]  # as a config stores them


@dataclass(frozen=True, eq=False)
class Definition:
    """A config holds whole numbers. Any other value of a knob is stored as its place among the knob's values."""

    kernel: Any
    name: str
    space: Mapping[str, Mapping[int, Any]]  # each knob's values, by the number that is stored for them
    listed: Mapping[tuple[int, ...], None] | None  # the configs in order, if they are not all combinations
    key: Sequence[str]
    outputs: Sequence[str]
    reference: Callable[..., Any]
    legal: Callable[..., Any] | None
    blocks: Callable[..., int] | int | None
    derive: Callable[..., Mapping[str, Any]] | None
    tolerance: float | None
    verify: bool

    def check(self) -> None:
        if "family" in self.space:
            raise self.error("a knob cannot be called family, which a config uses for the kernel's name")
        for role in FUNCTIONS:
            function = getattr(self, role)
            if inspect.isbuiltin(function) or isinstance(function, np.ufunc):
                raise self.error(f"{role} must name its arguments, as in lambda x: {function.__name__}(x)")
            if not callable(function) and role != "blocks" and (function is not None or role == "reference"):
                raise self.error(f"{role} is a function, not {function!r}")
        knobs = self.space.keys() - {"blocks", *self.names("derive")}
        self._require_known("space" if self.listed is None else "configs", knobs, self.parameters)
        self._require_known("key", self.key, self.signature.parameters)
        self._require_known("outputs", self.outputs, self.signature.parameters)
        if not self.outputs:
            raise self.error("outputs names no argument")
        if ("blocks" in self.space) + (self.blocks is not None) not in ((0, 1) if self.derive else (1,)):
            raise self.error("give the launch's block count once: as the knob 'blocks', as blocks=, or from derive")
        if not (self.tolerance is None or (isinstance(self.tolerance, Real) and self.tolerance >= 0)):
            raise self.error(f"tolerance is one number, the relative error allowed, not {self.tolerance!r}")
        for role in FUNCTIONS:
            if callable(function := getattr(self, role)):
                needed = [name for name, each in _named(function).items() if each.default is each.empty]
                self._require_known(role, needed, dict.fromkeys([*self.parameters, *self.space]))

    @property
    def family(self) -> str:
        """Its name in a database."""
        return USER_KERNEL + self.name

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.kernel.fn).parameters

    @cached_property
    def signature(self) -> inspect.Signature:
        """The kernel's parameters less its knobs. A caller passes those that `derive` does not give."""
        return inspect.Signature([each for name, each in self.parameters.items() if name not in self.space])

    @cached_property
    def revision(self) -> str:
        # Where a config stores a place, another list of values would change what it means.
        by_place = {name: each for name, each in self.space.items() if repr([*each]) != repr([*each.values()])}
        return revision(self.kernel, self.reference, self.blocks, self.derive, self.tolerance, self.outputs, by_place)

    def configs(self) -> Iterator[Knobs]:
        """In the order in which they are listed."""
        return (dict(zip(self.space, row, strict=True)) for row in self.listed or product(*self.space.values()))

    def has(self, knobs: Knobs) -> bool:
        in_space = knobs.keys() == self.space.keys() and all(knobs[name] in self.space[name] for name in knobs)
        return in_space and (self.listed is None or tuple(knobs[name] for name in self.space) in self.listed)

    def decoded(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """With each knob among them as the user wrote it."""
        return {name: self.space[name].get(each, each) if name in self.space else each for name, each in values.items()}

    def ask(self, role: str, values: Mapping[str, Any]) -> Any:
        """Call `reference`, `legal`, `blocks` or `derive` with those of the values that it names."""
        function, values = getattr(self, role), self.decoded(values)
        try:
            return function(**{name: values[name] for name in self.names(role) if name in values})
        except Exception as error:
            raise self.error(f"{role} raised {type(error).__name__}: {error}") from error

    def results(self, values: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
        """The right outputs. A reference returns one array, a tuple in the order of `outputs`, or a dict."""
        result = self.ask("reference", values)
        if not isinstance(result, Mapping):
            several = isinstance(result, tuple) or (len(shapes) > 1 and isinstance(result, list))
            result = dict(zip(chain(shapes, count()), result if several else [result], strict=False))
        if result.keys() != shapes.keys():
            raise self.error(f"reference gives {len(result)} results for the outputs {', '.join(shapes)}")
        for name, shape in shapes.items():
            if (found := np.asarray(result[name])).dtype.kind in "OUS":
                raise self.error(f"reference gives {found.item(0)!r} for {name}, not an array")
            if found.squeeze().shape != tuple(size for size in shape if size != 1):
                raise self.error(f"reference gives the shape {found.shape}, but {name} has {shape}")
        return {name: np.asarray(result[name]).reshape(shape) for name, shape in shapes.items()}

    def names(self, role: str) -> list[str]:
        return list(_named(function)) if callable(function := getattr(self, role)) else []

    def error(self, message: str) -> InputError:
        return InputError(f"{self.name}: {message}")

    def _require_known(self, role: str, names: Iterable[str], known: Mapping[str, Any]) -> None:
        for name in sorted(set(names) - known.keys()):
            what = "is a knob" if name in self.space and role in ("key", "outputs") else "is no argument of the kernel"
            raise self.error(f"{role} names {name!r}, which {what}; use one of {', '.join(known)}")


def read_space(kernel: str, space: Any, configs: Any) -> tuple[dict[str, dict[int, Any]], Any]:
    """A definition's `space` and `listed`, from the one of these keywords that is given."""
    if (space is None) == (configs is None):
        raise InputError(f"{kernel}: give either space or configs")
    if configs is not None:
        configs = list(configs) if isinstance(configs, Iterable) else []
        if not configs or not all(isinstance(each, Mapping) and each.keys() == configs[0].keys() for each in configs):
            raise InputError(f'{kernel}: configs is a list of dicts with the same knobs, as in [{{"tile": 128}}]')
        space = {knob: [config[knob] for config in configs] for knob in configs[0]}
    if not space or not isinstance(space, Mapping):
        raise InputError(f'{kernel}: space gives each knob its values, as in {{"tile": [128, 256]}}')
    pairs = {knob: _numbered(kernel, knob, values) for knob, values in space.items()}
    numbered = {knob: dict(each) for knob, each in pairs.items()}
    if (len(configs) if configs else math.prod(map(len, numbered.values()))) > MOST_CONFIGS:
        raise InputError(f"{kernel}: space is over the limit of {MOST_CONFIGS:,} configs")
    columns = ([number for number, _ in each] for each in pairs.values())
    return numbered, configs and dict.fromkeys(zip(*columns, strict=True))


def _numbered(kernel: str, knob: str, values: Any) -> list[tuple[int, Any]]:
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not listed:
        raise InputError(f"{kernel}: the knob {knob} has no values")
    listed = [each.item() if isinstance(each, np.generic) else each for each in listed]
    if all(isinstance(each, Integral) and 0 <= int(each) <= LARGEST_KNOB for each in listed):
        return [(int(each), each) for each in listed]
    places: dict[str, int] = {}
    return [(places.setdefault(revision(each), len(places)), each) for each in listed]


def _named(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters
    return {name: each for name, each in parameters.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
