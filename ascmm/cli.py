"""The two scripts: `ascmm`, and `ascmm-tune`, which is `ascmm tune`."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from ascmm.errors import AscmmError
from ascmm.packages import how_to_install

try:
    import click
except ModuleNotFoundError as error:
    sys.exit(f"Error: {how_to_install(error)}")

COMMANDS = ["tune", "shapes", "measure", "lookup", "report", "explain", "check", "export", "merge", "prune"]
COMMANDS += ["calibrate", "doctor", "run"]


class Commands(click.Group):
    """Loads a command from `ascmm.commands` only when it is called, which keeps the light ones quick."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return load_command(cmd_name) if cmd_name in COMMANDS else None


class _CurrentStderr(logging.StreamHandler):
    """A progress bar replaces `sys.stderr` while it is shown, so that lines are printed above it."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


@click.group(cls=Commands)
@click.version_option(package_name="ascmm")
def group() -> None:
    """Find the fastest correct matmul tiling for each shape on Ascend NPUs."""


def load_command(name: str) -> click.Command:
    module = "database" if name in ("report", "explain", "export", "merge", "prune", "calibrate") else name
    return getattr(import_module(f"ascmm.commands.{module}"), name)


def main(name: str = "") -> None:
    """Run this command, or the one that the user names, with the log on stderr, and each error as one message."""
    log = logging.getLogger("ascmm")
    log.addHandler(_CurrentStderr())
    log.setLevel(logging.INFO)
    try:
        with _flushed_stdout():
            command = load_command(name) if name else group
            command(help_option_names=["-h", "--help"], show_default=True, max_content_width=110)
    except AscmmError as error:
        _fail(str(error), error.exit_code)
    except ModuleNotFoundError as error:
        _fail(how_to_install(error))
    except BrokenPipeError:  # its reader has seen enough, as `head` does
        sys.exit(1)
    except OSError as error:
        _fail(f"{error.filename or 'input or output failed'}: {error.strerror or error}")
    except MemoryError:
        _fail("out of memory")


def _fail(message: str, exit_code: int = 1) -> None:
    click.echo(f"Error: {message}", err=True)
    sys.exit(exit_code)


@contextmanager
def _flushed_stdout() -> Iterator[None]:
    """Have a failure to print raised here, and not again as Python exits."""
    sys.stdout = sys.stdout or io.StringIO()  # None if the shell closed it
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may be any bytes
    try:
        yield
    finally:
        try:
            sys.stdout.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise


def tune_main() -> None:
    main("tune")
