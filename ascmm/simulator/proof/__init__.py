"""A shortcut for a large cube or mixed kernel: follow every tile by its addresses, and run only what is new."""

from ascmm.simulator.proof.derivation import Access, Derivation, Formula, Runner, derive
from ascmm.simulator.proof.survey import Inconclusive, find_hazards
