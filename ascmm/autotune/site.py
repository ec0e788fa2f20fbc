"""Where a run's trials take place: the host's facts, and its devices."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

from ascmm import provenance
from ascmm.autotune.device import Device
from ascmm.autotune.worker import Recipe, StopSignal, Worker
from ascmm.backends import choose_backend, open_backend
from ascmm.errors import BackendError
from ascmm.hardware import DEFAULT_SOC, SHIPPED_PROFILE, Profile, chip
from ascmm.records import Provenance
from ascmm.search_spaces import families, fingerprint

MOST_DEFAULT_JOBS = 8  # one driver cannot keep more simulators busy
TIMEOUTS_S = {"sim": 120, "npu": 120, "camodel": 1800}


@dataclass(frozen=True)
class Placement:
    """Where the caller would like the trials to run. A dry run may name a back end that is missing."""

    backend: str = "auto"
    soc: str | None = None
    profile: Profile = SHIPPED_PROFILE
    jobs: int | None = None
    devices: Sequence[int] = (0,)
    ray: str | None = None
    trial_timeout_s: float | None = None
    dry_run: bool = False


@dataclass(frozen=True)
class Host:
    """What workers run on. `provenances` holds that of a trial of each family."""

    backend: str
    soc: str
    cores: int
    provenances: Mapping[str, Provenance]

    @classmethod
    def here(cls, placement: Placement) -> "Host":
        try:
            backend, soc, cores = choose_backend(placement.backend, placement.soc)
        except BackendError:
            if not placement.dry_run:
                raise
            facts = chip(placement.soc or DEFAULT_SOC)
            backend, soc, cores = "npu" if placement.backend == "auto" else placement.backend, facts.soc, facts.cores
        names = [*families(), "vendor"]
        found = {name: provenance.current(backend, fingerprint(name), placement.profile) for name in names}
        return cls(backend, soc, cores, found)

    def recipe(self, placement: Placement) -> Recipe:
        opener = partial(open_backend, soc=self.soc, profile=placement.profile)
        return Recipe(self.backend, opener, placement.trial_timeout_s or TIMEOUTS_S[self.backend])


@dataclass(frozen=True)
class Site:
    """`devices` gives the devices for so many tasks, none of them started."""

    host: Host
    timeout_s: float
    devices: Callable[[StopSignal, int], list[Device]]


def open_site(placement: Placement) -> AbstractContextManager[Site]:
    if placement.ray is None:
        return nullcontext(_local_site(placement))
    if not find_spec("ray"):
        raise BackendError("a cluster needs Ray: pip install 'ascmm[ray]'")
    from ascmm.autotune.cluster import cluster_site

    return cluster_site(placement.ray, placement)


def _local_site(placement: Placement) -> Site:
    host = Host.here(placement)
    recipe = host.recipe(placement)

    def devices(stop: StopSignal, tasks: int) -> list[Device]:
        if host.backend == "npu" and tasks:  # all of them, since one may be taken or broken
            ids = dict.fromkeys(placement.devices or [0])
            return [Device(f"device {each}", Worker(recipe, each, stop)) for each in ids]
        count = min(tasks, placement.jobs or min(len(os.sched_getaffinity(0)), MOST_DEFAULT_JOBS))
        return [Device(f"worker {index}", Worker(recipe, 0, stop)) for index in range(count)]

    return Site(host, recipe.timeout_s, devices)
