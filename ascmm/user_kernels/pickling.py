"""Sends kernels to worker processes, and copies arguments. PyAsc's jit functions and structs can do neither alone."""

import inspect
import io
from typing import Any

import cloudpickle
from asc.language.core.struct import Struct
from asc.runtime.jit import JITFunction

_GENERATED = ("ctypes_class", "struct_fields", "__abstractmethods__", "_abc_impl", "__dict__", "__weakref__")


def copied(value: Any) -> Any:
    """A struct or a list as it is now, safe from the caller's later changes. Other values are returned as they are."""
    if type(value) is list:
        return [copied(each) for each in value]
    return _unpack(type(value), bytes(value.pack())) if isinstance(value, Struct) else value


def dumps(value: Any) -> bytes:
    """As `cloudpickle.dumps`."""
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, JITFunction):  # it holds all globals of its script; send only those that its code names
            value.fn.__annotations__ = inspect.get_annotations(value.fn, eval_str=True)
            state = vars(value) | {"__globals__": None, "kernel_cache": {}, "used_global_vals": {}, "context": None}
            return object.__new__, (type(value),), state, None, None, _restore
        if isinstance(value, Struct):
            return _unpack, (type(value), bytes(value.pack()))
        if isinstance(value, type) and issubclass(value, Struct) and not value.__module__.startswith("asc."):
            # cloudpickle would make the class first and add its fields later, which PyAsc refuses.
            members = {name: member for name, member in vars(value).items() if name not in _GENERATED}
            return _define, (value.__name__, value.__bases__, members, vars(value)["ctypes_class"]._pack_)
        return super().reducer_override(value)


def _restore(kernel: Any, state: dict[str, Any]) -> None:
    vars(kernel).update(state, __globals__=state["fn"].__globals__)


def _unpack(kind: Any, data: bytes) -> Any:
    struct = object.__new__(kind)
    struct.ctypes_struct = kind.ctypes_class.from_buffer_copy(data)
    return struct


def _define(name: str, bases: tuple[type, ...], members: dict[str, Any], pack: int) -> type:
    return type(name, bases, members, pack=pack)
