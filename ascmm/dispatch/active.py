"""Which table a call means: its own, the one given to `use`, or the file in ASCMM_DB."""

import logging
import os
import sys
import threading
from pathlib import Path

from ascmm.dispatch.table import LOADED, Table, load
from ascmm.errors import AscmmError

log = logging.getLogger(__name__)

TableLike = Table | Path | str | None

_DEFAULT = ""
_opened: dict[str, Table | None] = {}  # by path; None is a file that could not be read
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
    return table.key if isinstance(table, Table) else str(table)


def find(table: TableLike) -> Table | None:
    """The table meant, or None. A path is read on its first use only."""
    if isinstance(table, Table):
        return table
    key = key_of(table)
    try:
        return _opened[key]
    except KeyError:
        with _opening:
            if key in LOADED:
                return LOADED[key]
            if key not in _opened:
                _opened[key] = _open(key or os.environ.get("ASCMM_DB", ""))
            return _opened[key]


def _open(path: str) -> Table | None:
    if not path:
        log.warning("No table: pass one, call ascmm.use or set ASCMM_DB. Falling back to torch.")
        return None
    try:
        return load(path, soc=_local_soc())
    except AscmmError as error:
        log.warning("%s. Falling back to torch.", error)
        return None


def _local_soc() -> str | None:
    """The chip of this host's NPU, if the process uses one."""
    npu = getattr(sys.modules.get("torch"), "npu", None)
    return npu.get_device_properties(npu.current_device()).name if npu and npu.is_available() else None
