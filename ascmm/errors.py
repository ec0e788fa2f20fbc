"""The errors that ascmm raises on purpose. Each message is meant for the user, as it stands."""


class AscmmError(Exception):
    """Something failed."""

    exit_code = 1


class InputError(AscmmError, ValueError):
    """A file, option or argument is bad. The message names it, and the line where there is one."""

    exit_code = 2


class BackendError(AscmmError):
    """A back end is missing or broken. This is never the fault of one config."""


class CannotRun(BackendError):
    """A sound back end cannot run one kernel or shape, through no fault of the config. It can run others."""
