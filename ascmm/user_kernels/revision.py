"""A digest of a kernel's code, so that a change to it makes results stale and the rest of its script does not."""

import ast
import hashlib
import inspect
import linecache
import re
from collections.abc import Iterator
from enum import Enum
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ascmm import provenance
from ascmm.user_kernels.arrays import as_numpy, is_array


def revision(*roots: Any) -> str:
    """Covers the functions' code, and the helpers and constants that they name. Libraries are left out."""
    return provenance.digest(" ".join(_describe(roots, set())))


def _describe(value: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(value, int | float | str | bytes | Enum | None):
        yield repr(value)
    elif id(value) not in seen:
        for part in _parts(value):
            yield from _describe(part, seen | {id(value)})


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, set | frozenset):
        yield from sorted(value, key=repr)
    elif is_array(value):  # its repr leaves out the middle
        yield from (tuple(value.shape), str(value.dtype), hashlib.sha256(as_numpy(value).tobytes()).digest())
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif inspect.isfunction(getattr(value, "fn", None)):  # `@asc.jit`
        yield from (value.fn, getattr(value, "default_options", None))
    elif inspect.isfunction(value) and _is_users(value.__code__.co_filename):
        yield from _function_parts(value)
    elif isinstance(value, ModuleType):
        if _is_users(file := getattr(value, "__file__", None) or "") and file.endswith(".py"):
            yield provenance.fingerprint(Path(file))
    elif inspect.isclass(value):
        yield value.__name__
        if _is_users(getattr(inspect.getmodule(value), "__file__", None) or ""):
            yield {name: each for name, each in vars(value).items() if not name.startswith("_")}
    else:
        yield re.sub(r" at 0x\w+", "", repr(value))


def _function_parts(function: Any) -> Iterator[Any]:
    """`inspect.getsource` would give a lambda's whole statement, and a function's decorators."""
    code = function.__code__
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    scope = function.__globals__ | dict(zip(code.co_freevars, cells, strict=True))
    yield function.__defaults__
    for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))):
        if isinstance(node, ast.FunctionDef | ast.Lambda) and _is_source_of(node, code):
            own = [node.args, node.body] if isinstance(node, ast.Lambda) else [node.args, *node.body]
            yield from provenance.words(own)
            names = {each.id for part in own for each in ast.walk(part) if isinstance(each, ast.Name)}
            yield [(name, scope[name]) for name in sorted(names - set(code.co_varnames)) if name in scope]


def _is_source_of(node: ast.FunctionDef | ast.Lambda, code: Any) -> bool:
    first_line = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
    return (first_line, getattr(node, "name", "<lambda>")) == (code.co_firstlineno, code.co_name)


def _is_users(file: str) -> bool:
    folders = Path(file).parents
    library = {"site-packages", "dist-packages"} & {each.name for each in folders}
    return bool(file) and not library and not {provenance.OUR_PACKAGE, Path(ast.__file__).parent} & set(folders)
