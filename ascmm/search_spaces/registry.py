"""The kernel families that this process knows: ours, installed ones, and those of plugin files."""

import inspect
import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib import metadata, util
from pathlib import Path
from pkgutil import resolve_name

from ascmm.errors import InputError
from ascmm.hardware.architectures import ARCHITECTURES
from ascmm.operations import OPERATIONS, operation_of
from ascmm.problems import AnyProblem
from ascmm.provenance import INSTALL_PYASC_DEV
from ascmm.search_spaces.description import Family
from ascmm.search_spaces.direct import DIRECT
from ascmm.search_spaces.matmul_api import MDL, NORM
from ascmm.search_spaces.mixed import W4A8, W8A8

log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "ascmm.families"
USER_KERNEL = "jit:"  # starts the family name of a decorated kernel, which keeps it apart from ours
REMOVED = {"pack_x"}  # families of earlier releases, whose results may still be stored

# Having no knobs, it is never searched: it is timed once, as a rival. It changes with CANN alone.
VENDOR_OP: Family[AnyProblem] = Family(
    "vendor",
    knobs={},
    space=lambda problem, target: {},
    complete=lambda problem, target, given: given,
    rules=lambda problem, target, knobs: (),
    plan=lambda problem, target, config: resolve_name(operation_of(problem).rival)(problem),
    unsupported=lambda problem, target: (
        None if operation_of(problem).rival else f"{problem.operation} has no vendor's op"
    ),
    architectures=tuple(ARCHITECTURES),
    operation=None,
    needs_device=True,
)

_families = {built_in.name: built_in for built_in in (DIRECT, NORM, MDL, W8A8, W4A8, VENDOR_OP)}
_plugins: dict[Path, list[Family]] = {}
_pickled: dict[str, bytes] = {}


def family(name: str) -> Family:
    if name not in _families and name not in families():
        if name.startswith(USER_KERNEL):
            raise InputError(f"{name} is a kernel of @ascmm.tunable, which only its own script can run")
        if name in REMOVED:
            raise InputError(f"the family {name} was removed; tune its shapes again without it")
        known = ", ".join(families())
        raise InputError(f"unknown family {name!r}; known: {known}. One from a file needs --plugin FILE")
    return _families[name]


def families() -> dict[str, Family]:
    broken_plugins()
    return dict(_families)


def families_named(names: str | Iterable[str]) -> set[str]:
    """The known families of a list, or of a text such as "direct, mdl"."""
    return {family(name).name for name in (names.replace(",", " ").split() if isinstance(names, str) else names)}


def fingerprint(name: str) -> str:
    return family(name).fingerprint


def load_plugin(path: Path | str) -> list[Family]:
    """Run a Python file, once, and register every `Family` that it holds at its top level."""
    path = Path(os.path.realpath(path))  # `Path.resolve` raises on a loop of links
    if path not in _plugins:
        spec = util.spec_from_file_location(f"ascmm_plugin_{path.stem}", path)
        if spec is None or spec.loader is None:
            raise InputError(f"{path}: a plugin is a Python file")
        module = sys.modules[spec.name] = util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except Exception as error:
            hint = f"; the tile API needs pyasc-dev: {INSTALL_PYASC_DEV}" * ("asc.experimental" in str(error))
            raise InputError(f"{path}: cannot load this plugin: {type(error).__name__}: {error}{hint}") from error
        found = [value for value in vars(module).values() if isinstance(value, Family)]
        if not found:
            raise InputError(f"{path}: this plugin defines no ascmm.Family")
        _plugins[path] = [_register(each, path) for each in found]
    return _plugins[path]


@contextmanager
def registered(new: Family, dumps: Callable[[Family], bytes]) -> Iterator[None]:
    """Know a family that was made in memory, and so has no file to load, until the `with` block ends."""
    try:
        _pickled[new.name] = dumps(new)
    except Exception as error:
        raise InputError(f"{new.name} uses something that cannot be sent to a worker process: {error}") from error
    _add(new)
    try:
        yield
    finally:
        del _pickled[new.name], _families[new.name], OPERATIONS[new.operation.name]  # type: ignore[union-attr]


def loaded_plugins() -> list[Path | bytes]:
    """What a worker process must give to `load_plugins`, to know the families that this one does."""
    return [*_plugins, *_pickled.values()]


def load_plugins(plugins: Iterable[Path | bytes]) -> None:
    for plugin in plugins:
        if isinstance(plugin, bytes):
            _add(pickle.loads(plugin))
        else:
            load_plugin(plugin)


def _add(new: Family) -> None:
    assert new.operation
    _families[new.name], OPERATIONS[new.operation.name] = new, new.operation


@cache
def broken_plugins() -> list[str]:
    """Load the installed families, once, and name those that fail. They do not stop the others."""
    broken = []
    for entry in metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            _register(entry.load(), Path(inspect.getfile(sys.modules[entry.module])))
        except Exception as error:
            log.warning("Leaving out the family at %s: %s: %s", entry.value, type(error).__name__, error)
            broken.append(entry.value)
    return broken


def _register(new: Family, origin: Path) -> Family:
    if missing := [path for path in new.sources if not Path(path).is_file()]:
        raise InputError(f"{origin}: {new.name} names {missing[0]} in its sources, and there is no such file")
    if new.operation and type(OPERATIONS.setdefault(new.operation.name, new.operation)) is not type(new.operation):
        raise InputError(f"{origin}: the operation name {new.operation.name!r} is taken")
    own = replace(new, sources=(origin, *new.sources))
    if replace(_families.setdefault(new.name, own), sources=new.sources) != new:
        raise InputError(f"{origin}: the family name {new.name!r} is taken")
    return _families[new.name]
