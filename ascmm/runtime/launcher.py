"""Runs a config on torch's NPU tensors, for the tuner and the dispatcher alike."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

import torch
import torch_npu
from torch import Tensor

from ascmm import runtime
from ascmm.errors import InputError
from ascmm.hardware import Target
from ascmm.operations import TensorSpec, operation_of
from ascmm.problems import AnyProblem
from ascmm.records import Config
from ascmm.runtime import binaries
from ascmm.runtime.launch import compiling
from ascmm.runtime.layouts import ROW_MAJOR_FORMATS
from ascmm.runtime.tensors import torch_dtype

Run = Callable[..., Any]

# torch_npu submits its operators from a background queue. Asking for the stream drains that queue, which puts
# our launch behind them; so ask before every launch. Its own compiled graphs use the same call.
current_stream: Callable[[int], int] = torch_npu._C._npu_getCurrentRawStream
current_device: Callable[[], int] = torch_npu._C._npu_getDeviceWithoutSet  # -1 on a thread that has none yet
npu_format: Callable[[Tensor], int] = torch.ops.npu.get_npu_format.default._op  # its wrappers take as long again


def prepare(problem: AnyProblem, target: Target, config: Config, device_index: int) -> Run:
    """Compile a config from `search_spaces.resolve`, and give `run(tensors, arguments=None)`.

    `run` takes tensors on that device by name, adds the outputs that are missing, and returns the first output.
    `arguments` replace the launch's integers by name. It launches on torch's current stream, and never waits or
    copies, so a graph can capture it; `prepare` does both, so call that first. Any thread may call either.

    Each call takes its workspaces from torch's allocator, which reuses memory only in the order of one stream, and
    keeps it for a captured graph.
    """
    outputs = [spec.name for spec in operation_of(problem).tensors(problem) if spec.role == "output"]
    if not isinstance(launch := runtime.plan(problem, target, config), runtime.Launch):
        return partial(_call_torch, launch, outputs)
    return _runner(launch, target.soc, device_index, launch.tensors(problem), outputs[0])


def in_place(launch: runtime.Launch, soc: str, device_index: int) -> Callable[[Mapping[str, Tensor]], None]:
    """As `prepare`, for a caller who has made the launch and brings all of its tensors, in any strides."""
    run = _runner(launch, soc, device_index, launch.workspaces)

    def checked(tensors: Mapping[str, Tensor]) -> None:
        require_row_major(tensors)
        run(dict(tensors))

    return checked


def _runner(launch: runtime.Launch, soc: str, device_index: int, specs: Iterable[TensorSpec], result: str = "") -> Run:
    enqueue, address_of = bind(launch, soc, device_index), Tensor.data_ptr
    written = [(spec.name, _allocator(spec, device_index)) for spec in specs if spec.is_written]

    def run(tensors: dict[str, Tensor], arguments: Mapping[str, int] | None = None) -> Tensor | None:
        if current_device() != device_index:
            with torch_npu.npu.device(device_index):
                return run(tensors, arguments)
        for name, allocate in written:
            if name not in tensors:
                tensors[name] = allocate()
        enqueue(current_stream(device_index), tensors, arguments, address_of)
        return tensors.get(result)

    return run


def _allocator(spec: TensorSpec, device_index: int) -> Callable[[], Tensor]:
    """`new_empty` is quicker than `torch.empty`, which has to parse a type and a device."""
    like = _constant(bytes(8), device_index).view(torch_dtype(spec.dtype))
    return partial(like.new_empty, *spec.shape or [()])


def require_row_major(tensors: Mapping[str, Tensor]) -> None:
    """The strides of a tensor in a private format, such as FRACTAL_NZ, do not describe its memory."""
    for name, tensor in tensors.items():
        if npu_format(tensor) not in ROW_MAJOR_FORMATS:
            raise InputError(f"{name} is not in a row-major format; pass torch_npu.npu_format_cast({name}, 2)")


def bind(launch: runtime.Launch, soc: str, device_index: int) -> binaries.Enqueue:
    # torch goes first: it sets CANN up in its own way, and warns where PyAsc has done so already.
    with compiling, torch_npu.npu.device(device_index):
        binaries.start(soc)
        return binaries.bind(launch, soc, lambda data: _constant(data, device_index).data_ptr(), device_index)


@cache
def _constant(data: bytes, device_index: int) -> Tensor:
    """Never freed: a captured graph may point to it long after `run` is gone."""
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(torch.device("npu", device_index))


def _call_torch(
    call: Callable[..., Any], outputs: list[str], tensors: dict[str, Tensor], arguments: Mapping[str, float] = {}
) -> Tensor:
    """`call` takes the inputs and the arguments by name, and returns the output, or a tuple of several."""
    results = call(**{name: tensor for name, tensor in tensors.items() if name not in outputs}, **arguments)
    tensors.update(zip(outputs, results if len(outputs) > 1 else [results], strict=True))
    return tensors[outputs[0]]
