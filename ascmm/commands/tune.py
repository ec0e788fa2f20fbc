"""`ascmm tune`, which is also `ascmm-tune`."""

import json
import logging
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


@click.command()
@click.option(
    "--shapes",
    metavar="FILE",
    multiple=True,
    required=True,
    help="A model's folder or config.json, a shapes.yaml, a CSV or a profile. May be repeated.",
)
@options.db
@options.where_to_run
@click.option(
    "--cores",
    metavar="LIST",
    callback=lambda _context, _option, text: parse_sizes(text, "cores"),
    help="Cube core counts to tune for, such as 20,16.  [default: all of the chip's]",
)
@options.cache
@shapes.reading_options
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
@options.many_workers
@click.option(
    "--time-budget",
    "time_budget_s",
    type=options.DURATION,
    help="Stop after this long, such as 45m or 2h. The shapes that matter most go first.",
)
@click.option("--retry-failed", is_flag=True, help="Run the trials that are stored as failed again.")
@click.option("--dry-run", is_flag=True, help="List what is to tune, done and skipped. Needs no device.")
@options.as_json
def tune(as_json: bool, **arguments: Any) -> None:
    """Find the fastest correct tiling of each shape, and store it.

    Every trial is saved as it ends, and running again measures only what is missing.
    """
    message = "interrupted; the trials that ended are saved, and a rerun goes on from them"
    with options.interruptible(message), _progress() as progress:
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
    with bars.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda ended, total, text: bar.update(task, completed=ended, total=total, description=text)


def _print_results(outcome: "Outcome") -> None:
    from ascmm.report.tables import report_table, show

    show(report_table(outcome.sections, list_skipped=False))
    for coverage in outcome.coverage:
        click.echo(coverage)
    click.echo(f"{len(outcome.results)} tuned, {len(outcome.skipped)} skipped; {outcome.new_trials} new trials.")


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
