"""`ascmm doctor`: what this host lacks, whether every kernel is right on it, and whether our hooks fit its server."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from itertools import islice, product
from pathlib import Path
from typing import Any

import click

from ascmm.autotune.workers import WorkerOptions, open_pool
from ascmm.autotune.workers.pool import Device
from ascmm.backends import host
from ascmm.commands import options
from ascmm.commands.bundle import bundling
from ascmm.errors import AscmmError, BackendError
from ascmm.hardware import BACKENDS, DEFAULT_SOC, Target, chip
from ascmm.problems import Problem
from ascmm.records import VENDOR, Config, Measurement
from ascmm.schemes import SCHEMES
from ascmm.search_spaces import (
    IllegalConfig,
    broken_plugins,
    families,
    families_named,
    family,
    guarded,
    legal_or_none,
    why_unsupported,
)
from ascmm.servers.vllm import describe_server

# Each input type with its default output, and with those that take a conversion of the sums.
PAIRS = [
    (each.x, out)
    for each in SCHEMES
    for out in each.outputs
    if not (each.widens or each.is_fused) and (out != each.sums or out == each.outputs[0])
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
    # These have sizes that the vendor's ops take.
    Problem(70, 320, 592, "int8", "bf16", layout="kn_nz", weight_dtype="int4", token_scale=True, groups=4),
    Problem(70, 320, 592, "int8", layout="kn_nz", groups=4, epilogue="swiglu_quant"),
    Problem(70, 320, 592, "int8", layout="kn_nz", weight_dtype="int4", groups=4, epilogue="swiglu_quant"),
)
MOST_CONFIGS = 256  # of a family's space, in which to look for a legal one


@click.command()
@options.where_to_run
@click.option("--families", "named", metavar="LIST", default="", show_default=False, help="Check only these families.")
@click.option(
    "--bundle", metavar="FILE.zip", type=Path, help="Also write what a maintainer needs to know of this host."
)
def doctor(named: str, bundle: Path | None, **where: Any) -> None:
    """Say what this host has and lacks, and check every kernel on it.

    Each family and dtype runs on a few shapes that it accepts, and is compared with the reference. On an NPU, each
    family also runs from a captured graph. The exit code is 1 if a family for this chip is wrong or went unchecked,
    or if the plug-in cannot start in the vllm-ascend that is installed.
    """
    with bundling(bundle) if bundle else nullcontext():
        _check_all(named, WorkerOptions(**where))


def _check_all(named: str, wanted: WorkerOptions) -> None:
    only = families_named(named)
    names = [name for name in families() if name in only or not only]
    _print_needs(chip(wanted.soc or DEFAULT_SOC).soc)
    broken = [] if _fits_server() else ["vllm-ascend"]
    with options.interruptible(), open_pool(wanted) as pool:
        target = Target(pool.host.backend, pool.host.soc, pool.host.cores)
        broken += [device.name for device in pool.devices_for(1) if not _is_sound(device, target, names)]
    if broken:
        raise AscmmError(f"checks failed on {', '.join(broken)}, or did not run")
    click.echo(f"\nAll checks passed on the {target.backend} back end.")


def _print_needs(soc: str) -> None:
    needs = {backend: list(host.needs(backend, soc)) for backend in BACKENDS}
    for need in dict.fromkeys(need for some in needs.values() for need in some):
        users = " and ".join(backend for backend in BACKENDS if need in needs[backend])
        state = need.found or f"missing, for {users}: {need.remedy}"
        click.echo(f"{need.name:<17} {state}")
    ready = [backend for backend in BACKENDS if all(need.found for need in needs[backend])]
    click.echo(f"\nBack ends that have all they need: {', '.join(ready) or 'none'}.")


def _fits_server() -> bool:
    """Whether the plug-in can start. An op that it cannot hook only stays with the server."""
    server = describe_server()
    if not server.versions["vllm-ascend"]:
        click.echo("\nvllm-ascend is not installed, so the plug-in is not checked.")
        return True
    click.echo(f"\nChecking the plug-in on {', '.join(f'{name} {each}' for name, each in server.versions.items())}.")
    for warning in server.warnings:
        click.echo(f"warning  {warning}")
    for name, reason in server.hooks.items():
        click.echo(f"no hook  {name}: {reason}" if reason else f"ok       {name}")
    return bool(server.hooks) and not any(reason for name, reason in server.hooks.items() if "::" not in name)


def _is_sound(device: Device, target: Target, names: list[str]) -> bool:
    where = f"the {target.backend} back end" if target.simulated else device.name
    click.echo(f"\nChecking {target.soc} with {target.cores} cube cores, on {where}.")
    unseen = {name for name in names if not families()[name].why_not_on(target)}
    for name in sorted(set(names) - unseen):
        click.echo(f"skipped  {families()[name].why_not_on(target)}")
    statuses = set()
    try:
        with closing(device.worker):
            for subject, config, result in _examine(device, target, names):
                status = "not run" if result.is_unfinished else result.status
                statuses.add(status)
                unseen.discard(config.family)
                click.echo(f"{status:<8} {config.family:<7} {subject:<30} {result.reason}".rstrip())
    except BackendError as error:
        click.echo(f"failed   {error}")
        return False
    for name in sorted(unseen):
        click.echo(f"not run  {name:<7} its rules refuse every shape tried; check it with `ascmm measure M N K`")
    for name in broken_plugins():
        click.echo(f"not run  {name} does not load")
    if not statuses and not unseen:
        click.echo(f"failed   no kernel family runs on {target.soc}; give one with --plugin")
    return statuses == {"ok"} and not unseen and not broken_plugins()


def _examine(device: Device, target: Target, names: Sequence[str]) -> Iterator[tuple[str, Config, Measurement]]:
    """Check each of these families on a few problems of each dtype that it supports."""
    cases: dict[Problem, list[Config]] = {}
    for dtypes, name in product(PAIRS, names):
        for problem, config in _cases(name, dtypes, target):
            cases.setdefault(problem, []).append(config)
    for problem, name in product(VARIANTS, names):
        if found := _some_config(name, problem, target):
            cases.setdefault(problem, []).append(found)
    passed: dict[tuple[str, str], tuple[Problem, Config]] = {}  # one launch of each kind
    for problem, configs in cases.items():
        for config, result in zip(configs, device.measure(problem, target, configs, samples=3), strict=True):
            result = result if result.checked or result.status != "ok" else device.check(problem, target, config)
            yield str(problem), config, result
            if result.status == "ok" and config != VENDOR and not target.simulated:
                passed.setdefault((config.family, problem.epilogue), (problem, config))
    for problem, config in passed.values():
        yield f"{problem} in a graph", config, device.check(problem, target, config, "check_in_graph")


def _cases(name: str, dtypes: tuple[str, str], target: Target) -> list[tuple[Problem, Config]]:
    """The plain matmuls of these types on which to check a family, each with a config."""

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
