"""The configs that a search tries before its sampler has a say."""

from collections.abc import Sequence

from ascmm.autotune.settings import Settings
from ascmm.autotune.space import default_configs
from ascmm.dispatch.neighbours import borrow
from ascmm.records import VENDOR, Config, Problem, Target, Winner
from ascmm.search_spaces import cann_default, family

BORROWED = 2
AMPLE_TRIALS = 16


def first_guesses(
    problem: Problem, target: Target, settings: Settings, donors: Sequence[Winner], trials: int
) -> list[Config]:
    def allowed(configs: list[Config]) -> list[Config]:
        return [config for config in configs if config != VENDOR and settings.may_try(problem, config)]

    borrowed = allowed([guess.config for guess in borrow(donors, problem, target)])[:BORROWED]
    # Without a cost model, nothing says more about a family than its defaults.
    unmodelled = [name for name in settings.families if name != "vendor" and not family(name).schedule]
    known = default_configs(problem, target, unmodelled)
    # Where a trial can be spared, it makes sure that no winner is slower than CANN's own tiling.
    if trials >= AMPLE_TRIALS and (tiling := cann_default(problem, target)) and tiling[0] == problem:
        known.append(tiling[1])
    return borrowed + allowed(known)
