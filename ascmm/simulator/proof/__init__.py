"""A shortcut for a large kernel: follow every tile by its addresses, and run only what is new.

`outline` lists the instructions, `scan` looks for hazards, and `derivation` finds what each tile is made from.
"""

from ascmm.simulator.proof.derivation import Access, Formula, Runner, derive
from ascmm.simulator.proof.outline import Inconclusive
from ascmm.simulator.proof.scan import HazardScan
