"""The PyAsc kernels, and the arguments with which to launch them."""

from pkgutil import resolve_name

from ascmm.kernels.launch import Launch, Pointer
from ascmm.records import AnyProblem, Config, Target
from ascmm.search_spaces import family


def plan(problem: AnyProblem, target: Target, config: Config) -> Launch:
    """The launch that runs a config from `search_spaces.resolve`. For the vendor's op, a torch call instead."""
    planner = family(config.family).plan
    return (resolve_name(planner) if isinstance(planner, str) else planner)(problem, target, config)
