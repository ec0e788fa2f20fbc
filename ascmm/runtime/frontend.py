"""PyAsc's compiler front end, run without CANN. Every private call that this needs is here."""

import ast
import ctypes
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, wraps
from textwrap import dedent
from typing import Any, TypeVar, cast
from unittest import mock

import asc
from asc._C import ir
from asc.codegen import name_scope
from asc.codegen.errors import CodegenError
from asc.codegen.function import FunctionLocation
from asc.codegen.function_visitor import FunctionVisitor
from asc.codegen.specialization import PointerArgType, Specialization
from asc.language.core.utils import global_builder
from asc.lib.runtime import state
from asc.runtime import config
from asc.runtime.compiler import CompileOptions
from asc.runtime.jit import CodegenOptions, MockTensor

from ascmm.dtypes import DTYPES
from ascmm.errors import BackendError
from ascmm.hardware import chip
from ascmm.runtime.launch import Launch, Pointer, compiling

F = TypeVar("F", bound=Callable[..., Any])

ASC_DTYPES = {name: getattr(asc, dtype.pyasc) for name, dtype in DTYPES.items()}
KERNEL_TYPES = {
    "AIC_ONLY": "cube",
    "MIX_AIC_1_0": "cube",
    "AIV_ONLY": "vector",
    "MIX_AIV_1_0": "vector",
    "MIX_AIC_1_2": "mixed",
}


def inlined(function: F) -> F:
    """Device code that is written out at each call, from a kernel or from any helper.

    PyAsc compiles a helper under `@asc.jit` only once, with the constants of its first call, and passes it nothing but
    numbers and tensors. This one takes and returns any Python value, such as a tuple of tensors or another helper.
    As in a kernel, `if` and `for` run on the device, unless a condition is a constant. Only its last line may return.
    """

    @cache
    def parsed() -> tuple[list[str], list[ast.stmt], FunctionLocation]:
        lines, first_line = inspect.getsourcelines(function)
        definition: Any = ast.parse(dedent("".join(lines))).body[0]
        return lines, definition.body, FunctionLocation(inspect.getfile(function), first_line - 1)

    signature = inspect.signature(function)

    @wraps(function)
    def write_out(*arguments: Any, **named: Any) -> Any:
        (lines, (*body, last), location), builder = parsed(), global_builder.get_ir_builder()
        place, callers_line = builder.save_insertion_point(), builder.get_loc()
        names = function.__globals__ | {"range": asc.range}
        visitor = FunctionVisitor(lines, Specialization({}), names, location, CodegenOptions())
        builder.restore_insertion_point(place)  # a new visitor goes to the top of the module
        visitor.state.inside_function = True
        for name, value in signature.bind(*arguments, **named).arguments.items():
            visitor.scope.save(name, value)
        visitor.visit_statements(body)
        result = visitor.visit(last.value if isinstance(last, ast.Return) else last)
        builder.set_loc(callers_line)
        return result

    return cast(F, write_out)


def variables(*values: Any) -> tuple[Any, ...]:
    """New int32 variables that a loop can carry, with these values.

    In PyAsc `a = 0` makes a constant, and `a = b` a second name for `b`. A loop that assigns to either is miscompiled.
    """
    return tuple(asc.number(value, asc.int32) + 0 for value in values)


@dataclass(frozen=True)
class Lowered:
    name: str
    ir: str  # after PyAsc's passes, with source locations
    source: str  # Ascend C
    options: Any  # for the compiler, as the passes left them
    argument_kinds: Any

    @property
    def kernel_type(self) -> str:
        """What a block is: a "cube" core, a "vector" core, or a cube and two vector cores ("mixed")."""
        name = self.options.kernel_type.name
        if name not in KERNEL_TYPES:
            raise BackendError(f"{self.name} has the kernel type {name}; use one of {', '.join(KERNEL_TYPES)}")
        return KERNEL_TYPES[name]

    @property
    def auto_sync(self) -> bool:
        return bool(self.options.auto_sync)


_lowered: dict[Hashable, Lowered] = {}


def lower(launch: Launch, soc: str, *, anew: bool = False) -> Lowered:
    """Compile a launch's kernel to IR and Ascend C, once for each variant, or else `anew`."""
    key = variant(launch), soc
    with compiling:
        if anew or key not in _lowered:
            _lowered[key] = _run_front_end(launch, soc)
    return _lowered[key]


def variant(launch: Launch) -> tuple[Any, ...]:
    """Equal for two launches that one binary can serve."""
    constants = _constants(launch)
    values = (
        _as_key(value) if name in constants else value if isinstance(value, Pointer) else type(value)
        for name, value in launch.arguments.items()
    )
    return launch.kernel, repr(launch.options), *values


def _as_key(constant: Any) -> tuple[Any, ...]:
    """1, 1.0 and True are equal, but compile differently. A dtype has no hash, so its name stands in."""
    constant = asc.ConstExpr.unwrap(constant)
    if isinstance(constant, list | tuple):
        return type(constant), *map(_as_key, constant)
    fields = None if callable(constant) else repr(getattr(constant, "__dict__", None))  # they may change in place
    return type(constant), constant if isinstance(constant, Hashable) else str(constant), fields


def runtime_arguments(launch: Launch) -> dict[str, Any]:
    """The arguments that the binary takes, in its order."""
    constants = _constants(launch)
    return {name: launch.arguments[name] for name in _parameters(launch.kernel) if name not in constants}


def stand_ins(launch: Launch) -> dict[str, Any]:
    """All arguments, with a typed mock for each pointer: enough to compile with."""
    arguments = {name: launch.arguments[name] for name in _parameters(launch.kernel)}
    pointers = {name: value for name, value in arguments.items() if isinstance(value, Pointer)}
    return arguments | {name: MockTensor(_declared(pointer)) for name, pointer in pointers.items()}


def _declared(pointer: Pointer) -> Any:
    usual = ASC_DTYPES[pointer.dtype]
    return getattr(asc, DTYPES[pointer.dtype].numpy, usual) if pointer.native else usual


@cache
def _parameters(kernel: Any) -> list[str]:
    return list(inspect.signature(kernel.fn).parameters)


def _constants(launch: Launch) -> set[str]:
    """The parameters that are declared as constants, or are given one."""
    given = {name for name, value in launch.arguments.items() if isinstance(value, asc.ConstExpr)}
    return _constant_names(launch.kernel) | given


@cache
def _constant_names(kernel: Any) -> set[str]:
    annotations = inspect.get_annotations(kernel.fn, eval_str=True)
    return {name for name, kind in annotations.items() if getattr(kind, "__origin__", kind) is asc.ConstExpr}


class _OrderedSet(dict[str, None]):
    """PyAsc keeps a loop's variables in a set, so its output, and our key for a binary, would vary by process."""

    add = dict.setdefault


def platform_of(soc: str) -> config.Platform:
    """The chip as PyAsc's compiler knows it."""
    try:
        return config.Platform(chip(soc).compiled_as or soc)
    except ValueError:
        raise BackendError(f"this build of PyAsc does not know {soc}; pyasc-dev knows more chips") from None


@contextmanager
def _explaining_errors(kernel: Any) -> Iterator[None]:
    """PyAsc's own message counts lines from the start of a function that it does not name."""
    try:
        yield
    except CodegenError as error:
        # Its traceback holds IR, which crashes the process if it is freed after its context. So that is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kernel.context))
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
        where = [each.location for each in owners if isinstance(each, FunctionVisitor)][-1]
        line = where.line_offset + getattr(error.node, "lineno", 1)
        error.message = f"{where.filename}:{line}: {error.error_message}"
        raise


def _run_front_end(launch: Launch, soc: str) -> Lowered:
    kernel, options = launch.kernel, {**launch.kernel.default_options, **launch.options}
    # PyAsc 1.1.1 counts a kernel's lines as if its decorators took one.
    def_line = kernel.starting_line_number + [line.split()[:1] for line in kernel.src].index(["def"])
    kernel.location.line_offset = def_line - kernel.node.lineno
    codegen_options = kernel.extract_kwargs(getattr(kernel.codegen, "options_cls", CodegenOptions), options)
    compile_options = kernel.extract_kwargs(getattr(kernel.compiler, "options_cls", CompileOptions), options)
    values, constants = kernel.split_args(stand_ins(launch), inspect.get_annotations(kernel.fn, eval_str=True))
    types = {  # PyAsc would import torch to find out that a mock is no torch tensor
        name: PointerArgType(value.dtype) if isinstance(value, MockTensor) else kernel.get_arg_type(value)
        for name, value in values.items()
    }
    # The compiler object insists on finding two executables, though nothing below runs them.
    tools = dict.fromkeys(("PYASC_COMPILER", "PYASC_LINKER"), sys.executable)
    with mock.patch.dict(os.environ, tools), mock.patch.object(state, "soc_verison", platform_of(soc)):
        compiler = kernel.compiler(compile_options)
        with mock.patch.object(name_scope, "set", _OrderedSet, create=True), _explaining_errors(kernel):
            module = kernel._run_codegen(Specialization(types, constants), codegen_options)
        if hasattr(compiler, "preprocess_module"):  # only pyasc-dev has this step
            compiler.preprocess_module(module)
        compiler.run_passes(module)
        if hasattr(compiler, "postprocess_module"):
            compiler.postprocess_module(module)
        text, source = str(module), compiler.run_translation(module)
        return Lowered(kernel.__name__, text, source, compiler.options, ir.get_kernel_arg_attrs(module))
