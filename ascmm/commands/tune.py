"""`ascmm tune`, which is also `ascmm-tune`."""

import json
import logging
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

import ascmm
from ascmm.commands import options, shapes
from ascmm.errors import AscmmError
from ascmm.shapes.values import parse_sizes

if TYPE_CHECKING:  # the search takes a second to import, which --help should not
    from ascmm.autotune.outcome import Outcome
    from ascmm.autotune.progress import Progress

log = logging.getLogger(__name__)

SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?=([dhms]))(?:days?|hours?|min(?:ute)?s?|sec(?:ond)?s?|[dhms])\s*")


def _seconds(_context: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    spelt = text.strip().lower() + "s" * text.strip().replace(".", "", 1).isdigit()
    seconds = sum(float(amount) * SECONDS[unit] for amount, unit in _PART.findall(spelt))
    if _PART.sub("", spelt) or not seconds:
        raise click.BadParameter(f"{text!r} is not a duration above zero, such as 90s, 45m or 1h30m")
    return seconds


def _device_ids(_context: click.Context, _option: click.Parameter, text: str) -> list[int]:
    if not re.fullmatch(r"\s*[0-9]{1,4}([\s,]+[0-9]{1,4})*[\s,]*", text):
        raise click.BadParameter(f"{text!r} is not a list of device numbers, such as 0,1")
    return [int(word) for word in text.replace(",", " ").split()]


devices = click.option(
    "--devices", metavar="LIST", default="0", callback=_device_ids, help="The NPUs to use, a worker each."
)
jobs = click.option(
    "--jobs",
    metavar="N",
    type=click.IntRange(1, 1024),
    help="Worker processes for a simulator, or to look for hazards on an NPU host.  [default: one per CPU, up to 8]",
)
ray = click.option("--ray", metavar="ADDRESS", help="Run the trials on this Ray cluster: HOST:PORT, or auto.")
trial_timeout = click.option(
    "--trial-timeout",
    "trial_timeout_s",
    metavar="DURATION",
    callback=_seconds,
    help="When to give a trial up as hung.  [default: 2m; 10m on npu; 30m on camodel]",
)


@contextmanager
def interruptible(message: str) -> Iterator[None]:
    """Make SIGTERM unwind the stack as Ctrl-C does, and end both with `message`."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        raise AscmmError(message) from None


@click.command()
@click.option(
    "--shapes",
    metavar="FILE",
    multiple=True,
    required=True,
    help="A model's folder or config.json, a shapes.yaml, a CSV or a profile. May be repeated.",
)
@options.db
@options.backend
@options.soc
@click.option(
    "--cores",
    metavar="LIST",
    callback=lambda _context, _option, text: () if text is None else parse_sizes(text, "cores"),
    help="Cube core counts to tune for, such as 20,16.  [default: all of the chip's]",
)
@options.cache
@shapes.reading_options
@options.plugin
@click.option(
    "--families",
    metavar="LIST",
    default="",
    show_default=False,
    help="The kernel families to search, such as direct, mdl, vendor or a plugin's.  [default: all]",
)
@click.option("--space", type=options.FILE, help="A YAML file of knob values to search: family, knob, values.")
@click.option("--deterministic", is_flag=True, help="Search only configs that give equal results for equal rows.")
@click.option(
    "--trials",
    metavar="N",
    type=click.IntRange(1),
    help="Configs for every shape, earlier runs included.  [default: 16 at a few M of a layer, fewer at the rest]",
)
@click.option(
    "--sampler",
    type=click.Choice(["gap", "tpe", "random", "exhaustive"], case_sensitive=False),
    default="gap",
    help="How the next config is chosen. gap learns where the cost model is wrong.",
)
@click.option("--seed", metavar="N", default=0, help="The same seed gives the same search.")
@options.profile
@jobs
@devices
@ray
@click.option(
    "--time-budget",
    "time_budget_s",
    metavar="DURATION",
    callback=_seconds,
    help="Stop after this long, such as 45m or 2h. The shapes that matter most go first.",
)
@trial_timeout
@click.option("--retry-failed", is_flag=True, help="Run the trials that are stored as failed again.")
@click.option("--dry-run", is_flag=True, help="List what is to tune, done and skipped. Needs no device.")
@options.as_json
def tune(as_json: bool, **arguments: Any) -> None:
    """Find the fastest correct tiling of each shape, and store it.

    Every trial is saved as it ends, and running again measures only what is missing.
    """
    with (
        interruptible("interrupted; the trials that ended are saved, and a rerun goes on from them"),
        _progress() as progress,
    ):
        outcome = ascmm.tune(progress=progress, **arguments)

    if as_json:
        click.echo(json.dumps(outcome.to_dict()))
    if arguments["dry_run"]:
        if not as_json:
            _print_plan(outcome)
        return
    for each in outcome.skipped:
        log.warning("Skipped %s: %s", each.case, each.reason)
    for tuned in outcome.results:
        if tuned.note:
            log.warning("%s: %s", tuned.winner.problem, tuned.note)
    if not as_json:
        _print_results(outcome)
    if failures := sum(each.failed for each in outcome.skipped):
        raise AscmmError(f"no trial passed for {failures} of the shapes; --retry-failed runs stored failures again")
    if not outcome.results:
        log.warning("Nothing was tuned: every shape was skipped, for the reasons above. --dry-run lists them too.")


@contextmanager
def _progress() -> Iterator["Progress"]:
    """A bar on a terminal, and log lines anywhere else."""
    from rich import progress as bars
    from rich.console import Console

    from ascmm.autotune.progress import log_progress

    if not sys.stderr.isatty():
        yield log_progress
        return
    line = bars.TextColumn("{task.description}", markup=False)
    columns = bars.BarColumn(20), bars.MofNCompleteColumn(), line
    handlers = [each for each in logging.getLogger("ascmm").handlers if isinstance(each, logging.StreamHandler)]
    try:
        with bars.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            for handler in handlers:
                handler.setStream(sys.stderr)  # now rich's, which prints above the bar
            task = bar.add_task("starting", total=None)
            yield lambda ended, total, text: bar.update(task, completed=ended, total=total, description=text)
    finally:
        for handler in handlers:
            handler.setStream(sys.stderr)


def _print_results(outcome: "Outcome") -> None:
    from ascmm.report.tables import report_table, show

    results = outcome.results
    show(report_table(outcome.sections, list_skipped=False))
    for coverage in outcome.coverage:
        click.echo(coverage)
    click.echo(f"{len(results)} tuned, {len(outcome.skipped)} skipped; {outcome.new_trials} new trials.")


def _print_plan(outcome: "Outcome") -> None:
    from ascmm.autotune.progress import in_words

    for each in outcome.to_tune:
        click.echo(f"tune  {each.case} ({each.reason})")
    for done in outcome.results:
        click.echo(f"done  {done.winner.problem} on {done.winner.target.cores} cores")
    for each in outcome.skipped:
        click.echo(f"skip  {each.case}: {each.reason}")
    for coverage in outcome.coverage:
        click.echo(coverage)
    counts = f"{len(outcome.to_tune)} to tune, {len(outcome.results)} done, {len(outcome.skipped)} skipped"
    needs = ""
    if outcome.to_tune and outcome.estimate:
        needs = f" That is about {outcome.estimate.trials:,} trials, in roughly {in_words(outcome.estimate.seconds)}."
    click.echo(f"{counts}, for {outcome.soc} on {outcome.backend}.{needs} This dry run changed nothing.")
