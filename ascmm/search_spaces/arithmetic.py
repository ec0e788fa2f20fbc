"""`ascmm.arithmetic`, under the name by which plugins import it."""

from ascmm.arithmetic import Number, ceil_div, largest_within, least, most, round_down, round_up, where
