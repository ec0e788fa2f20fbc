"""`ascmm doctor`: what this host lacks, whether every kernel is right on it, and whether our hooks fit its server."""

import io
import os
import platform
import traceback
import zipfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from importlib import metadata
from itertools import islice, product
from pathlib import Path
from typing import Any

import click

from ascmm import search_spaces as spaces
from ascmm.autotune.workers import WorkerOptions, open_pool
from ascmm.autotune.workers.pool import Device
from ascmm.backends import host
from ascmm.commands import options
from ascmm.db.files import publish, refuse_to_replace
from ascmm.db.snapshots import public_message
from ascmm.errors import AscmmError, BackendError
from ascmm.hardware import BACKENDS, DEFAULT_SOC, Target, chip
from ascmm.problems import Problem
from ascmm.records import VENDOR, Config, Measurement
from ascmm.schemes import SCHEMES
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
DRIVER_VERSION = Path("/usr/local/Ascend/driver/version.info")
# Those that a bundle holds. They are named one by one, since any other variable may hold a secret.
VARIABLES = (
    *("ASCEND_RT_VISIBLE_DEVICES", "ASCEND_LAUNCH_BLOCKING", "PYTORCH_NPU_ALLOC_CONF", "SOC_VERSION"),
    *("TASK_QUEUE_ENABLE", "VLLM_ASCEND_ENABLE_NZ", "VLLM_BATCH_INVARIANT", "VLLM_PLUGINS"),
)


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
    if bundle:
        refuse_to_replace(bundle)
    transcript = []
    try:
        with options.interruptible(), closing(_checkup(spaces.families_named(named), WorkerOptions(**where))) as lines:
            for line in lines:
                click.echo(line)
                transcript.append(line)
    except BaseException as error:
        transcript.append(f"Error: {error}" if isinstance(error, AscmmError) else traceback.format_exc())
        raise
    finally:
        if bundle:
            publish(bundle, _bundle(transcript))
            click.echo(f"Wrote {bundle}. Read it before you share it.")


def _bundle(transcript: list[str]) -> bytes:
    """A zip file for a bug report. It holds no secret, no folder's name and nothing of a model."""
    driver = DRIVER_VERSION.read_text().split() if os.access(DRIVER_VERSION, os.R_OK) else ["none"]
    system = [platform.platform(), f"Python {platform.python_version()}", f"{os.cpu_count()} CPUs", "Driver:", *driver]
    system += [f"{name}={os.environ[name]}" for name in VARIABLES if name in os.environ]
    packages = sorted({f"{each.name}=={each.version}" for each in metadata.distributions()})
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, lines in {"doctor.txt": transcript, "host.txt": system, "packages.txt": packages}.items():
            archive.writestr(name, public_message("\n".join(lines)).encode(errors="replace") + b"\n")
    return content.getvalue()


def _checkup(only: set[str], wanted: WorkerOptions) -> Generator[str, None, None]:
    """The lines to print, as the checks go on."""
    names = [name for name in spaces.families() if name in only or not only]
    yield from _needs(chip(wanted.soc or DEFAULT_SOC).soc)
    broken = [] if (yield from _fits_server()) else ["vllm-ascend"]
    with open_pool(wanted) as pool:
        target = Target(pool.host.backend, pool.host.soc, pool.host.cores)
        for device in pool.devices_for(1):
            where = f"the {target.backend} back end" if target.simulated else device.name
            yield f"\nChecking {target.soc} with {target.cores} cube cores, on {where}."
            for status, text in _findings(device, target, names):
                yield f"{status:<8} {text}".rstrip()
                broken += [] if status in ("ok", "skipped") else [device.name]
    if broken:
        raise AscmmError(f"checks failed on {', '.join(dict.fromkeys(broken))}, or did not run")
    yield f"\nAll checks passed on the {target.backend} back end."


def _needs(soc: str) -> Iterator[str]:
    needs = {backend: list(host.needs(backend, soc)) for backend in BACKENDS}
    for need in dict.fromkeys(need for some in needs.values() for need in some):
        users = " and ".join(backend for backend in BACKENDS if need in needs[backend])
        yield f"{need.name:<17} " + (need.found or f"missing, for {users}: {need.remedy}")
    ready = [backend for backend in BACKENDS if all(need.found for need in needs[backend])]
    yield f"\nBack ends that have all they need: {', '.join(ready) or 'none'}."


def _fits_server() -> Generator[str, None, bool]:
    """Whether the plug-in can start. An op that it cannot hook only stays with the server."""
    server = describe_server()
    if not server.versions["vllm-ascend"]:
        yield "\nvllm-ascend is not installed, so the plug-in is not checked."
        return True
    yield f"\nChecking the plug-in on {', '.join(f'{name} {each}' for name, each in server.versions.items())}."
    yield from (f"warning  {warning}" for warning in server.warnings)
    yield from (f"no hook  {name}: {why}" if why else f"ok       {name}" for name, why in server.hooks.items())
    return bool(server.hooks) and not any(reason for name, reason in server.hooks.items() if "::" not in name)


def _findings(device: Device, target: Target, names: list[str]) -> Iterator[tuple[str, str]]:
    """Each with its status."""
    refusals = {name: spaces.families()[name].why_not_on(target) for name in sorted(names)}
    yield from (("skipped", reason) for reason in refusals.values() if reason)
    if not (unseen := {name for name in names if not refusals[name]}):
        yield "failed", f"no kernel family runs on {target.soc}; give one with --plugin"
    try:
        with closing(device.worker):
            for subject, config, result in _examine(device, target, names):
                unseen.discard(config.family)
                status = "not run" if result.is_unfinished else result.status
                yield status, f"{config.family:<7} {subject:<30} {result.reason}"
    except BackendError as error:
        yield "failed", str(error)
        return
    for name in sorted(unseen):
        yield "not run", f"{name:<7} its rules refuse every shape tried; check it with `ascmm measure M N K`"
    yield from (("not run", f"{name} does not load") for name in spaces.broken_plugins())


def _examine(device: Device, target: Target, names: Sequence[str]) -> Iterator[tuple[str, Config, Measurement]]:
    """Check each of these families on a few problems of each dtype that it supports."""
    cases: dict[Problem, list[Config]] = {}
    plain = (case for dtypes, name in product(PAIRS, names) for case in _plain_cases(name, dtypes, target))
    variants = (case for each, name in product(VARIANTS, names) for case in _accepted(name, [each], target))
    for problem, config in [*plain, *variants]:
        cases.setdefault(problem, []).append(config)
    passed: dict[tuple[str, str], tuple[Problem, Config]] = {}  # one launch of each kind
    for problem, configs in cases.items():
        for config, result in zip(configs, device.measure(problem, target, configs, samples=3), strict=True):
            result = result if result.checked or result.status != "ok" else device.check(problem, target, config)
            yield str(problem), config, result
            if result.status == "ok" and config != VENDOR and not target.simulated:
                passed.setdefault((config.family, problem.epilogue), (problem, config))
    for problem, config in passed.values():
        yield f"{problem} in a graph", config, device.check(problem, target, config, "check_in_graph")


def _plain_cases(name: str, dtypes: tuple[str, str], target: Target) -> list[tuple[Problem, Config]]:
    """The plain matmuls of these types on which to check a family, each with a config."""
    ragged = (Problem(m, n, k, *dtypes, bias, layout) for m, n, k, bias, layout in RAGGED)
    cases = list(_accepted(name, ragged, target))
    # The ragged shapes try each layout, and a bias. A family may take one of those on round sizes alone.
    for bias, layout in product((False, True), [layout for *_, layout in RAGGED]):
        if layout not in {each.layout for each, _ in cases} or bias not in {each.bias for each, _ in cases}:
            problems = (Problem(m, n, k, *dtypes, bias, layout) for m, n, k in ROUND)
            cases += islice(_accepted(name, problems, target), 1 if cases else 2)
    return cases


def _accepted(name: str, problems: Iterable[Problem], target: Target) -> Iterator[tuple[Problem, Config]]:
    """Those that a family runs, each with its defaults, or else with the first legal config of its space."""
    family = spaces.family(name)
    for problem in problems:
        config = spaces.legal_or_none(problem, target, {"family": name})
        if not config and not spaces.why_unsupported(family, problem, target):
            with suppress(spaces.IllegalConfig), spaces.guarded(family):
                space = {"family": [name], **family.space(problem, target)}
                tried = (dict(zip(space, each, strict=True)) for each in islice(product(*space.values()), MOST_CONFIGS))
                config = next(filter(None, (spaces.legal_or_none(problem, target, each) for each in tried)), None)
        if config:
            yield problem, config
