"""Which matmuls a model has, as its server's start shows them, and what a table does for each."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from torch import Tensor

from ascmm.dispatch.counting import stats
from ascmm.lookup import rules
from ascmm.lookup.table import Table
from ascmm.operations.reach import hook_gain_us, kind_of
from ascmm.problems import Problem
from ascmm.runtime.tensors import is_capturing
from ascmm.servers.calls import ServerCall

LAUNCHED = "launched"  # any other outcome of a call is the reason why it stayed with the server
NOT_TUNED = "not tuned"


@dataclass
class Layer:
    """One weight of the model. A step calls it once."""

    kind: str
    weight_bytes: int = 0
    problem: Problem | None = None  # of its last call. None if the server's op does what no problem describes
    outcome: str = ""  # of its last call
    in_graphs: dict[Problem | None, str] = field(default_factory=dict)  # the outcome of each captured call


class Census:
    def __init__(self, table: Table | None) -> None:
        self.table = table
        self.layers: dict[tuple[int, ...], Layer] = {}  # by the addresses of their weights

    @contextmanager
    def noting(self, kind: str, weights: list[Tensor], call: ServerCall | str) -> Iterator[None]:
        """Around a hook's try at one call."""
        before = outcomes()
        yield
        layer = self.layers.setdefault(tuple(each.data_ptr() for each in weights), Layer(kind))
        layer.weight_bytes = sum(each.nbytes for each in weights)
        layer.problem = None if isinstance(call, str) else call.problem()
        layer.outcome = next(iter(outcomes() - before), layer.outcome)
        if weights and is_capturing(weights[0].device):
            layer.in_graphs[layer.problem] = layer.outcome

    def tuned_problems(self) -> set[Problem]:
        """Those of the table that are this model's."""
        return {problem for layer in self.layers.values() for problem in self._tuned(layer)}

    def eager_gain_us(self, kind: str) -> float:
        """What this kind's hooks save in a step outside the graphs, less the host time that they cost in it."""
        layers = [layer for layer in self.layers.values() if layer.kind == kind]
        if not layers and self.table:  # a start does not run every layer: latent attention waits for a request
            problems = {replace(each.problem, m=1) for each in self.table.winners if isinstance(each.problem, Problem)}
            layers = [Layer(kind, problem=problem) for problem in problems if kind_of(problem) == kind]
        return sum(hook_gain_us([gain_us for _, gain_us in self._eager_calls(layer)]) for layer in layers)

    def shares(self, hooked_kinds: Collection[str]) -> tuple[dict[str, float], dict[str, float]]:
        """How a step's calls, and its weight bytes, divide among the outcomes. Each size of step counts the same."""
        calls, weight_bytes = defaultdict[str, float](float), defaultdict[str, float](float)
        all_bytes = sum(layer.weight_bytes for layer in self.layers.values()) or 1
        for layer in self.layers.values():
            for outcome in (found := self._outcomes(layer, layer.kind in hooked_kinds)):
                calls[outcome] += 1 / len(found) / len(self.layers)
                weight_bytes[outcome] += layer.weight_bytes / len(found) / all_bytes
        return calls, weight_bytes

    def untuned(self) -> list[Layer]:
        return [layer for layer in self.layers.values() if layer.problem and not self._tuned(layer)]

    def _outcomes(self, layer: Layer, is_hooked: bool) -> list[str]:
        if layer.problem and not self._tuned(layer):
            return [NOT_TUNED]
        if layer.in_graphs or not layer.problem:
            return list(layer.in_graphs.values()) or [layer.outcome]
        # The few eager calls of a start have sizes of their own, so the table has to say what real steps will do.
        unhooked = {} if is_hooked else {LAUNCHED: rules.HOST_TIME}
        return [unhooked.get(outcome, outcome) for outcome, _ in self._eager_calls(layer)]

    def _eager_calls(self, layer: Layer) -> Iterable[tuple[str, float]]:
        """The outcome, and the time saved, at each tuned M that is too large for the graphs."""
        largest = max((problem.m for problem in layer.in_graphs if problem), default=0)
        for problem in self._tuned(layer):
            if self.table and problem.m > largest:
                choice = self.table.choose(problem)
                reason = rules.why_not(self.table, choice, choice.target)
                yield (reason, 0) if reason else (LAUNCHED, choice.gain_us - self.table.host_us)

    def _tuned(self, layer: Layer) -> list[Problem]:
        if not self.table or not layer.problem:
            return []
        return [replace(layer.problem, m=m) for m in self.table.catalogue.tuned(layer.problem, self.table.target)]


def outcomes() -> Counter[str]:
    """Of all the calls of this process so far."""
    counts = stats()
    return Counter({LAUNCHED: counts.exact + counts.nearest + counts.default, **counts.fallbacks})
