"""Which table a call means: its own, the one given to `use`, or the file in ASCMM_DB."""

import logging
import os
import sys
import threading
from pathlib import Path
from typing import Any

from ascmm.errors import AscmmError, InputError
from ascmm.lookup.table import LOADED, Table, load, parse_key

log = logging.getLogger(__name__)

TableLike = Table | Path | str | None

_DEFAULT = ""
_opened: dict[str, Table | None] = {}  # by path; None is a file that could not be read
_restored: dict[str, Table | None] = {}  # by key, for graphs whose table this process has not loaded
_opening = threading.RLock()


def use(table: TableLike) -> Table | None:
    """Make `table` the one for calls that name none, in place of any before it, and return it.

    A path is read now. If that fails there is one warning, and the table in use, if any, stays.
    None goes back to ASCMM_DB.
    """
    with _opening:
        if table is None:
            _opened.pop(_DEFAULT, None)
            return None
        found = table if isinstance(table, Table) else _open(os.fspath(table))
        _opened[_DEFAULT] = found or _opened.get(_DEFAULT)
        return _opened[_DEFAULT]


def key_of(table: TableLike) -> str:
    """The text by which `find` knows a table."""
    if table is None:
        return _DEFAULT
    if isinstance(table, Table):
        return table.key
    if not isinstance(table, (str, os.PathLike)):
        raise InputError(f"table is a path or comes from ascmm.load, not {type(table).__name__}")
    return os.fspath(table)


def find(table: TableLike, fallback: str = "torch") -> Table | None:
    """The table meant, or None. A path is read on its first use only."""
    if type(table) is Table:
        return table
    key = _DEFAULT if table is None else key_of(table)
    try:
        return _opened[key]
    except KeyError:
        with _opening:
            if key in LOADED:
                return LOADED[key]
            if (saved := parse_key(key)) and saved[0].is_absolute():
                return _restore(key, *saved)
            if key not in _opened:
                _opened[key] = _open(key or os.environ.get("ASCMM_DB", ""), fallback=fallback)
            return _opened[key]


def reload(path: Path) -> None:
    """Have calls that name this file see what it holds now."""
    with _opening:
        for key, table in list(_opened.items()):
            if table is None:
                del _opened[key]
            elif table.path.resolve() == path.resolve():
                table.reload()


def _restore(key: str, path: Path, options: dict[str, Any]) -> Table | None:
    """The table of a graph from another process. One that was loaded here comes first, so that its reload counts."""
    for table in list(LOADED.values()):
        if (table.path, table.options) == (path, options):
            return table
    if key not in _restored:
        _restored[key] = restored = _open(str(path), options)
        if restored:
            del LOADED[restored.key]
    return _restored[key]


def _open(path: str, options: dict[str, Any] | None = None, fallback: str = "torch") -> Table | None:
    if not path:
        if not os.environ.get("ASCMM_MISSES"):  # a run that only lists its shapes needs none
            log.warning("No table: pass one, call ascmm.use or set ASCMM_DB. Falling back to %s.", fallback)
        return None
    try:
        return load(path, **({"soc": local_soc()} if options is None else options))
    except AscmmError as error:
        log.warning("%s. Falling back to %s.", error, fallback)
        return None


def local_soc(index: int | None = None) -> str | None:
    """The chip of this host's NPU, if the process uses one."""
    npu = getattr(sys.modules.get("torch"), "npu", None)
    if not npu or not npu.is_available():
        return None
    return npu.get_device_properties(npu.current_device() if index is None else index).name
