"""A short proof that a back end works: every family and dtype, on ragged shapes, against the reference."""

from collections.abc import Iterator

from ascmm.backends.base import Backend
from ascmm.records import Config, Measurement, Problem, Target
from ascmm.search_spaces import families, legal_or_none

DTYPES = (("fp16", "fp16"), ("bf16", "bf16"), ("fp32", "fp32"), ("int8", "int32"), ("int8", "fp16"))
# M, N, K, bias and layout. Between them: one row, several tiles of K, and a tail along each axis.
FORMS = ((64, 128, 200, False, "nk"), (1, 72, 1040, False, "kn"), (150, 272, 288, True, "nz"))


def examine(backend: Backend, target: Target) -> Iterator[tuple[Problem, Config, Measurement]]:
    """Check the default config of each family on each problem that it supports."""
    for dtype, out_dtype in DTYPES:
        for m, n, k, bias, layout in FORMS:
            problem = Problem(m, n, k, dtype, out_dtype, bias, layout)
            defaults = (legal_or_none(problem, target, {"family": name}) for name in [*families(), "vendor"])
            configs = list(filter(None, defaults))
            results = backend.measure(problem, target, configs, samples=3) if configs else []
            for config, result in zip(configs, results, strict=True):
                done = result.checked or result.status != "ok"
                yield problem, config, result if done else backend.check(problem, target, config)
