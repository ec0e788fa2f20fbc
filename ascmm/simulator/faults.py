"""What the simulator raises."""

from ascmm.errors import BackendError


class Fault(Exception):
    """The kernel does something that hangs a device, corrupts memory or leaves the result to chance."""

    def __init__(self, location: str, what: str) -> None:
        super().__init__(f"{location}: {what}")


class Unsupported(BackendError):
    """The kernel or the chip is outside what the simulator models, so it has no verdict."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the embedded simulator cannot run {what}; use --backend npu or --backend camodel")
