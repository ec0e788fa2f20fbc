"""The back ends, each of which can run, check and time a config. Heavy ones load on first use."""

import logging

from ascmm.backends import host
from ascmm.backends.base import Backend, DeviceFault, Request
from ascmm.errors import BackendError, InputError
from ascmm.hardware import BACKENDS, CHIPS, DEFAULT_SOC, SHIPPED_PROFILE, Profile, chip

log = logging.getLogger(__name__)


def choose_backend(name: str, soc: str | None = None) -> tuple[str, str, int]:
    """The back end, chip and number of cube cores that `name` stands for on this host. It opens no device."""
    facts = chip(soc or DEFAULT_SOC)
    if name == "auto":
        name, why = host.automatic_backend()
        log.info("Using the %s back end: %s.", name, why)
    if name not in BACKENDS:
        raise InputError(f"unknown back end {name!r}; use auto, {', '.join(BACKENDS)}")
    host.require(name, facts.soc)
    if name != "npu":
        return name, facts.soc, facts.cores
    found, cores = host.survey_devices()
    if found not in CHIPS:
        raise BackendError(f"this host's chip, {found}, is not one that ascmm knows: {', '.join(CHIPS)}")
    if soc and facts.soc != found:
        raise InputError(f"this host's chip is {found}, so it cannot measure {facts.soc}")
    return name, found, min(cores, chip(found).cores)


def open_backend(name: str, soc: str, *, device: int = 0, profile: Profile = SHIPPED_PROFILE) -> Backend:
    """Start a back end that `choose_backend` gave. A process can open one of `npu` and `camodel`, once."""
    if name == "npu":
        try:
            from ascmm.backends.npu import NpuBackend
        except (ImportError, OSError, RuntimeError) as error:
            raise BackendError(f"torch_npu does not load; does it match torch and CANN? {error}") from error
        return NpuBackend(soc, device)
    if name == "camodel":
        from ascmm.backends.camodel import CamodelBackend

        return CamodelBackend(soc)
    from ascmm.backends.sim import SimBackend

    return SimBackend(profile)
