"""What a server with default settings does with a layer. `rules.why_not` decides, as it does in the server.

This adds only what the plug-in learns from a call and a report must know in advance: which calls reach it at all.
"""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from ascmm.errors import InputError
from ascmm.hardware import DEVICE, Target
from ascmm.lookup import rules
from ascmm.lookup.catalogue import Choice
from ascmm.lookup.neighbours import is_known
from ascmm.lookup.table import Table
from ascmm.operations.reach import BIAS_CASTS, Detour, transposition, why_out_of_reach
from ascmm.provenance import seems_stale
from ascmm.records import AnyProblem, Listing, Problem, Provenance, Shape, Winner, as_matmul
from ascmm.search_spaces import fingerprint
from ascmm.search_spaces.registry import load_plugin, loaded_plugins
from ascmm.shapes.models.quantisation import QUANTISED_WITH
from ascmm.shapes.models.server import FUSED, MOST_GRAPH_TOKENS

ESTIMATE, NOT_TUNED = "estimate", "not tuned"


class Service(NamedTuple):
    served: Literal["always", "in graphs", "no"] = "no"
    not_served: str | None = NOT_TUNED  # the reason, in the words of the server's log. `words.REASONS` explains each
    saved_us: float = 0  # by one call, against the vendor's op

    @property
    def is_served(self) -> bool:
        return self.served != "no"

    def to_dict(self) -> dict[str, str | None]:
        return {"served": self.served, "not_served": self.not_served}


def service_of_layer(table: Table | None, target: Target, listing: Listing, winner: Winner | None) -> Service:
    """`table` is the one that a server on the target's chip would load, if the file has one."""
    problem = listing.shape.problem
    if listing.skipped == FUSED:
        return Service(not_served="fused")
    if listing.skipped.startswith(QUANTISED_WITH):
        return Service(not_served="other quantisation")
    if table is None or not (winner or table.catalogue.tuned(problem, target)):
        return Service()
    if not target.simulated and target != table.target:
        return Service(not_served="other target")
    if not winner:  # it may borrow a config from another M. With no time of its own, it adds nothing to a gain
        choice = None if target.simulated else _choice(table, problem)
        service = service_of(table, choice, listing.shape) if choice else Service()
        return service._replace(saved_us=0) if service.is_served else Service()
    if not target.simulated and isinstance(problem, Problem) and not _is_installed(winner.config.family):
        return Service(not_served="plugin not installed")
    choice = None if target.simulated else _choice(table, problem)
    if not choice or choice.source != "exact":
        choice = Choice(problem, target, winner.config, "exact", winner, is_stale(winner))
    return service_of(table, choice, listing.shape)


def service_of(table: Table, choice: Choice, shape: Shape) -> Service:
    as_checked = replace(choice, source="exact")  # a check at first use is taken to pass
    host_ops = 3 if choice.config.get("split_k", 1) > 1 else 1  # a split sum is cleared, and cast
    reason = why_out_of_reach(choice.problem) or rules.why_not(
        table, as_checked, replace(choice.target, backend=DEVICE), host_ops=host_ops
    )
    if reason not in ("", rules.HOST_TIME) or (reason and not _is_in_graphs(shape)):
        return Service(not_served=reason)
    detour = detour_of(shape)
    detour_us = detour.time_us(choice.target.soc) if detour else 0
    if choice.gain_us <= detour_us:
        return Service(not_served=detour.reason if detour else "no evidence")
    return Service("in graphs" if reason else "always", reason or None, choice.gain_us - detour_us)


def is_stale(winner: Winner) -> bool:
    return seems_stale_here(winner.provenance, winner.target.backend, winner.config.family)


@cache  # for one report, since asking for the versions takes longer than all else that is done for a winner
def seems_stale_here(stored: Provenance, backend: str, family: str) -> bool:
    """As far as this machine can tell: reports are also written where there is no CANN, or no plugin."""
    return seems_stale(stored, backend, fingerprint(family) if is_known(family) else stored.kernel)


def _choice(table: Table, problem: AnyProblem) -> Choice | None:
    try:
        choice = table.choose(problem)
    except InputError:
        return None
    return replace(choice, stale=bool(choice.stale and choice.winner and is_stale(choice.winner)))


def _is_installed(family: str) -> bool:
    """A server does not load the files that `--plugin` names."""
    files = (path for path in loaded_plugins() if isinstance(path, Path))
    return is_known(family) and not any(each.name == family for path in files for each in load_plugin(path))


def _is_in_graphs(shape: Shape) -> bool:
    return shape.origin.tokens <= MOST_GRAPH_TOKENS and not shape.name.endswith(("lm_head", "draft_head"))


def detour_of(shape: Shape) -> Detour | None:
    problem = as_matmul(shape.problem)
    if shape.name.endswith(("absorbed_v", "TransposeBatchMatMul")):
        return transposition(problem.m, problem.batch * problem.m * problem.n * problem.element_bytes)
    return BIAS_CASTS if problem.groups > 1 and problem.bias and problem.dtype == "bf16" else None
