"""A shortcut for a large call of a cube kernel: follow every tile by its addresses, and run only what is new."""

from ascmm.simulator.proof.derivation import Access, Derivation, Formula, derive
from ascmm.simulator.proof.survey import Inconclusive, find_hazards
