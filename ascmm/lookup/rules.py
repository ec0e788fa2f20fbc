"""The two rules for a launch. Every torch op, the plug-in and `@tunable` ask `why_not`, and nothing else decides.

1. The config was seen to be right for this very problem on this kind of chip: in tuning, or at its first use.
2. It was measured to be faster than what the call would otherwise run. A user's kernel has no such rival.
"""

import logging
import threading
from collections.abc import Callable, Hashable

from ascmm.hardware import Target
from ascmm.lookup.catalogue import Choice
from ascmm.lookup.table import Table
from ascmm.operations.reach import Detour
from ascmm.problems import Problem
from ascmm.records import VENDOR

log = logging.getLogger(__name__)

FOUND_WRONG = "found wrong"
NOT_CHECKED = "not checked"
HOST_TIME = "host time"  # the only reason that does not hold in a captured graph
NO_DETOUR = Detour("", ops=0)

# What first uses have shown. They last as long as the process, so that no reload brings a wrong config back.
_right: set[Hashable] = set()
_wrong: set[Hashable] = set()
_checking = threading.RLock()


class Refused(Exception):
    """A launch, or its check, cannot go ahead. The message is the reason to count."""


def why_not(
    table: Table | None,
    choice: Choice,
    chip: Target,
    *,
    compare: Callable[[], str | None] | None = None,
    form: Hashable = (),
    detour: Detour = NO_DETOUR,
) -> str:
    """Why the choice must not be launched on this chip, which is a device or the simulator; "" if it may be.

    `form` is whatever the kernel sees of the call and did not see in tuning, such as other strides. `compare` runs the
    config once and says what is wrong with its output. It is called only if nothing else refuses the launch, and
    once for each form. `detour` is the work that makes the call's tensors readable for the kernel.
    """
    problem, target, config = choice.problem, choice.target, choice.config
    # A user's problem is only a key, and calls that have little in common may share it.
    subject = chip.soc, chip.backend, problem, config, () if isinstance(problem, Problem) else form
    if subject in _wrong or (table and table.catalogue.is_wrong(problem, config)):
        return FOUND_WRONG
    if is_final(reason := why_no_gain(table, choice, chip, detour), table):
        return reason
    was_tuned = choice.source == "exact" and target.backend == chip.backend and not choice.stale and not form
    return reason if was_tuned else _check_once(subject, (target.cores, form), choice, compare) or reason


def why_no_gain(table: Table | None, choice: Choice, chip: Target, detour: Detour = NO_DETOUR) -> str:
    """The part of `why_not` that reads only the evidence. So it can be asked of `Catalogue.glance`, which is quick."""
    if chip.soc != choice.target.soc or chip.cores < choice.target.cores:
        return "other chip"
    if chip.simulated or not isinstance(choice.problem, Problem):  # there is no rival
        return ""
    if table is None:
        return "no table"
    if choice.target.simulated and not table.allow_estimates:
        return "estimate"
    if choice.stale and not table.allow_stale:
        return "stale"
    if choice.config == VENDOR:
        return "vendor wins"
    if choice.target.simulated and choice.winner:  # an estimate that is allowed has no rival's time
        return ""
    if not choice.gain_us > 0:
        return "no evidence"
    if choice.gain_us <= detour.time_us(chip.soc):
        return detour.reason
    return HOST_TIME if choice.gain_us <= (1 + detour.ops) * table.host_us else ""


def is_final(reason: str, table: Table | None) -> bool:
    """Whether it also refuses the launch in any capture that is still to come."""
    return bool(reason) and not (reason == HOST_TIME and table and table.expects_captures)


def _check_once(subject: Hashable, form: Hashable, choice: Choice, compare: Callable[[], str | None] | None) -> str:
    if (subject, form) in _right:
        return ""
    with _checking:
        if subject not in _wrong and (subject, form) not in _right:  # or another thread has just compared it
            if compare is None:
                return NOT_CHECKED
            try:
                mismatch = compare()
            except Refused as reason:
                return str(reason)
            if mismatch:
                _wrong.add(subject)
                log.warning("%s is wrong for %s, and will not be launched: %s", choice.config, choice.problem, mismatch)
            else:
                _right.add((subject, form))
        return FOUND_WRONG if subject in _wrong else ""
