"""What a server with default settings does with a layer. `rules.why_not` decides, as it does in the server.

This adds what the plug-in sees for itself as the server starts: which calls reach it, and which are in a graph.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from ascmm.errors import InputError
from ascmm.hardware import Target
from ascmm.lookup import rules
from ascmm.lookup.catalogue import Choice
from ascmm.lookup.neighbours import is_known
from ascmm.lookup.table import Table
from ascmm.operations.reach import BIAS_CASTS, Detour, hook_gain_us, kind_of, transposition, why_out_of_reach
from ascmm.problems import AnyProblem, Listing, Problem, Shape, as_matmul
from ascmm.provenance import seems_stale
from ascmm.records import Provenance, Winner
from ascmm.search_spaces import fingerprint
from ascmm.search_spaces.registry import load_plugin, loaded_plugins
from ascmm.shapes.models.quantisation import QUANTISED_WITH
from ascmm.shapes.models.server import FUSED, MOST_GRAPH_TOKENS, MOST_REQUESTS

ESTIMATE, NOT_TUNED = "estimate", "not tuned"
USUAL_TOP_K = 8  # the experts that a token goes to, where a file does not say


class Service(NamedTuple):
    served: Literal["always", "in graphs", "no"] = "no"
    not_served: str | None = NOT_TUNED  # the reason, in the words of the server's log. `words.REASONS` explains each
    saved_us: float = 0  # by one call, against the vendor's op

    @property
    def is_served(self) -> bool:
        return self.served != "no"

    def to_dict(self) -> dict[str, str | None]:
        return {"served": self.served, "not_served": self.not_served}


class Deployment:
    """The models that were listed for a target, each in a server that has loaded `table`."""

    def __init__(self, table: Table | None, target: Target, listings: Iterable[Listing] = ()) -> None:
        self._table, self._target = table, target
        self._hooked_layers: dict[tuple[str, ...], dict[object, Shape]] = defaultdict(dict)
        for listing in listings:
            if isinstance(listing.shape.problem, Problem) and not _why_never_called(listing):
                self._hooked_layers[_hook_of(listing.shape)][listing.shape.layer] = listing.shape
        self._keeps = cache(self._is_worth_keeping)

    def service(self, listing: Listing, winner: Winner | None) -> Service:
        table, target, shape = self._table, self._target, listing.shape
        if reason := _why_never_called(listing):
            return Service(not_served=reason)
        if table is None or not (winner or table.catalogue.tuned(shape.problem, target)):
            return Service()
        if target.simulated:
            return Service(not_served=why_out_of_reach(shape.problem) or ESTIMATE) if winner else Service()
        if target != table.target:
            return Service(not_served="other target")
        if winner and isinstance(shape.problem, Problem) and not _is_installed(winner.config.family):
            return Service(not_served="plugin not installed")
        service = _by_the_rules(table, shape, winner)
        is_hooked = shape.origin.source and _is_for_vllm(shape)  # shapes from no file make up no model
        if service.is_served and is_hooked and not self._keeps(table, _hook_of(shape)):
            service = Service("in graphs", saved_us=service.saved_us) if _is_in_graphs(shape) else Service()
            service = service._replace(not_served=rules.HOST_TIME)
        if winner:
            return service
        # It may borrow the config of another M. With no time of its own, it adds nothing to a gain.
        return service._replace(saved_us=0) if service.is_served else Service()

    def _is_worth_keeping(self, table: Table, hook: tuple[str, ...]) -> bool:
        """Once the graphs are captured, the plug-in drops a hook that costs the host more than it saves in a step."""
        layers = self._hooked_layers[hook].values()
        return sum(shape.count * hook_gain_us(_eager_gains_us(table, shape)) for shape in layers) > 0


def detour_of(shape: Shape) -> Detour | None:
    problem = as_matmul(shape.problem)
    if shape.name.endswith(("absorbed_v", "o_a", "TransposeBatchMatMul")):
        return transposition(problem.m, problem.batch * problem.m * problem.n * problem.element_bytes)
    return BIAS_CASTS if problem.groups > 1 and problem.bias and problem.dtype == "bf16" else None


def is_stale(winner: Winner) -> bool:
    return seems_stale_here(winner.provenance, winner.target.backend, winner.config.family)


@cache  # for one report, since asking for the versions takes longer than all else that is done for a winner
def seems_stale_here(stored: Provenance, backend: str, family: str) -> bool:
    """As far as this machine can tell: reports are also written where there is no CANN, or no plugin."""
    return seems_stale(stored, backend, fingerprint(family) if is_known(family) else stored.kernel)


def _by_the_rules(table: Table, shape: Shape, winner: Winner | None) -> Service:
    choice = _choice(table, shape.problem)
    if winner and not (choice and choice.source == "exact"):  # the table passes it over, and the rules say why
        choice = Choice(shape.problem, table.target, winner.config, "exact", winner, is_stale(winner))
    if not choice:
        return Service()
    as_checked = replace(choice, source="exact")  # a check at first use is taken to pass
    reason = why_out_of_reach(shape.problem) or rules.why_not(table, as_checked, table.target)
    if reason and not (reason == rules.HOST_TIME and _is_in_graphs(shape)):
        return Service(not_served=reason)
    detour = detour_of(shape)
    saved_us = choice.gain_us - (detour.time_us(table.soc) if detour else 0)
    if detour and saved_us <= 0:
        return Service(not_served=detour.reason)
    return Service("in graphs" if reason else "always", reason or None, saved_us)


def _eager_gains_us(table: Table, shape: Shape) -> list[float]:
    """What a layer saves at each of its tuned M that is in no graph."""
    listed, gains_us = as_matmul(shape.problem), []
    for m, winner in table.catalogue.tuned(listed, table.target).items():
        origin = shape.origin._replace(tokens=shape.origin.tokens * m // listed.m)
        if not _is_in_graphs(at_m := replace(shape, problem=winner.problem, origin=origin)):
            service = _by_the_rules(table, at_m, winner)
            gains_us.append(service.saved_us - table.host_us if service.is_served else 0)
    return gains_us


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


def _why_never_called(listing: Listing) -> str:
    if listing.skipped.startswith(QUANTISED_WITH):
        return "other quantisation"
    return "fused" if listing.skipped == FUSED else ""


def _is_in_graphs(shape: Shape) -> bool:
    """vLLM captures decode steps only, and runs the head outside them. transformers captures nothing."""
    problem, workload = as_matmul(shape.problem), shape.origin.workload
    tokens = shape.origin.tokens or problem.m / (USUAL_TOP_K if problem.groups > 1 else 1)
    most_tokens = MOST_GRAPH_TOKENS if "speculative" in workload else MOST_REQUESTS
    return tokens <= most_tokens and not shape.name.endswith(("lm_head", "draft_head")) and _is_for_vllm(shape)


def _is_for_vllm(shape: Shape) -> bool:
    return "transformers" not in shape.origin.workload


def _hook_of(shape: Shape) -> tuple[str, ...]:
    """Equal for the layers of one model that share their hooks."""
    return shape.origin.source, shape.origin.workload, kind_of(as_matmul(shape.problem))
