"""What every reader is given, and what it gives back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ascmm.errors import InputError
from ascmm.records import Problem, Shape


@dataclass(frozen=True, slots=True)
class Defaults:
    """What applies to an entry that does not say."""

    dtype: str
    layout: str
    m: tuple[int, ...]
    tp: tuple[int, ...]

    def expand(self, *, name: str = "", count: int = 1, **fields: Any) -> list[Shape]:
        """An entry's shapes: one if it has an M, and otherwise one for each default M."""
        sizes = [fields.pop("m")] if "m" in fields else self.m
        if missing := [size for size in "nk" if size not in fields]:
            raise InputError(f"{missing[0]} is missing")
        if not sizes:
            raise InputError("m is missing; give it here, or for all such entries with --m")
        fields = {"dtype": self.dtype, "layout": self.layout, **fields}
        return [Shape(Problem(m, **fields), name, count) for m in sizes]


@dataclass(frozen=True, slots=True)
class Skip:
    """Rows that hold no plain matmul, of which the first is on `line`."""

    reason: str
    line: int
    rows: int = 1


ReadFile = Callable[[Path, Defaults], Iterator[Shape]]  # reads a file that another one names


@contextmanager
def located(path: Path, line: int | None = None) -> Iterator[None]:
    """Say where an InputError raised in this block arose."""
    try:
        yield
    except InputError as error:
        raise error_at(path, line, str(error)) from None


def error_at(path: Path, line: int | None, message: str) -> InputError:
    return InputError(f"{path}, line {line}: {message}" if line else f"{path}: {message}")
