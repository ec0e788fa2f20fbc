"""`ascmm doctor`."""

from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from ascmm.backends import host
from ascmm.backends.doctor import examine
from ascmm.commands import options, tune
from ascmm.errors import AscmmError, BackendError
from ascmm.hardware import BACKENDS, DEFAULT_SOC, Target, chip
from ascmm.search_spaces import broken_plugins, families, families_named

if TYPE_CHECKING:  # the workers take a while to import, which --help should not
    from ascmm.autotune.workers.pool import Device


@click.command()
@options.backend
@options.soc
@options.plugin
@click.option("--families", "named", metavar="LIST", default="", show_default=False, help="Check only these families.")
@tune.devices
@tune.trial_timeout
def doctor(named: str, **arguments: Any) -> None:
    """Say what this host has and lacks, and check every kernel on it.

    Each family and dtype runs on a few shapes that it accepts, and is compared with the reference. The exit code
    is 1 if a family for this chip is wrong or went unchecked.
    """
    from ascmm.autotune.workers import WorkerOptions, open_pool

    wanted, only = WorkerOptions(**arguments), families_named(named)
    names = [name for name in families() if name in only or not only]
    _print_needs(chip(wanted.soc or DEFAULT_SOC).soc)
    with tune.interruptible("interrupted"), open_pool(wanted) as pool:
        target = Target(pool.host.backend, pool.host.soc, pool.host.cores)
        broken = [device.name for device in pool.devices_for(1) if not _is_sound(device, target, names)]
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


def _is_sound(device: "Device", target: Target, names: list[str]) -> bool:
    where = f"the {target.backend} back end" if target.simulated else device.name
    click.echo(f"\nChecking {target.soc} with {target.cores} cube cores, on {where}.")
    unseen = {name for name in names if not families()[name].why_not_on(target)}
    for name in sorted(set(names) - unseen):
        click.echo(f"skipped  {families()[name].why_not_on(target)}")
    statuses = set()
    try:
        with closing(device.worker):
            for problem, config, result in examine(device, target, names):
                status = "not run" if result.is_unfinished else result.status
                statuses.add(status)
                unseen.discard(config.family)
                click.echo(f"{status:<8} {config.family:<7} {problem!s:<30} {result.reason}".rstrip())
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
