"""`ascmm explain`."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import click

from ascmm.commands import options
from ascmm.db.store import Store
from ascmm.problems import Problem
from ascmm.report import tables
from ascmm.report.explaining import Contender, Explainer, Explanation, explain_kernel, find_tuned


@click.command()
@options.db
@partial(options.problem, required=False)
@click.option("--kernel", metavar="NAME", help="A kernel of @ascmm.tunable, in place of M, N and K.")
@click.option("--cores", type=options.SIZE, help="The core count to explain.  [default: the most that it was tuned on]")
@options.held_target
@options.plugin
@options.as_json
def explain(db: Path, problem: Problem | None, kernel: str | None, as_json: bool, **wanted: Any) -> None:
    """Show why the winner of M x N x K won, or each winner of your own kernel.

    Prints its closest rivals and the baselines, the knobs in which they differ, the pipe that bounds it, and the
    configs that failed. If only one tuned problem has these sizes, they are enough.
    """
    if bool(problem) == bool(kernel):
        raise click.UsageError("give either M N K or --kernel NAME")
    with Store(db, read_only=True) as store:
        if problem:
            tuned, target, winner = find_tuned(store, problem, **wanted)
            explanations = [Explainer(store, target).explain(tuned, winner)]
        else:
            explanations = explain_kernel(store, str(kernel), **wanted)
    if as_json:
        documents = list(map(_document, explanations))
        click.echo(json.dumps({"kernel": kernel, "results": documents} if kernel else documents[0], indent=2))
    else:
        tables.show(tables.explanation_tables(explanations))


def _document(why: Explanation) -> dict[str, Any]:
    def compared(other: Contender) -> dict[str, Any]:
        return vars(other) | {"margin": why.margin(other), "differs": why.differences(other)}

    return {
        **why.problem.to_dict(),
        **why.target.to_dict(),
        "summary": why.summary,
        "winner": why.winner and vars(why.winner),
        "rivals": list(map(compared, why.rivals)),
        "baselines": list(map(compared, why.baselines)),
        "tied_with": why.tied_with and why.tied_with.config,
        "bounding_pipe": why.bounding_pipe,
        "pipe_shares": why.pipe_shares,
        "note": why.note or None,
        "tried": why.tried,
        "failures": [
            {"status": status, "reason": reason, "config": failed[-1], "configs": len(failed)}
            for status, reason, failed in why.failures
        ],
    }
