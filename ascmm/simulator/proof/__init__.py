"""A shortcut for a large kernel: follow every tile by its addresses, and run only what is new.

`outline` lists the instructions. `scan` looks for hazards within a core, and `exchange` between cores. `derivation`
finds what each tile is made from, and `stores` runs one.
"""

from ascmm.simulator.proof.derivation import Formula
from ascmm.simulator.proof.outline import Inconclusive
from ascmm.simulator.proof.scan import HazardScan
from ascmm.simulator.proof.stores import Feed, Runner, Stores
