"""`ascmm run`."""

import os
import runpy
import sys
import traceback
from pathlib import Path

import click

import ascmm
from ascmm.errors import InputError
from ascmm.runner import machine
from ascmm.runner.launches import Launches, LaunchFailed
from ascmm.runner.tiler import Tiler

OUR_FILES = (f"{Path(ascmm.__file__).parent}{os.sep}", "<frozen runpy>", runpy.__file__)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--soc", help="The chip.  [default: the one that the script sets, or Ascend910B1]")
@click.option("--pad", type=click.IntRange(0, 2**30), default=0, metavar="BYTES", help="Room after each tensor.")
@click.option(
    "--trace",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="Write each launch's simulated timeline here, for ui.perfetto.dev.",
)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as in `ascmm run -m pytest`.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(soc: str | None, pad: int, trace: Path | None, is_module: bool, script: str, arguments: tuple[str]) -> None:
    """Run a PyAsc script with the simulator as its chip, and check and time each launch.

    The exit code is the script's, or 1 after a fault.
    """
    if not is_module and not Path(script).exists():
        raise InputError(f"{script}: no such file")
    if trace:
        trace.mkdir(parents=True, exist_ok=True)
    launches = Launches(pad, trace and trace.resolve())
    machine.install(launches, soc)
    try:
        code = _run_as_python(script, arguments, is_module)
    finally:
        _summarise(launches)
    sys.exit(1 if launches.faults else code)


def _run_as_python(script: str, arguments: tuple[str], is_module: bool) -> str | int | None:
    sys.argv = [script, *arguments]
    sys.path[0] = str(Path.cwd() if is_module else Path(script).resolve().parent)
    try:
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(str(Path(script).absolute()), run_name="__main__")
    except SystemExit as ending:
        return ending.code
    except Exception as error:
        report = _without_our_frames(traceback.TracebackException.from_exception(error))
        if isinstance(error, LaunchFailed):
            click.echo(f"Error: the launch at {report.stack[-1].filename}:{report.stack[-1].lineno} failed", err=True)
        else:
            click.echo("".join(report.format()), err=True, nl=False)
        return 1
    return 0


def _without_our_frames(report: traceback.TracebackException) -> traceback.TracebackException:
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(OUR_FILES)]
    for earlier in filter(None, (report.__cause__, report.__context__)):
        _without_our_frames(earlier)
    return report


def _summarise(launches: Launches) -> None:
    total = launches.outcomes.total()
    lines = [f"\nascmm run: {total} launch{'es' * (total != 1)} on the simulator"]
    for (kernel, soc, blocks, outcome), count in launches.outcomes.items():
        lines.append(f"  {kernel}[{blocks}] on {soc}{f', {count} times' * (count > 1)}: {outcome}")
    if Tiler.tilings:
        lines.append("The tilings from asc.lib.host are ascmm's own. CANN's differ, and so will their times.")
    click.echo("\n".join(lines))
