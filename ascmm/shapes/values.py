"""Single values as people type them. An error names the value; the caller adds file and line."""

import re
from collections.abc import Callable
from reprlib import repr as brief
from typing import Any

from ascmm.errors import InputError
from ascmm.records import LAYOUTS
from ascmm.shapes.dtypes import parse_dtype
from ascmm.shapes.limits import MAX_COUNT, MAX_DIMENSION

M_SETS = {
    "decode": (1, 2, 4, *range(8, 257, 8)),  # the graphs that vLLM captures for 256 sequences
    "prefill": (512, 1024, 2048, 4096, 8192, 16384),
}
TIMES = r"\s*[xX*\N{MULTIPLICATION SIGN}]\s*"

_DECIMAL = re.compile(r"\+?\d+(\.\d*)?([eE][+-]?\d+)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([\s,_']\d{3})+")
_UNITS_OR_THOUSANDS = re.compile(r"\d{1,3}[.,]000")
_FLAGS = dict.fromkeys(["true", "yes", "y", "on", "1", "1.0"], True)
_FLAGS |= dict.fromkeys(["false", "no", "n", "off", "0", "0.0", "none"], False)


def parse_size(text: str, what: str, limit: int = MAX_DIMENSION) -> int:
    """A positive whole number, also as a spreadsheet prints it: `4096.0`, `4,096`, `4.096E+03`."""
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
        if re.fullmatch(r"0\d\d", word):  # 1,024 must not become 1 and 24
            raise InputError(f"{what} has {word!r}; write each number with no separator or leading zero")
        if what == "m" and word.isalpha():
            sizes += M_SETS[_one_of(word, "a named set of m", tuple(M_SETS))]
        else:
            sizes.append(parse_size(word, what))
    return tuple(dict.fromkeys(sizes))


def split_shape(text: str) -> dict[str, str]:
    """The three sizes of `128x512x512`, still as text."""
    sizes = re.split(rf"{TIMES}|\s*,\s*|\s+", " ".join(text.strip("()[] ").split()))
    if len(sizes) != 3:
        raise InputError(f"a shape is three sizes, as in 128x512x512, not {brief(text)}")
    return dict(zip("mnk", sizes, strict=True))


def parse_layout(text: str) -> str:
    return _one_of(text, "layout", LAYOUTS)


def _parse_bias(text: str) -> bool:
    if text.lower() not in _FLAGS:
        raise InputError(f"bias must be true or false, not {brief(text)}")
    return _FLAGS[text.lower()]


def _parse_name(text: str) -> str:
    """One line with no control characters, since names are printed to terminals."""
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).split())


def _one_of(text: str, what: str, choices: tuple[str, ...]) -> str:
    if text.lower() not in choices:
        raise InputError(f"{what} must be one of {', '.join(choices)}, not {brief(text)}")
    return text.lower()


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
