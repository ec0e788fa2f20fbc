"""What share of a model's or a profile's work can be tuned, and what is left."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from ascmm.db.listings import title
from ascmm.operations import operation_of
from ascmm.operations.reach import NOT_A_MATMUL, why_out_of_reach
from ascmm.problems import AnyProblem
from ascmm.records import VENDOR
from ascmm.search_spaces import families

MOST_LINES = 10


class Portion(NamedTuple):
    name: str
    amount: float
    problem: AnyProblem | None = None
    why_not: str = ""  # set if the reader already knows that it cannot be tuned


class Untunable(NamedTuple):
    name: str
    share: float
    reason: str


@dataclass(frozen=True, slots=True)
class Coverage:
    source: str
    measure: str  # what the amounts are, as in "the kernel time"
    work: list[Portion]
    rank: str = ""  # of a model, as in ", tp 4"

    def untunable(self) -> list[Untunable]:
        """Largest first."""
        total = sum(each.amount for each in self.work)
        shares: dict[tuple[str, str], float] = defaultdict(float)
        for name, amount, problem, why_not in self.work:
            if amount and (reason := why_not or (problem and _why_untunable(problem))):
                shares[name, reason] += amount / total
        return sorted((Untunable(name, share, why) for (name, why), share in shares.items()), key=lambda x: -x.share)

    def to_dict(self) -> dict[str, Any]:
        left, total = self.untunable(), sum(each.amount for each in self.work)
        shares = {"tunable_share": _remainder(left), "untunable": [each._asdict() for each in left]}
        return {"source": title(self.source) + self.rank, "measure": self.measure, "total": total, **shares}

    def __str__(self) -> str:
        left = self.untunable()
        tunable = _remainder(left)
        summary = f"{self.source}{self.rank}: {tunable:.1%} of {self.measure} can be tuned"
        other_operators = sum(each.share for each in left if each.reason == NOT_A_MATMUL)
        if tunable and other_operators:
            summary += f" ({tunable / (1 - other_operators):.1%} of that of the matmuls)"
        lines = [f"{each.share:8.1%}  {each.name}: {each.reason}" for each in left[:MOST_LINES]]
        if rest := left[MOST_LINES:]:
            lines.append(f"{sum(each.share for each in rest):8.1%}  in {len(rest)} smaller parts")
        return "\n".join([summary + (". Not tunable:" if left else "."), *lines])


def _remainder(left: list[Untunable]) -> float:
    return max(round(1 - sum(each.share for each in left), 12), 0.0)


def _why_untunable(problem: AnyProblem) -> str | None:
    """Work counts only if we have a kernel for it, and a server's call can reach that kernel."""
    if reason := operation_of(problem).why_untunable(problem):
        return reason
    ours = (family for name, family in families().items() if name != VENDOR.family)
    if all(family.why_not_for(problem) for family in ours):
        return "no family runs it"
    return (reason := why_out_of_reach(problem)) and f"a server cannot hand it to our kernels ({reason})"
