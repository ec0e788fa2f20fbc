"""Sizes, flags and names, as people type them. An error names the value; the caller adds file and line."""

import re
from collections.abc import Collection, Iterable
from reprlib import repr as brief

from ascmm.dtypes import QUOTES, parse_dtype
from ascmm.errors import InputError
from ascmm.shapes.text_file import SkipRow

MAX_DIMENSION = 2**24
MAX_COUNT = 10**15
MAX_SHAPES = 100_000  # different ones, over all files
ENGINES = ("vllm", "transformers")
M_SETS = {
    "decode": (1, 2, 4, *range(8, 257, 8)),  # the graphs that vLLM captures for 256 sequences
    "prefill": (512, 1024, 2048, 4096, 8192, 16384),
}
TIMES = r"\s*[xX*\N{MULTIPLICATION SIGN}]\s*"

Sizes = int | str | Iterable[int | str]

_DECIMAL = re.compile(r"\+?\d+(\.\d*)?([eE][+-]?\d+)?")
GROUPED = re.compile(r"[1-9]\d{0,2}([\s,_']\d{3})+")
_UNITS_OR_THOUSANDS = re.compile(r"\d{1,3}[.,]000")
_TAIL_OF_A_NUMBER = re.compile(r"0\d\d")  # 4,096 must not become 4 and 96
_FLAGS = dict.fromkeys(["true", "t", "yes", "y", "on", "1", "1.0", "是"], True)  # BLAS writes transposes as T and N
_FLAGS |= dict.fromkeys(["false", "no", "n", "off", "0", "0.0", "none", "否"], False)


def parse_size(text: str, what: str, limit: int = MAX_DIMENSION) -> int:
    """A positive whole number, also as a spreadsheet prints it: `4096.0`, `4,096`, `4.096E+03`."""
    text = text.strip(QUOTES)
    if _TAIL_OF_A_NUMBER.fullmatch(text):
        raise InputError(f"{what} has {text!r}; write each number with no separator or leading zero")
    if _UNITS_OR_THOUSANDS.fullmatch(text):
        raise InputError(f"{what} {text!r} may be {text[:-4]} or {text[:-4]}000; write it with no separator")
    plain = re.sub(r"\D", "", text) if GROUPED.fullmatch(text) else text.replace(",", ".")
    # float() takes any number of digits, and is exact well past the limits.
    size = float(plain) if _DECIMAL.fullmatch(plain) else 0.0
    if size < 1 or size % 1 > 0:
        raise InputError(f"{what} must be a positive whole number, not {brief(text)}")
    if size > limit:
        raise InputError(f"{what} is {brief(text)}, over the limit of {limit:,}")
    return int(size)


def parse_sizes(given: Sizes | None, what: str) -> tuple[int, ...]:
    """A list such as `16`, `"1,16"` or `[1, "4,8"]`. For M it may hold the names of sets."""
    sizes: list[int] = []
    for item in [given] if isinstance(given, int | str) else () if given is None else given:
        for word in re.findall(r"[^\s,;]+", str(item)) or [str(item)]:
            is_set = what == "m" and word.isalpha()
            sizes += M_SETS[parse_choice(word, "a named set of m", M_SETS)] if is_set else [parse_size(word, what)]
    return tuple(dict.fromkeys(sizes))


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


def parse_flag(text: str, what: str) -> bool:
    if (flag := _FLAGS.get(text.strip(QUOTES).lower())) is None:
        raise InputError(f"{what} must be true or false, not {brief(text)}")
    return flag


def parse_amount(text: str, what: str, limit: float) -> float:
    """A number above 0, also as a spreadsheet prints it: `0,25` or `25%`."""
    number = text.strip(QUOTES).replace(",", ".").removesuffix("%").strip()
    amount = float(number) / (100 if "%" in text else 1) if _DECIMAL.fullmatch(number) else 0.0
    if not 0 < amount <= limit:
        raise InputError(f"{what} must be above 0 and at most {limit:g}, not {brief(text)}")
    return amount


def parse_name(text: str) -> str:
    """One line with no control characters, since names are printed to terminals."""
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).split())


def parse_choice(text: str, what: str, choices: Collection[str]) -> str:
    if (word := text.strip(QUOTES).lower().replace("-", "_")) not in choices:
        raise InputError(f"{what} must be one of {', '.join(choices)}, not {brief(text)}")
    return word
