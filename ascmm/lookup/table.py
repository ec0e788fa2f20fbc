"""`ascmm.load` and the table that it gives. Read-only, and the standard library alone."""

import itertools
import logging
import operator
import os
import re
import threading
from collections.abc import Sequence
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode
from weakref import WeakValueDictionary

from ascmm.collector import collector_paused
from ascmm.db.reader import read_findings
from ascmm.dtypes import parse_dtype
from ascmm.errors import AscmmError, InputError
from ascmm.hardware import BACKENDS, CACHE_STATES, DEFAULT_SOC, Target, chip, make_target
from ascmm.lookup.catalogue import Catalogue, Choice
from ascmm.problems import DTYPE_BYTES, DTYPE_FIELDS, FLAG_FIELDS, SIZE_FIELDS, AnyProblem, Problem
from ascmm.records import Winner

log = logging.getLogger(__name__)

REMEMBERED_LOOKUPS = 4096
HOST_US = 8  # what a launch of ours costs the host beyond the vendor's op: benchmarks/linear_host_cost.py

LOADED: "WeakValueDictionary[str, Table]" = WeakValueDictionary()  # a torch op takes a key, not an object
_naming = threading.Lock()

# A key is the file and the options of `load`, so that a saved graph finds its table in another process. A serial
# number tells equal loads apart.
KEY = re.compile(r"(?P<path>.+)#(?P<options>(?:\w+=[\w.-]+&)*)serial=\d+", re.DOTALL)


class Table:
    """The winners of one chip, back end and cache state. Any number of threads may share it."""

    target: Target  # of a lookup that names no cores
    soc: str  # this and the next three are the target's
    backend: str
    cache: str
    cores: int
    catalogue: Catalogue
    expects_captures = True  # a server clears it once its graphs are captured, which spares checks that only they need

    def __init__(self, path: Path, options: dict[str, Any]) -> None:
        """`options` are those of `load` that differ from their defaults."""
        self.path, self.options, self.host_us = path, options, options.get("host_us", HOST_US)
        self.allow_estimates, self.allow_stale = "allow_estimates" in options, "allow_stale" in options
        self._read()
        with _naming:
            keys = (f"{path}#{urlencode(self.options | {'serial': serial})}" for serial in itertools.count())
            self.key = next(key for key in keys if key not in LOADED)
            LOADED[self.key] = self

    def lookup(
        self,
        m: int,
        n: int,
        k: int,
        cores: int | None = None,
        dtype: Any = "fp16",
        bias: bool = False,
        layout: str = "nk",
        out_dtype: Any = None,
        **fields: Any,
    ) -> Choice:
        """The config to run, which is legal for this exact shape and core count.

        Every field of `Problem` is a keyword. `cores` defaults to the table's. A dtype is a name, or torch's or
        numpy's. Raises `InputError` for a problem that no kernel can run.
        """
        fields |= {"m": m, "n": n, "k": k, "dtype": dtype, "bias": bias, "layout": layout, "out_dtype": out_dtype}
        return self.choose(Problem(**{name: _field(name, value) for name, value in fields.items()}), cores)

    def choose(self, problem: AnyProblem, cores: int | None = None) -> Choice:
        """`lookup` for a `Problem`, worked out afresh."""
        cores = self.cores if cores is None else _integer("cores", cores)
        return self.catalogue.choose(problem, make_target(self.backend, self.soc, cores, self.cache))

    def reload(self) -> bool:
        """Read the file again, while other threads go on serving. On failure, warn and change nothing."""
        try:
            self._read()
        except AscmmError as error:
            log.warning("%s. The table loaded before stays in use.", error)
            return False
        return True

    @property
    def winners(self) -> Sequence[Winner]:
        return self.catalogue.winners

    @collector_paused()
    def _read(self) -> None:
        findings = read_findings(self.path)
        winners, chosen = _select(self.path, findings.winners, self.options)
        cores = self.options.get("cores", max((winner.target.cores for winner in winners), default=None))
        target = make_target(**chosen, cores=cores)
        # One update, so that no thread sees half of the old file and half of the new.
        # The cache shadows the method, so that a hit runs no Python.
        vars(self).update(
            asdict(target),
            target=target,
            catalogue=Catalogue(findings._replace(winners=winners), target),
            lookup=lru_cache(REMEMBERED_LOOKUPS, typed=True)(Table.lookup.__get__(self)),  # or True would be 1
        )

    def __repr__(self) -> str:
        held = f"{len(self.winners)} winners, {self.soc}, {self.backend}, {self.cache} L2"
        return f"<ascmm.Table {self.path}: {held}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Table":
        return self  # copies of a patched model share their table

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.path, self.options)


def load(
    path: Path | str = "tuned.db",
    *,
    soc: str | None = None,
    backend: str | None = None,
    cache: str | None = None,
    cores: int | None = None,
    allow_estimates: bool = False,
    allow_stale: bool = False,
    host_us: int = HOST_US,
) -> Table:
    """Read the winners of a database or a snapshot. Raises `InputError` if it is missing or damaged.

    Where the file holds several, `soc` must choose the chip; `backend` defaults to the one closest to a
    device, `cache` to cold, and `cores` to the most. An NPU launches simulated winners only with
    `allow_estimates`, and stale ones only with `allow_stale`. Outside a graph capture it launches only the winners
    that save more than `host_us` over the vendor's op.
    """
    if (host_us := _integer("host_us", host_us)) < 0:
        raise InputError(f"host_us is 0 or more, not {host_us}")
    options = {
        "soc": soc and chip(soc).soc,
        "backend": backend,
        "cache": cache,
        "cores": None if cores is None else _integer("cores", cores),
        "allow_estimates": int(_flag("allow_estimates", allow_estimates)) or None,
        "allow_stale": int(_flag("allow_stale", allow_stale)) or None,
        "host_us": None if host_us == HOST_US else host_us,
    }
    path = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111, since Path's raises on an unknown user
    return Table(path, {name: value for name, value in options.items() if value not in (None, "")})


def parse_key(key: str) -> tuple[Path, dict[str, Any]] | None:
    """The file and the options that a table's key names; None if it is no key."""
    if not (match := KEY.fullmatch(key)):
        return None
    options = {name: int(text) if text.isdecimal() else text for name, text in parse_qsl(match["options"])}
    return Path(match["path"]), options


def _field(name: str, value: Any) -> Any:
    if name in DTYPE_FIELDS:
        return _dtype_name(value) if value or name == "dtype" else ""
    return _integer(name, value) if name in SIZE_FIELDS else _flag(name, value) if name in FLAG_FIELDS else value


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool"):
        raise InputError(f"{name} is an integer, not {value}")
    return operator.index(value)  # such as numpy's integers


def _flag(name: str, value: Any) -> bool:
    if getattr(value, "ndim", 0) or value not in (True, False, None):  # the text "false" would be true
        raise InputError(f"{name} is True or False, not {value!r}")
    return bool(value)


def _dtype_name(dtype: Any) -> str:
    if (text := getattr(dtype, "__name__", str(dtype))) in DTYPE_BYTES:
        return text
    return parse_dtype(text)


def _select(path: Path, winners: list[Winner], options: dict[str, Any]) -> tuple[list[Winner], dict[str, str]]:
    """Narrow the winners to one chip, back end and cache state."""
    kind = {"soc": DEFAULT_SOC, "backend": BACKENDS[0], "cache": "cold"}  # what a table with no winner stands for
    kind_of, asked = operator.attrgetter(*kind), {name: options[name] for name in kind if name in options}
    if not winners:
        return [], kind | asked
    held = {kind_of(each.target) for each in winners}
    fitting = [key for key in held if asked.items() <= set(zip(kind, key, strict=True))]
    if len({soc for soc, _, _ in fitting}) != 1:
        several = "several chips, so choose one with soc= or --soc"
        cause = several if fitting else f"no winner for {' '.join(asked.values())}"
        raise InputError(f"{path}: {cause}; it holds {', '.join(sorted(map(' '.join, held)))}")
    best = min(fitting, key=lambda key: (-BACKENDS.index(key[1]), CACHE_STATES.index(key[2])))
    return [each for each in winners if kind_of(each.target) == best], dict(zip(kind, best, strict=True))
