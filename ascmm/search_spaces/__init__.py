"""Kernel families as the tuner sees them: their knobs and rules. Needs only the standard library."""

from ascmm.search_spaces.cost import estimate_us
from ascmm.search_spaces.description import Family, Schedule
from ascmm.search_spaces.legality import (
    IllegalConfig,
    cann_default,
    default_config,
    default_configs,
    guarded,
    hand_rule,
    legal_or_none,
    resolve,
    why_unsupported,
    why_untunable,
)
from ascmm.search_spaces.registry import (
    REMOVED,
    broken_plugins,
    families,
    families_named,
    family,
    fingerprint,
    load_plugin,
    load_plugins,
    loaded_plugins,
    registered,
)
