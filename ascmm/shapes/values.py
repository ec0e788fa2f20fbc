"""A shape's fields, as people type them. An error names the value; the caller adds file and line."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from reprlib import repr as brief
from typing import Any

from ascmm.dtypes import QUOTES, parse_dtype
from ascmm.errors import InputError
from ascmm.records import LAYOUTS, Problem, Shape
from ascmm.shapes.text_file import SkipRow

MAX_DIMENSION = 2**24
MAX_COUNT = 10**15
MAX_SHAPES = 100_000  # different ones, over all files
M_SETS = {
    "decode": (1, 2, 4, *range(8, 257, 8)),  # the graphs that vLLM captures for 256 sequences
    "prefill": (512, 1024, 2048, 4096, 8192, 16384),
}
TIMES = r"\s*[xX*\N{MULTIPLICATION SIGN}]\s*"

Sizes = int | str | Iterable[int | str]

_DECIMAL = re.compile(r"\+?\d+(\.\d*)?([eE][+-]?\d+)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([\s,_']\d{3})+")
_UNITS_OR_THOUSANDS = re.compile(r"\d{1,3}[.,]000")
_TAIL_OF_A_NUMBER = re.compile(r"0\d\d")  # 4,096 must not become 4 and 96
_FLAGS = dict.fromkeys(["true", "yes", "y", "on", "1", "1.0"], True)
_FLAGS |= dict.fromkeys(["false", "no", "n", "off", "0", "0.0", "none"], False)


def parse_size(text: str, what: str, limit: int = MAX_DIMENSION) -> int:
    """A positive whole number, also as a spreadsheet prints it: `4096.0`, `4,096`, `4.096E+03`."""
    text = text.strip(QUOTES)
    if _TAIL_OF_A_NUMBER.fullmatch(text):
        raise InputError(f"{what} has {text!r}; write each number with no separator or leading zero")
    if _UNITS_OR_THOUSANDS.fullmatch(text):
        raise InputError(f"{what} {text!r} may be {text[:-4]} or {text[:-4]}000; write it with no separator")
    plain = re.sub(r"\D", "", text) if _GROUPED.fullmatch(text) else text.replace(",", ".")
    # float() takes any number of digits, and is exact well past the limits.
    size = float(plain) if _DECIMAL.fullmatch(plain) else 0.0
    if size < 1 or size % 1 > 0:
        raise InputError(f"{what} must be a positive whole number, not {brief(text)}")
    if size > limit:
        raise InputError(f"{what} is {brief(text)}, over the limit of {limit:,}")
    return int(size)


def parse_sizes(text: str, what: str) -> tuple[int, ...]:
    """A list such as `1,16`. For M it may hold the names of sets."""
    sizes: list[int] = []
    for word in re.findall(r"[^\s,;]+", text) or [text]:
        if what == "m" and word.isalpha():
            sizes += M_SETS[_one_of(word, "a named set of m", tuple(M_SETS))]
        else:
            sizes.append(parse_size(word, what))
    return tuple(dict.fromkeys(sizes))


def as_sizes(sizes: Sizes | None, what: str) -> tuple[int, ...]:
    """As `parse_sizes`, for an argument or a repeated option: `16`, `"decode"` or `[1, "4,8"]`."""
    words = [sizes] if isinstance(sizes, int | str) else list(() if sizes is None else sizes)
    return parse_sizes(" ".join(map(str, words)), what) if words else ()


def parse_sizes_in_file(text: str, what: str) -> tuple[int, ...]:
    """As `parse_sizes`, but where `16,384` may be one number, as it is for n and k."""
    sizes = parse_sizes(text, what)
    if len(sizes) > 1 and _GROUPED.fullmatch(text):
        raise InputError(f"{what} {brief(text)} may be one number or several; remove the separator, or use [a, b]")
    return sizes


def split_shape(text: str) -> dict[str, str]:
    """The three sizes of `128x512x512`, still as text."""
    sizes = re.split(rf"{TIMES}|\s*,\s*|\s+", " ".join(text.strip("()[] ").split()))
    if len(sizes) != 3:
        raise InputError(f"a shape is three sizes, as in 128x512x512, not {brief(text)}")
    return dict(zip("mnk", sizes, strict=True))


def recorded_dtype(text: str) -> str:
    """A dtype that a program wrote. One that we do not know is no typing error, so only its row is lost."""
    try:
        return parse_dtype(text)
    except InputError:
        raise SkipRow("an unknown dtype") from None


def parse_layout(text: str) -> str:
    return _one_of(text, "layout", LAYOUTS)


def _parse_bias(text: str) -> bool:
    if (flag := _FLAGS.get(text.strip(QUOTES).lower())) is None:
        raise InputError(f"bias must be true or false, not {brief(text)}")
    return flag


def _parse_name(text: str) -> str:
    """One line with no control characters, since names are printed to terminals."""
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).split())


def _one_of(text: str, what: str, choices: tuple[str, ...]) -> str:
    if (word := text.strip(QUOTES).lower()) not in choices:
        raise InputError(f"{what} must be one of {', '.join(choices)}, not {brief(text)}")
    return word


# The fields of a shape, which YAML keys and CSV columns share, in the order in which they are written.
FIELDS: dict[str, Callable[[str], Any]] = {
    "m": lambda text: parse_size(text, "m"),
    "n": lambda text: parse_size(text, "n"),
    "k": lambda text: parse_size(text, "k"),
    "dtype": parse_dtype,
    "count": lambda text: parse_size(text, "count", MAX_COUNT),
    "out_dtype": parse_dtype,
    "bias": _parse_bias,
    "layout": parse_layout,
    "name": _parse_name,
}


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
