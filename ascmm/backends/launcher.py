"""Runs a config on torch's NPU tensors, for the tuner and the dispatcher alike."""

import threading
from collections.abc import Callable
from functools import cache, partial

import torch
import torch_npu
from torch import Tensor

from ascmm import kernels
from ascmm.kernels import runtime
from ascmm.records import Config, Problem, Target

TORCH_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "int32": torch.int32}

Run = Callable[..., Tensor]

# torch_npu submits its operators from a background queue. Asking for the stream drains that queue, which puts
# our launch behind them; so ask before every launch. Its own compiled graphs use the same call.
current_stream: Callable[[int], int] = torch_npu._C._npu_getCurrentRawStream

_preparing = threading.RLock()  # while PyAsc compiles, no other thread can even build one of its structs


def prepare(problem: Problem, target: Target, config: Config, device_index: int) -> Run:
    """Compile a config from `search_spaces.resolve`, and give `run(x, weight, bias, scale) -> y`.

    `run` takes contiguous tensors on that device, and launches on torch's current stream. It never waits or
    copies, so a graph can capture it; `prepare` does both, so call that first. Any thread may call either.
    """
    if config.family == "vendor":
        return partial(_vendor, problem.layout)
    with _preparing:
        launch = kernels.plan(problem, target, config)
        enqueue = bind(launch, target.soc, device_index)
    device, shape = torch.device("npu", device_index), (problem.m, problem.n)
    written, wanted = TORCH_DTYPES[launch.output_dtype(problem)], TORCH_DTYPES[problem.out_dtype]

    def run(
        x: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None, allocate: Run = torch.empty
    ) -> Tensor:
        with torch_npu.npu.device(device_index):
            y = (torch.zeros if launch.accumulates else allocate)(shape, dtype=written, device=device)
            addresses = x.data_ptr(), weight.data_ptr(), _address(bias), _address(scale), y.data_ptr()
            enqueue(current_stream(device_index), addresses)
            return y if written is wanted else y.to(wanted)

    return run


def bind(launch: kernels.Launch, soc: str, device_index: int) -> runtime.Enqueue:
    # torch goes first: it sets CANN up in its own way, and warns where PyAsc has done so already.
    with _preparing, torch_npu.npu.device(device_index):
        runtime.start(soc)
        return runtime.bind(launch, soc, lambda data: _constant(data, device_index).data_ptr())


@cache
def _constant(data: bytes, device_index: int) -> Tensor:
    """Never freed: a captured graph may point to it long after `run` is gone."""
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(torch.device("npu", device_index))


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _vendor(
    layout: str, x: Tensor, weight: Tensor, bias: Tensor | None, scale: None, allocate: Run = torch.empty
) -> Tensor:
    return torch.nn.functional.linear(x, weight.t() if layout == "kn" else weight, bias)
