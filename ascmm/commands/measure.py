"""`ascmm measure`."""

import json
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from ascmm.autotune.workers import WorkerOptions, open_pool
from ascmm.commands import options
from ascmm.db.files import publish, refuse_to_replace
from ascmm.db.snapshots import public_message
from ascmm.errors import InputError
from ascmm.hardware import Profile, Target, chip, make_target, profile_for
from ascmm.operations import roofline_us
from ascmm.problems import Problem
from ascmm.records import Config, Measurement
from ascmm.search_spaces import IllegalConfig, default_config, resolve


def _config(text: str) -> dict[str, Any]:
    try:
        config = json.loads(text, parse_constant=str)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not JSON: {error}") from error
    if not isinstance(config, dict):
        raise InputError('a config is a JSON object, such as {"family": "direct", "tile_m": 64}')
    return config


@click.command()
@options.problem
@click.option(
    "--config",
    type=options.Parsed("json", _config),
    help="The family and its knobs. Those left out take their defaults.  [default: direct, or the family that runs it]",
)
@options.where_to_run
@click.option("--cores", type=options.SIZE, help="The cube cores to use.  [default: all of the chip's]")
@options.cache
@options.profile
@click.option("--trace", type=options.FILE, help="Write the simulated timeline here, for ui.perfetto.dev.")
@options.as_json
def measure(
    problem: Problem, config: Any, cores: int | None, cache: str, trace: Path | None, as_json: bool, **where: Any
) -> None:
    """Check and time one config, or say why it cannot run."""
    if trace:
        refuse_to_replace(trace, options.files_beside("trace"))
    with options.interruptible(), open_pool(WorkerOptions(**where)) as pool:
        target = make_target(pool.host.backend, pool.host.soc, cores or pool.host.cores, cache)
        if trace and not target.traits.embedded:
            raise InputError("--trace shows the embedded simulator's timeline; add --backend sim")
        if config is None:
            config = default_config(problem, target) if problem.variants else None
            config = config or {"family": "direct"}
        try:
            config = resolve(problem, target, config)
        except IllegalConfig as error:
            result = Measurement("illegal", reason=str(error))
        else:
            device = pool.devices[0]
            with closing(device.worker):
                result = device.check(problem, target, config)

    if trace and result.status == "ok":
        _write_trace(trace, problem, target, config, where["profile"])
    shown = problem, target, config, result
    click.echo(json.dumps(_document(*shown)) if as_json else _text(*shown))
    sys.exit(result.status != "ok" or result.is_unfinished)


def _write_trace(path: Path, problem: Problem, target: Target, config: dict[str, Any], profile: Profile) -> None:
    from ascmm.backends.sim import Simulation
    from ascmm.report.timeline import trace_document

    timing = Simulation(problem, target, config).timing(profile_for(target.soc, profile))
    publish(path, json.dumps(trace_document(timing, f"{problem} on {target.soc}")))


def _document(problem: Problem, target: Target, config: dict[str, Any], result: Measurement) -> dict[str, Any]:
    return {
        **problem.to_dict(),
        **target.to_dict(),
        "config": config,
        "status": result.status,
        "checked": result.checked,
        "reason": public_message(result.reason) or None,
        "latency_us": result.latency_us,
        "roofline_us": result.latency_us and roofline_us(problem, target),
        "pipe_shares": result.pipe_shares,
        "bounding_pipe": result.bounding_pipe or None,
    }


def _text(problem: Problem, target: Target, config: dict[str, Any], result: Measurement) -> str:
    lines = [f"shape   {problem}", f"target  {target}"]
    if result.latency_us is None:
        return "\n".join([*lines, f"config  {json.dumps(config)}", f"{result.status:<7} {result.reason}"])
    kind, share = ("simulated" if target.simulated else "measured", roofline_us(problem, target) / result.latency_us)
    lines += [f"config  {Config(config)}", f"time    {result.latency_us:.2f} us, {kind}; {share:.0%} of the roofline"]
    lines += [f"note    {result.reason}"] * bool(result.reason)
    width = max([7, *map(len, result.pipe_shares)])
    for pipe, busy in result.pipe_shares.items():
        note = "  bounds the time" if pipe == result.bounding_pipe else ""
        lines.append(f"{pipe:<{width}} {busy:>4.0%} {'#' * round(30 * busy)}{note}".rstrip())
    return "\n".join([*lines, chip(target.soc).design.caveat] if target.traits.embedded else lines)
