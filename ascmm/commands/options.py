"""What several commands share, so that their options are spelt and explained alike."""

import re
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import Field
from functools import partial, reduce, wraps
from pathlib import Path
from typing import Any

import click

from ascmm.dtypes import parse_dtype
from ascmm.errors import AscmmError, InputError
from ascmm.hardware import BACKENDS, CACHE_STATES, SHIPPED_PROFILE, load_profile
from ascmm.problems import DTYPE_FIELDS, OPTION_FIELDS, Problem
from ascmm.search_spaces import load_plugin
from ascmm.shapes.values import split_shape

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_AMOUNT = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?=([dhms]))(?:days?|hours?|min(?:ute)?s?|sec(?:ond)?s?|[dhms])\s*")


@contextmanager
def interruptible(message: str = "interrupted") -> Iterator[None]:
    """Make SIGTERM unwind the stack as Ctrl-C does, and end both with `message`."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        raise AscmmError(message) from None


class Parsed(click.ParamType):
    """An option's text, as a function reads it. Click names the option if that raises an InputError."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except InputError as error:
            self.fail(str(error), param, ctx)


class File(click.Path):
    """A path that the file system can look up, whether or not there is a file yet."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path = Path(value)
        try:
            path.stat()
        except FileNotFoundError:
            pass
        except OSError as error:
            self.fail(f"{click.format_filename(path)}: {error.strerror}", param, ctx)
        if ctx and param:
            ctx.meta.setdefault("ascmm.files", []).append((param.name, path))
        return super().convert(value, param, ctx)


def files_beside(option: str) -> list[Path]:
    """The files that the command's other options name."""
    return [path for name, path in click.get_current_context().meta["ascmm.files"] if name != option]


def _seconds(text: str) -> float:
    spelt = text.strip().lower() + "s" * text.strip().replace(".", "", 1).isdigit()
    seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in _AMOUNT.findall(spelt))
    if _AMOUNT.sub("", spelt) or not seconds:
        raise InputError(f"{text!r} is not a duration above zero, such as 90s, 45m or 1h30m")
    return seconds


def _device_ids(text: str) -> list[int]:
    if not re.fullmatch(r"\s*[0-9]{1,4}([\s,]+[0-9]{1,4})*[\s,]*", text):
        raise InputError(f"{text!r} is not a list of device numbers, such as 0,1")
    return [int(word) for word in text.replace(",", " ").split()]


def together(*parameters: Callable[..., Any]) -> Callable[..., Any]:
    """One decorator for several options, which the help lists in this order."""
    return lambda command: reduce(lambda decorated, add: add(decorated), reversed(parameters), command)


DURATION = Parsed("duration", _seconds)
FILE = File(dir_okay=False, path_type=Path)
SIZE = click.IntRange(min=1)
_CACHE = click.Choice(CACHE_STATES, case_sensitive=False)

db = click.option("--db", type=FILE, default="tuned.db", help="The database of results.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
cache = click.option(
    "--cache", type=_CACHE, default="cold", help="The state of L2. With cold, weights come from HBM, as in serving."
)
profile = click.option(
    "--profile",
    type=FILE,
    callback=lambda _context, _option, path: load_profile(path) if path else SHIPPED_PROFILE,
    help="Timing constants from `ascmm calibrate`, in place of the shipped ones.",
)
plugin = click.option(
    "--plugin",
    type=FILE,
    multiple=True,
    expose_value=False,
    callback=lambda _context, _option, paths: [load_plugin(path) for path in paths],
    help="A Python file that defines a kernel family. May be repeated.",
)
# The next two give keywords of `WorkerOptions`, as `profile` does.
where_to_run = together(
    click.option(
        "--backend",
        type=click.Choice(["auto", *BACKENDS], case_sensitive=False),
        default="auto",
        help="What times a config. auto takes an NPU where there is one, and otherwise the simulator.",
    ),
    click.option("--soc", help="The chip.  [default: the NPU's own, or Ascend910B3 on a simulator]"),
    click.option("--devices", type=Parsed("list", _device_ids), default="0", help="The NPUs to use, a worker each."),
    click.option(
        "--trial-timeout",
        "trial_timeout_s",
        type=DURATION,
        help="When to give a trial up as hung.  [default: 2m; 10m on npu; 30m on camodel]",
    ),
    plugin,
)
many_workers = together(
    click.option(
        "--jobs",
        metavar="N",
        type=click.IntRange(1, 1024),
        help="Worker processes for a simulator, or to find hazards on an NPU host.  [default: one per CPU, up to 8]",
    ),
    click.option("--ray", metavar="ADDRESS", help="Run the trials on this Ray cluster: HOST:PORT, or auto."),
)
held_target = together(
    click.option("--soc", help="The chip, where the database holds several."),
    click.option(
        "--backend",
        type=click.Choice(BACKENDS, case_sensitive=False),
        help="Whose results to use.  [default: the first held of npu, camodel, sim]",
    ),
    click.option("--cache", type=_CACHE, help="The state of L2.  [default: cold, if held]"),
    plugin,
)


def _field_option(field: Field[Any]) -> Callable[..., Any]:
    option = partial(click.option, f"--{field.name.replace('_', '-')}", help=field.metadata["help"])
    if field.type is bool:
        return option(is_flag=True)
    if field.name in DTYPE_FIELDS:
        return option(type=Parsed("dtype", parse_dtype), default=field.default or None)
    choices = field.metadata["choices"]
    return option(type=click.Choice(choices, case_sensitive=False) if choices else SIZE, default=field.default)


FIELD_OPTIONS = {name: _field_option(field) for name, field in OPTION_FIELDS.items()}


def _sizes(context: click.Context, argument: click.Parameter, given: tuple[str, ...]) -> dict[str, int]:
    """Three numbers, or 16x4096x512 as a report prints it."""
    if not given:
        return {}
    try:
        texts: dict[str, Any] = split_shape(" ".join(given))
    except InputError:
        raise click.BadParameter("give M, N and K, as 16 4096 512 or 16x4096x512") from None
    return {name: SIZE.convert(text, argument, context) for name, text in texts.items()}


def problem(command: Callable[..., None], required: bool = True) -> Callable[..., None]:
    """Adds M, N, K and an option for each other field of a `Problem`. The command gets them as `problem`."""

    @wraps(command)
    def with_problem(sizes: dict[str, Any], **given: Any) -> None:
        others = {name: value for name in OPTION_FIELDS if (value := given.pop(name))}
        command(problem=Problem(**sizes, **others) if sizes else None, **given)

    sizes = click.argument("sizes", metavar="M N K", nargs=-1, required=required, callback=_sizes)
    return together(sizes, *FIELD_OPTIONS.values())(with_problem)
