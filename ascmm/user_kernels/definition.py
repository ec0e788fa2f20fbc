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


@dataclass(frozen=True, eq=False)
class Definition:
    kernel: Any
    name: str
    space: Mapping[str, tuple[int, ...]]
    key: Sequence[str]
    outputs: Sequence[str]
    reference: Callable[..., Any]
    legal: Callable[..., Any] | None
    blocks: Callable[..., int] | int | None
    tolerance: float | None
    verify: bool

    def __post_init__(self) -> None:
        if not self.space:
            raise self.error("space names no knob")
        if math.prod(map(len, self.space.values())) > MOST_CONFIGS:
            raise self.error(f"space is over the limit of {MOST_CONFIGS:,} configs")
        if "family" in self.space:
            raise self.error("a knob cannot be called family, which a config uses for the kernel's name")
        self._require_known("space", self.space.keys() - {"blocks"}, self.parameters)
        self._require_known("key", self.key, self.signature.parameters)
        self._require_known("outputs", self.outputs, self.signature.parameters)
        if not self.outputs:
            raise self.error("outputs names no argument")
        if ("blocks" in self.space) == (self.blocks is not None):
            raise self.error("give the launch's block count once: as the knob 'blocks' in space, or as blocks=")
        if not callable(self.reference) or not (self.legal is None or callable(self.legal)):
            raise self.error("reference and legal are functions")
        if not (self.tolerance is None or (isinstance(self.tolerance, Real) and self.tolerance >= 0)):
            raise self.error(f"tolerance is one number, the relative error allowed, not {self.tolerance!r}")
        for role in ("reference", "legal", "blocks"):
            if callable(function := getattr(self, role)):
                if inspect.isbuiltin(function) or isinstance(function, np.ufunc):
                    raise self.error(f"{role} must name its arguments, as in lambda x: {function.__name__}(x)")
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
        """What a caller passes: the kernel's parameters less its knobs."""
        return inspect.Signature([each for name, each in self.parameters.items() if name not in self.space])

    @cached_property
    def revision(self) -> str:
        return revision(self.kernel, self.reference, self.blocks, self.tolerance, list(self.outputs))

    def configs(self) -> Iterator[dict[str, int]]:
        """In the order in which `space` lists its values."""
        return (dict(zip(self.space, values, strict=True)) for values in product(*self.space.values()))

    def ask(self, role: str, values: Mapping[str, Any]) -> Any:
        """Call `reference`, `legal` or `blocks` with those of the values that it names."""
        function = getattr(self, role)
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
        return list(_named(getattr(self, role)))

    def error(self, message: str) -> InputError:
        return InputError(f"{self.name}: {message}")

    def _require_known(self, role: str, names: Iterable[str], known: Mapping[str, Any]) -> None:
        for name in sorted(set(names) - known.keys()):
            what = "is a knob" if name in self.space and role != "space" else "is no argument of the kernel"
            raise self.error(f"{role} names {name!r}, which {what}; use one of {', '.join(known)}")


def knob_values(kernel: str, knob: str, values: Any) -> tuple[int, ...]:
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not listed or not all(isinstance(each, Integral) and 0 <= int(each) <= LARGEST_KNOB for each in listed):
        raise InputError(f"{kernel}: the knob {knob} takes a list of whole numbers from 0 to 2^24, not {values!r}")
    return tuple(dict.fromkeys(map(int, listed)))


def _named(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters
    return {name: each for name, each in parameters.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
