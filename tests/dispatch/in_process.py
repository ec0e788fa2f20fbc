"""Tuning on the stand-in NPU within the calling process, where the kernels that other tests built are at hand."""

from unittest import mock

from ascmm.errors import BackendError


class InProcessWorker:
    """For faults that end no process. A new one would take longer than a whole test."""

    def __init__(self, host, device, stop):
        self.host, self.backend = host, None

    def start(self):
        self.backend = self.host.open_backend("npu", device=0)

    def call(self, backend, method, *arguments, **options):
        import torch_npu

        if backend != "npu":
            raise BackendError("the device's own worker looks for hazards")
        torch_npu.npu.set_device(0)
        return getattr(self.backend, method)(*arguments, **options)

    def close(self):
        if self.backend:
            self.backend._lock.release()


def tuning_in_process():
    return mock.patch("ascmm.autotune.workers.LocalWorker", InProcessWorker)
