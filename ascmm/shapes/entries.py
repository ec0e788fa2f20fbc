"""An entry of a list: the fields that it may give, the defaults for the others, and the shapes that it stands for."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from hashlib import sha256
from typing import Any

from ascmm.dtypes import parse_dtype
from ascmm.errors import InputError
from ascmm.problems import DTYPE_FIELDS, OPTION_FIELDS, Origin, Problem, Shape
from ascmm.schemes import X_LAYOUTS
from ascmm.shapes import values
from ascmm.shapes.table import column_name

log = logging.getLogger(__name__)


def _parser(field: dataclasses.Field[Any]) -> Callable[[str], Any]:
    if field.name in DTYPE_FIELDS:
        return parse_dtype
    if choices := field.metadata.get("choices"):
        return partial(values.parse_choice, what=field.name, choices=choices)
    return partial(values.parse_flag if field.type is bool else values.parse_size, what=field.name)


CALL_FIELDS = ("count", "live_share", "name")  # of a `Shape`, beside its problem
TIME_FIELDS = ("profiled_us", "profiled_sum_us", "profile_total_us")  # of an `Origin`. They count only together
# The keys of a YAML entry, and the columns of a CSV.
PARSERS: dict[str, Callable[[str], Any]] = {
    **{field.name: _parser(field) for field in dataclasses.fields(Problem)},
    "count": partial(values.parse_size, what="count", limit=values.MAX_COUNT),
    "live_share": partial(values.parse_amount, what="live_share", limit=1),
    "name": values.parse_name,
    # The layouts, given as the transposes of a row-major op(A) @ op(B), where A is x and B is the weight.
    **{key: partial(values.parse_flag, what=key) for key in ("trans_a", "trans_b")},
    **{key: partial(values.parse_amount, what=key, limit=1e18) for key in TIME_FIELDS},
}
_TRANSPOSED = "trans{0} transpose{0} transposed{0} istrans{0} istranspose{0} {0}trans {0}transpose {0}transposed adj{0}"
_SPELLINGS = {
    "shape": "shape mxnxk",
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
    "trans_a": " ".join(["ta opa", *map(_TRANSPOSED.format, ["a", "x", "x1", "lhs", "input"])]),
    "trans_b": " ".join(["tb opb", *map(_TRANSPOSED.format, ["b", "w", "x2", "rhs", "weight"])]),
}
# The field of each key or column, as `column_name` spells it. Of two columns for one field, the earlier here counts.
COLUMNS = {column_name(field): field for field in PARSERS}
COLUMNS |= {column: field for field, columns in _SPELLINGS.items() for column in columns.split()}

# What an option, or a key at the top of a YAML file, can give to the entries below it.
DEFAULTS = {name: field.default for name, field in OPTION_FIELDS.items()}
DEFAULTS |= {"m": (), "tp": (1,), "ep": 1, "engine": "vllm", "speculative": 0}


def parse_default(key: str, given: Any) -> Any:
    """The value of one of `DEFAULTS`."""
    if key in ("m", "tp"):
        return values.parse_sizes(given, key)
    if key != "dtype" and str(given).strip() == str(DEFAULTS[key]):  # which may be 0, or empty
        return DEFAULTS[key]
    if key == "engine":
        return values.parse_choice(str(given), key, values.ENGINES)
    return PARSERS[key](str(given)) if key in PARSERS else values.parse_size(str(given), key)


def digest(items: Iterable[Any]) -> str:
    """Equal for the same items in any order, on any host."""
    return sha256(ascii(sorted(map(ascii, items))).encode()).hexdigest()[:12]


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

    def __init__(self, given: Mapping[str, Any], outer: "Defaults | None", places: Mapping[str, str] = {}) -> None:
        self._given, self._outer = given, outer
        self._unused = dict(places)  # where the user wrote each key that nothing has asked for yet

    @classmethod
    def of_options(cls, options: Mapping[str, Any]) -> "Defaults":
        """From keywords. None counts as not given. So does the default value, except for a dtype."""
        if unknown := options.keys() - DEFAULTS.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        given = {key: parse_default(key, value) for key, value in options.items() if value is not None}
        given = {key: value for key, value in given.items() if key == "dtype" or value not in ((), DEFAULTS[key])}
        return cls(given, None, {key: f"--{key.replace('_', '-')}" for key in given})

    def __contains__(self, key: str) -> bool:
        """Whether the user gave it."""
        return key in self._given or (self._outer is not None and key in self._outer)

    def __getitem__(self, key: str) -> Any:
        if key not in self._given:
            return (self._outer or DEFAULTS)[key]
        self._unused.pop(key, None)
        return self._given[key]

    def warn_of_unused(self) -> None:
        for key, place in self._unused.items():
            if key in ("tp", "ep", "engine", "speculative"):
                kind = {"ep": " with experts", "speculative": " that vLLM serves"}.get(key, "")
                why = f"it is for the config of a model{kind}, whose entry names none"
            else:
                advice = ". To serve a model in another, give that in a `models` entry" if key == "dtype" else ""
                why = f"every entry has its own {key}{advice}"
            log.warning("%s has no effect: %s", place, why)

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
        fields |= {key: self[key] for key in OPTION_FIELDS if key not in fields}
        call, times = ({key: fields.pop(key) for key in keys if key in fields} for keys in (CALL_FIELDS, TIME_FIELDS))
        origin = Origin(**times) if len(times) == len(TIME_FIELDS) else Origin()
        return Sweep(sizes, lambda m: Shape(Problem(m, **fields), **call, origin=origin))


def _transposed_layout(key: str, implied: str, named: str | None) -> str:
    """The layout of an entry that gives a transpose. In such an entry, `nz` says only that the weight is packed."""
    if named == "nz" or (named, implied) == ("kn_nz", "kn"):
        return "nz" if implied == "nk" else "kn_nz"
    if named not in (None, implied):
        raise InputError(f"{key} says that the layout is {implied}, but it is given as {named}")
    return implied
