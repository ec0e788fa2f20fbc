"""A shape's fields, as people type them. An error names the value; the caller adds file and line."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from hashlib import sha256
from reprlib import repr as brief
from typing import Any

from ascmm.dtypes import QUOTES, parse_dtype
from ascmm.errors import InputError
from ascmm.problems import DTYPE_FIELDS, OPTION_FIELDS, Origin, Problem, Shape
from ascmm.schemes import X_LAYOUTS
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
_GROUPED = re.compile(r"[1-9]\d{0,2}([\s,_']\d{3})+")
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


def parse_flag(text: str, what: str) -> bool:
    if (flag := _FLAGS.get(text.strip(QUOTES).lower())) is None:
        raise InputError(f"{what} must be true or false, not {brief(text)}")
    return flag


def _parse_amount(text: str, what: str, limit: float) -> float:
    """Also as a spreadsheet prints it: `0,25` or `25%`."""
    number = text.strip(QUOTES).replace(",", ".").removesuffix("%").strip()
    amount = float(number) / (100 if "%" in text else 1) if _DECIMAL.fullmatch(number) else 0.0
    if not 0 < amount <= limit:
        raise InputError(f"{what} must be above 0 and at most {limit:g}, not {brief(text)}")
    return amount


def parse_name(text: str) -> str:
    """One line with no control characters, since names are printed to terminals."""
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).split())


def digest(items: Iterable[Any]) -> str:
    """Equal for the same items in any order, on any host."""
    return sha256(ascii(sorted(map(ascii, items))).encode()).hexdigest()[:12]


def _one_of(text: str, what: str, choices: tuple[str, ...]) -> str:
    if (word := text.strip(QUOTES).lower().replace("-", "_")) not in choices:
        raise InputError(f"{what} must be one of {', '.join(choices)}, not {brief(text)}")
    return word


def _parser(field: dataclasses.Field[Any]) -> Callable[[str], Any]:
    if field.name in DTYPE_FIELDS:
        return parse_dtype
    if choices := field.metadata.get("choices"):
        return partial(_one_of, what=field.name, choices=choices)
    return partial(parse_flag if field.type is bool else parse_size, what=field.name)


# The fields of a shape, which YAML keys and CSV columns share, in the order in which they are written.
FIELDS = {field.name: _parser(field) for field in dataclasses.fields(Problem)}
# These say how often a problem is called, and with what rows. They are no part of its key.
CALL_FIELDS: dict[str, Callable[[str], Any]] = {"count": partial(parse_size, what="count", limit=MAX_COUNT)}
CALL_FIELDS |= {"live_share": partial(_parse_amount, what="live_share", limit=1)}
FIELDS |= CALL_FIELDS | {"name": parse_name}
# The layouts may also be given as the transposes of a row-major op(A) @ op(B), where A is x and B is the weight.
TRANSPOSES = {key: partial(parse_flag, what=key) for key in ("trans_a", "trans_b")}
# A list that was made of a profile keeps its times. They count only together.
TIME_FIELDS = ("profiled_us", "profiled_sum_us", "profile_total_us")
PARSERS: dict[str, Callable[[str], Any]] = FIELDS | TRANSPOSES
PARSERS |= {key: partial(_parse_amount, what=key, limit=1e18) for key in TIME_FIELDS}

# Other names of keys and columns, in lower case with no separators. Of two for one field, the earlier counts.
SPELLINGS = {
    "dtype": "qdtypea indtype inputdtype xdtype adtype datatype precision 数据类型 输入类型 精度",
    "out_dtype": "outputdtype cdtype 输出类型",
    "bias": "hasbias 偏置",
    "layout": "weightlayout wlayout 布局",
    "count": "calls 次数 调用次数",
    "name": "名称 层名",
    "x_layout": "inputlayout",
    "weight_dtype": "wdtype bdtype qdtypew",
    "token_scale": "pertokenscale pertoken",
    "groups": "numgroups groupcount groupnum experts numexperts",
    "batch": "b batchcount batches",
}
_TRANSPOSED = "trans{0} transpose{0} transposed{0} istrans{0} istranspose{0} {0}trans {0}transpose {0}transposed adj{0}"
SPELLINGS["trans_a"] = " ".join(["ta opa", *map(_TRANSPOSED.format, ["a", "x", "x1", "lhs", "input"])])
SPELLINGS["trans_b"] = " ".join(["tb opb", *map(_TRANSPOSED.format, ["b", "w", "x2", "rhs", "weight"])])


class _Unsaid(str):
    """The default of a keyword. Its type shows that the user did not give it."""


DEFAULT_DTYPE: str = _Unsaid("fp16")
# What an option, or a key at the top of a YAML file, can give to the entries below it.
FIELD_DEFAULTS = {name: field.default for name, field in OPTION_FIELDS.items()}
DEFAULTS = FIELD_DEFAULTS | {"dtype": DEFAULT_DTYPE, "m": (), "tp": (1,), "ep": 1, "engine": "vllm"}
DEFAULTS |= {"speculative": 0}


def parse_option(key: str, text: str) -> Any:
    """The value of one of `DEFAULTS`, other than the lists m and tp."""
    if key == "engine":
        return _one_of(text, key, ENGINES)
    if key == "speculative" and text.strip() == "0":
        return 0
    return FIELDS[key](text) if key in FIELDS else parse_size(text, key)


def why_unused(key: str) -> str:
    if key in ("tp", "ep", "engine", "speculative"):
        kind = {"ep": " with experts", "speculative": " that vLLM serves"}.get(key, "")
        return f"it is for the config of a model{kind}, whose entry names none"
    why = f"every entry has its own {key}"
    return f"{why}. To serve a model in another, give that in a `models` entry" if key == "dtype" else why


@dataclasses.dataclass(frozen=True, slots=True)
class Sweep:
    """One entry of a file at each of its M. Its shapes can be counted before they are built, which is slow."""

    sizes: Sequence[int]
    shape_at: Callable[[int], Shape]
    why_unreached: str = ""  # why a server never calls these shapes. A report shows them all the same

    def __iter__(self) -> Iterator[Shape]:
        return map(self.shape_at, self.sizes)


class Defaults:
    """What applies to an entry that does not say: the values given here, or else those of `outer`."""

    def __init__(self, given: Mapping[str, Any], outer: "Defaults | None" = None) -> None:
        self._given, self._outer = given, outer
        self.unused = list(given)  # the keys that nothing has asked for yet

    @classmethod
    def of_options(cls, options: Mapping[str, Any]) -> "Defaults":
        """From keywords. None counts as not given. So does the default value, except for a dtype."""
        given = {}
        for key, value in options.items():
            if key not in DEFAULTS:
                raise TypeError(f"unexpected keyword argument {key!r}")
            if value is not None and value is not DEFAULTS[key]:
                parsed = as_sizes(value, key) if key in ("m", "tp") else parse_option(key, str(value))
                if key == "dtype" or parsed not in ((), DEFAULTS[key]):
                    given[key] = parsed
        return cls(given)

    def __contains__(self, key: str) -> bool:
        """Whether the user gave it."""
        return key in self._given or (self._outer is not None and key in self._outer)

    def __getitem__(self, key: str) -> Any:
        if key not in self._given:
            return (self._outer or DEFAULTS)[key]
        if key in self.unused:
            self.unused.remove(key)
        return self._given[key]

    def expand(self, **fields: Any) -> Sweep:
        """An entry's shapes: one if it has an M, and otherwise one for each default M."""
        sizes = [fields.pop("m")] if "m" in fields else self["m"]
        if missing := [size for size in "nk" if size not in fields]:
            raise InputError(f"{missing[0]} is missing")
        if not sizes:
            raise InputError("m is missing; give it here, or for all such entries with --m")
        for key, field, layouts in ("trans_a", "x_layout", X_LAYOUTS), ("trans_b", "layout", ("kn", "nk")):
            if key in fields:
                fields[field] = _transposed_layout(key, layouts[fields.pop(key)], fields.get(field))
        fields |= {key: self[key] for key in FIELD_DEFAULTS if key not in fields}
        call = {key: fields.pop(key) for key in (*CALL_FIELDS, "name") if key in fields}
        times = {key: fields.pop(key) for key in TIME_FIELDS if key in fields}
        call["origin"] = Origin(**times) if len(times) == len(TIME_FIELDS) else Origin()
        return Sweep(sizes, lambda m: Shape(Problem(m, **fields), **call))


def _transposed_layout(key: str, implied: str, named: str | None) -> str:
    """The layout of an entry that gives a transpose. In such an entry, `nz` says only that the weight is packed."""
    if named == "nz" or (named, implied) == ("kn_nz", "kn"):
        return "nz" if implied == "nk" else "kn_nz"
    if named not in (None, implied):
        raise InputError(f"{key} says that the layout is {implied}, but it is given as {named}")
    return implied
