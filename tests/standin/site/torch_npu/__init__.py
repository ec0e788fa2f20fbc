"""A double of torch_npu. Tensors really have the device type "npu"; their memory is the host's."""

import sys
from types import SimpleNamespace

from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from torch_npu import npu

_setup_privateuseone_for_python_backend("npu", npu)

from torch_npu import profiler, tensors  # noqa: E402

__all__ = ["npu", "profiler", "tensors"]
__version__ = "2.13.0"

_C = sys.modules["torch_npu._C"] = SimpleNamespace(_npu_getCurrentRawStream=npu.raw_stream)


def get_npu_format(tensor):
    return getattr(tensor.untyped_storage(), "npu_format", 2)


def npu_format_cast(tensor, acl_format):
    """Only the label changes."""
    copy = tensor.clone()
    copy.untyped_storage().npu_format = acl_format
    return copy
