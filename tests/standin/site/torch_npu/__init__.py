"""A double of torch_npu. Tensors really have the device type "npu"; their memory is the host's."""

import sys
from types import SimpleNamespace

from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from torch_npu import npu

_setup_privateuseone_for_python_backend("npu", npu)

from torch_npu import profiler  # noqa: E402
from torch_npu.operators import (  # noqa: E402
    npu_grouped_matmul,
    npu_grouped_matmul_swiglu_quant,
    npu_grouped_matmul_swiglu_quant_v2,
    npu_quant_matmul,
)
from torch_npu.tensors import as_cast, get_npu_format, npu_format_cast  # noqa: E402

__all__ = ["get_npu_format", "npu", "npu_format_cast", "npu_grouped_matmul", "npu_quant_matmul", "profiler"]
__all__ += ["npu_grouped_matmul_swiglu_quant", "npu_grouped_matmul_swiglu_quant_v2"]
__version__ = "2.13.0"

_C = sys.modules["torch_npu._C"] = SimpleNamespace(
    _npu_getCurrentRawStream=npu.raw_stream,
    _npu_getOption=lambda name: b"enable" if getattr(npu.config, name.lower()) else b"disable",
    _npu_getDeviceWithoutSet=npu.device_if_set,
    _tensor_construct_from_storage=as_cast,
)
sys.modules["vllm_ascend"] = None  # its operators are linked to the real torch_npu
