"""A digest of a kernel's code, so that a change to it makes results stale and the rest of its script does not."""

import ast
import hashlib
import inspect
import linecache
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from asc.language.core.struct import Struct

from ascmm import provenance
from ascmm.user_kernels.memory import as_numpy, is_array

# All other code is the user's, wherever it is installed.
LIBRARIES = sys.stdlib_module_names | {"asc", "ascmm", "ml_dtypes", "numpy", "scipy", "torch", "torch_npu"}
# Where a jit function, a decorator, a method or a property keeps its code.
WRAPPED = ("fn", "default_options", "__wrapped__", "__func__", "__self__", "func", "fget", "pyfunc")
OWN_DUNDERS = ("__call__", "__getattr__", "__getitem__", "__init__", "__post_init__")  # the rest vary with Python


def revision(*roots: Any) -> str:
    """Covers the functions' code, and the helpers, classes and constants that they name."""
    values, words = list(roots), []
    first_places: dict[int, int] = {}
    for place, value in enumerate(values):  # the list grows as parts are found
        if isinstance(value, int | float | str | bytes | Enum | None):
            words.append(repr(value))
        elif (first := first_places.setdefault(id(value), place)) < place and not isinstance(value, tuple):
            words.append(f"@{first}")  # not for tuples, since Python may or may not merge equal ones
        else:
            values += (parts := list(_parts(value)))
            words.append(f"({len(parts)})")
    return provenance.digest(" ".join(words))


def _parts(value: Any) -> Iterator[Any]:
    if is_users_object := _is_users(type(value).__module__):
        yield type(value)
    if isinstance(value, list | tuple | dict):
        yield from value.items() if isinstance(value, dict) else value
    elif isinstance(value, set | frozenset):
        yield from sorted(value, key=repr)
    elif is_array(value):  # its repr leaves out the middle
        yield from (tuple(value.shape), str(value.dtype), hashlib.sha256(as_numpy(value).tobytes()).digest())
    elif isinstance(value, Struct):
        yield from (type(value), bytes(value.pack()))
    elif inspect.iscode(value):
        yield from (value.co_code, value.co_names, value.co_consts)
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif inspect.isfunction(value) and _is_users(value.__globals__.get("__name__", "")):
        yield from _function_parts(value)
    elif isinstance(value, ModuleType):
        if _is_users(value.__name__) and (file := getattr(value, "__file__", None) or "").endswith(".py"):
            yield provenance.fingerprint(Path(file))
    elif inspect.isclass(value):
        yield value.__name__
        if _is_users(value.__module__):
            yield from value.__bases__
            yield from (each for each in vars(value).items() if each[0] in OWN_DUNDERS or each[0][:2] != "__")
    elif is_users_object or isinstance(value, SimpleNamespace):
        slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
        yield getattr(value, "__dict__", {}) | slots or _printed(value)
    elif type(value).__module__.startswith("asc.") and hasattr(value, "__dict__") and not hasattr(value, "fn"):
        yield from (type(value), vars(value))  # PyAsc's dtypes and settings have no repr that tells them apart
    else:
        wrapped = [getattr(value, name) for name in WRAPPED if hasattr(value, name)]
        yield from wrapped if any(map(callable, wrapped)) else [_printed(value)]


def _function_parts(function: Any) -> Iterator[Any]:
    """`inspect.getsource` would give a lambda's whole statement, and a function's decorators."""
    code = function.__code__
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    scope = function.__globals__ | dict(zip(code.co_freevars, cells, strict=True))
    yield from (function.__defaults__, function.__kwdefaults__)
    linecache.checkcache(code.co_filename)
    file = ast.walk(ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__))))
    sources = [node for node in file if isinstance(node, ast.FunctionDef | ast.Lambda) and _is_source_of(node, code)]
    if len(sources) != 1:  # it was typed at a prompt, or shares its line with another lambda
        yield from (code, _named(scope, {*code.co_names, *code.co_freevars}, set(code.co_names)))
    for node in sources:
        own = [node.args, node.body] if isinstance(node, ast.Lambda) else [node.args, *node.body]
        yield " ".join(provenance.words(own))
        nodes = [each for part in own for each in ast.walk(part)]
        names = {each.id for each in nodes if isinstance(each, ast.Name)} - set(code.co_varnames)
        imported = _imported(nodes, function.__globals__)
        attributes = {each.attr for each in nodes if isinstance(each, ast.Attribute)}
        yield _named(scope | imported, names | imported.keys(), attributes)


def _imported(nodes: list[ast.AST], scope: dict[str, Any]) -> dict[str, Any]:
    """What the import statements among these nodes take from the user's modules."""
    imported: dict[str, Any] = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [each.name for each in node.names] if isinstance(node, ast.Import) else [node.module or ""]
            if getattr(node, "level", 0) or any(map(_is_users, modules)):
                with suppress(ImportError):  # the function may not need it, or may say so itself
                    exec(ast.unparse(node), scope, imported)
    return imported


def _named(scope: dict[str, Any], names: set[str], attributes: set[str]) -> dict[str, Any]:
    """The values of these names. One of the user's modules stands for those of its attributes that the code uses."""
    values = {name: scope[name] for name in sorted(names & scope.keys())}
    for name, value in values.items():
        if isinstance(value, ModuleType) and _is_users(value.__name__):
            values[name] = _named(vars(value), attributes, attributes - {name}) or value
    return values


def _is_source_of(node: ast.FunctionDef | ast.Lambda, code: Any) -> bool:
    first_line = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
    return (first_line, getattr(node, "name", "<lambda>")) == (code.co_firstlineno, code.co_name)


def _printed(value: Any) -> str:
    return re.sub(r" at 0x\w+", "", repr(value))


def _is_users(module: str) -> bool:
    return module.partition(".")[0] not in LIBRARIES
