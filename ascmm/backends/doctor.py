"""A short proof that a back end works: every family and dtype, on shapes that it accepts, against the reference."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, product

from ascmm.backends.base import Backend
from ascmm.hardware import Target
from ascmm.records import Config, Measurement, Problem
from ascmm.schemes import SCHEMES
from ascmm.search_spaces import IllegalConfig, family, guarded, legal_or_none, why_unsupported

# Each input type with its default output, and with those that take a conversion of the sums.
PAIRS = [
    (each.x, out)
    for each in SCHEMES
    for out in each.outputs
    if not each.widens and (out != each.sums or out == each.outputs[0])
]
# M, N, K, bias and layout. Between them: one row, several tiles of K, and a tail along each axis.
RAGGED = ((64, 128, 200, False, "nk"), (1, 72, 1040, False, "kn"), (150, 272, 288, True, "nz"))
# M, N and K for a family that refuses those, with the likeliest to show a fault first.
ROUND = sorted(
    product((100, 256, 1, 16, 1024), (512, 768, 128, 4096), (1024, 768, 128, 4096)),
    key=lambda sizes: sizes[0] * sizes[1] * sizes[2] > 2**28,
)
# Each family that takes one of these gets it too.
VARIANTS = (
    Problem(70, 272, 600, "bf16", layout="kn_nz", x_layout="km"),
    Problem(70, 272, 600, "int8", layout="kn_nz", x_layout="km"),
    Problem(70, 72, 200, "fp32", layout="kn", x_layout="km", batch=3),
    Problem(70, 272, 600, "bf16", layout="kn", groups=4),
    Problem(70, 272, 600, "int8", "fp16", layout="kn_nz", token_scale=True, groups=4),
    Problem(70, 272, 601, "int8", "fp16", weight_dtype="int4"),
    Problem(70, 273, 600, "int8", "bf16", layout="kn", x_layout="km", weight_dtype="int4", token_scale=True),
)
MOST_CONFIGS = 256  # of a family's space, in which to look for a legal one


def examine(backend: Backend, target: Target, names: Sequence[str]) -> Iterator[tuple[Problem, Config, Measurement]]:
    """Check each of these families on a few problems of each dtype that it supports."""
    cases: dict[Problem, list[Config]] = {}
    for dtypes, name in product(PAIRS, names):
        for problem, config in _cases(name, dtypes, target):
            cases.setdefault(problem, []).append(config)
    for problem, name in product(VARIANTS, names):
        if found := _some_config(name, problem, target):
            cases.setdefault(problem, []).append(found)
    for problem, configs in cases.items():
        for config, result in zip(configs, backend.measure(problem, target, configs, samples=3), strict=True):
            done = result.checked or result.status != "ok"
            yield problem, config, result if done else backend.check(problem, target, config)


def _cases(name: str, dtypes: tuple[str, str], target: Target) -> list[tuple[Problem, Config]]:
    def accepted(forms: Iterable[tuple[int, int, int, bool, str]]) -> Iterator[tuple[Problem, Config]]:
        problems = (Problem(m, n, k, *dtypes, bias, layout) for m, n, k, bias, layout in forms)
        return ((problem, config) for problem in problems if (config := _some_config(name, problem, target)))

    cases = list(accepted(RAGGED))
    # The ragged shapes try each layout, and a bias. A family may take one of those on round sizes alone.
    for bias, layout in product((False, True), [layout for *_, layout in RAGGED]):
        problems = [problem for problem, _ in cases]
        if layout not in {each.layout for each in problems} or bias not in {each.bias for each in problems}:
            cases += islice(accepted((*sizes, bias, layout) for sizes in ROUND), 1 if cases else 2)
    return cases


def _some_config(name: str, problem: Problem, target: Target) -> Config | None:
    """The family's defaults, or else the first legal config of its space."""
    config = legal_or_none(problem, target, {"family": name})
    if config or why_unsupported(family(name), problem, target):
        return config
    with suppress(IllegalConfig), guarded(family(name)):
        space = family(name).space(problem, target)
        for values in islice(product(*space.values()), MOST_CONFIGS):
            if config := legal_or_none(problem, target, {"family": name, **dict(zip(space, values, strict=True))}):
                return config
    return None
