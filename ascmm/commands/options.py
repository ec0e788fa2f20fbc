"""Options that several commands share, so that they are spelt and explained alike."""

from collections.abc import Callable
from dataclasses import Field
from functools import partial, reduce, wraps
from pathlib import Path
from typing import Any

import click

from ascmm.dtypes import parse_dtype
from ascmm.errors import InputError
from ascmm.hardware import BACKENDS, CACHE_STATES, SHIPPED_PROFILE, load_profile
from ascmm.problems import DTYPE_FIELDS, OPTION_FIELDS, Problem
from ascmm.search_spaces import load_plugin
from ascmm.shapes.values import split_shape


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


FILE = File(dir_okay=False, path_type=Path)
SIZE = click.IntRange(min=1)
_CACHE = click.Choice(CACHE_STATES, case_sensitive=False)

db = click.option("--db", type=FILE, default="tuned.db", help="The database of results.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
backend = click.option(
    "--backend",
    type=click.Choice(["auto", *BACKENDS], case_sensitive=False),
    default="auto",
    help="What times a config. auto takes an NPU where there is one, and otherwise the simulator.",
)
soc = click.option("--soc", help="The chip.  [default: the NPU's own, or Ascend910B3 on a simulator]")
cache = click.option(
    "--cache",
    type=_CACHE,
    default="cold",
    help="The state of L2. With cold, weights come from HBM, as in serving.",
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


def together(*parameters: Callable[..., Any]) -> Callable[..., Any]:
    """One decorator for several options, which the help lists in this order."""
    return lambda command: reduce(lambda decorated, add: add(decorated), reversed(parameters), command)


held_target = together(
    click.option("--soc", help="The chip, where the database holds several."),
    click.option(
        "--backend",
        type=click.Choice(BACKENDS, case_sensitive=False),
        help="Whose results to use.  [default: the first held of npu, camodel, sim]",
    ),
    click.option("--cache", type=_CACHE, help="The state of L2.  [default: cold, if held]"),
)


def _dtype(_context: click.Context, option: click.Parameter, given: str | None) -> str:
    try:
        return parse_dtype(given or "") if given or option.default else ""
    except InputError as error:
        raise InputError(f"{option.opts[0]}: {error}") from None


def _field_option(field: Field[Any]) -> Callable[..., Any]:
    option = partial(click.option, f"--{field.name.replace('_', '-')}", help=field.metadata["help"])
    if field.type is bool:
        return option(is_flag=True)
    if field.name in DTYPE_FIELDS:
        return option(metavar="DTYPE", default=field.default or None, callback=_dtype)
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
        others = {name: given.pop(name) for name in OPTION_FIELDS}
        command(problem=Problem(**sizes, **others) if sizes else None, **given)

    sizes = click.argument("sizes", metavar="M N K", nargs=-1, required=required, callback=_sizes)
    return together(sizes, *FIELD_OPTIONS.values())(with_problem)
