"""What the simulator raises."""

from ascmm.errors import CannotRun


class Fault(Exception):
    """A bug in a kernel: it hangs, corrupts memory or leaves its result to chance. Takes a location and a reason."""

    def __str__(self) -> str:
        return ": ".join(self.args)


class Unsupported(CannotRun):
    """The simulator does not model this kernel or chip, so it cannot judge it. Takes the name of what it lacks."""

    def __str__(self) -> str:
        return f"the embedded simulator cannot run {self.args[0]}; use --backend npu or --backend camodel"
