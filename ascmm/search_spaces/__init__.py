"""Kernel families as the tuner sees them: knobs, rules and baselines. Needs only the standard library."""

from ascmm.search_spaces.baselines import cann_default, hand_rule
from ascmm.search_spaces.cost import estimate_us
from ascmm.search_spaces.description import Family, Schedule
from ascmm.search_spaces.legality import (
    IllegalConfig,
    default_config,
    guarded,
    legal_or_none,
    resolve,
    why_unsupported,
    why_untunable,
)
from ascmm.search_spaces.registry import broken_plugins, families, family, fingerprint, load_plugin, plugin_paths

__all__ = [
    "Family",
    "IllegalConfig",
    "Schedule",
    "broken_plugins",
    "cann_default",
    "default_config",
    "estimate_us",
    "families",
    "family",
    "fingerprint",
    "guarded",
    "hand_rule",
    "legal_or_none",
    "load_plugin",
    "plugin_paths",
    "resolve",
    "why_unsupported",
    "why_untunable",
]
