"""`ascmm lookup`."""

import json
from pathlib import Path
from typing import Any

import click

from ascmm.commands import options
from ascmm.lookup.catalogue import Choice
from ascmm.lookup.table import load
from ascmm.problems import Listing, Problem, Shape
from ascmm.report.serving import Deployment, Service
from ascmm.report.words import REASONS


@click.command()
@options.problem
@options.db
@click.option("--cores", type=options.SIZE, help="The cube cores to use.  [default: the most that the database holds]")
@options.held_target
@options.as_json
def lookup(problem: Problem, db: Path, cores: int | None, as_json: bool, **wanted: Any) -> None:
    """Print the config that a server would be given for M x N x K, and whether it would launch it."""
    table = load(db, **wanted)
    choice = table.choose(problem, cores)
    servers = load(db, soc=table.soc) if wanted["backend"] or wanted["cache"] else table
    own = table.catalogue.tuned(problem, choice.target).get(problem.m)
    service = Deployment(servers, choice.target).service(Listing(Shape(problem)), own)
    click.echo(json.dumps(_document(choice) | service.to_dict(), indent=2) if as_json else _text(choice, service))


def _document(choice: Choice) -> dict[str, Any]:
    neighbour = choice.winner if choice.source == "nearest" else None
    return {
        **choice.problem.to_dict(),
        **choice.target.to_dict(),
        "config": choice.config,
        "source": choice.source,
        "latency_us": choice.latency_us,
        "stale": choice.stale,
        "borrowed_from": neighbour and {**neighbour.problem.to_dict(), "cores": neighbour.target.cores},
    }


def _text(choice: Choice, service: Service) -> str:
    target, winner = choice.target, choice.winner
    if winner is None:
        source = "default: no tuned config fits, so these are the family's defaults"
    elif choice.source == "nearest":
        source = f"nearest: adapted from {winner.problem} on {winner.target.cores} cores"
    else:
        source = f"exact: {winner.latency_us:.2f} us, {'simulated' if target.simulated else 'measured'}"
    lines = [
        f"shape   {choice.problem}",
        f"target  {target}",
        f"config  {choice.config}",
        f"source  {source}",
        f"served  {service.served}" + (f": {REASONS.get(reason, reason)}" if (reason := service.not_served) else ""),
    ]
    if choice.stale:
        lines.append(f"stale   {REASONS['stale']}")
    return "\n".join(lines)
