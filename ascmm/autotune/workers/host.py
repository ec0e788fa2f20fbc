"""What the caller asks of the workers, and what their host turns out to be."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ascmm import provenance
from ascmm.backends import Backend, choose_backend, open_backend
from ascmm.errors import BackendError
from ascmm.hardware import BACKEND_TRAITS, DEFAULT_SOC, DEVICE, SHIPPED_PROFILE, Profile, Traits, chip
from ascmm.records import Provenance
from ascmm.search_spaces import families, loaded_plugins


@dataclass(frozen=True)
class WorkerOptions:
    """A dry run may name a back end that is missing."""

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
    """All that a worker process needs to open its back end. Times of equal hosts may be ranked together."""

    backend: str
    soc: str
    cores: int
    provenances: Mapping[str, Provenance]  # of a trial of each family
    timeout_s: float
    open_backend: Callable[..., Backend] = field(compare=False)  # takes a back end's name, and `device`
    plugins: list[Path | bytes] = field(default_factory=loaded_plugins)

    @classmethod
    def here(cls, options: WorkerOptions) -> "Host":
        try:
            backend, soc, cores = choose_backend(options.backend, options.soc)
        except BackendError:
            if not options.dry_run:
                raise
            facts = chip(options.soc or DEFAULT_SOC)
            backend, soc, cores = DEVICE if options.backend == "auto" else options.backend, facts.soc, facts.cores
        found = {
            name: provenance.current(backend, each.fingerprint, options.profile) for name, each in families().items()
        }
        timeout_s = options.trial_timeout_s or BACKEND_TRAITS[backend].timeout_s
        return cls(backend, soc, cores, found, timeout_s, partial(open_backend, soc=soc, profile=options.profile))

    @property
    def traits(self) -> Traits:
        return BACKEND_TRAITS[self.backend]
