"""What the simulator raises."""

from ascmm.errors import BackendError


class Fault(Exception):
    """The kernel hangs a device, corrupts memory or leaves its result to chance. Takes a location and what it does."""

    def __str__(self) -> str:
        return ": ".join(self.args)


class Unsupported(BackendError):
    """The kernel or the chip is outside what the simulator models, so it has no verdict. Takes what that is."""

    def __str__(self) -> str:
        return f"the embedded simulator cannot run {self.args[0]}; use --backend npu or --backend camodel"
