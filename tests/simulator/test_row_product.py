"""The example's kernel is right at ragged sizes, needs each of its flags and barriers, and keeps memory busy."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ascmm.hardware import SHIPPED_PROFILE
from ascmm.simulator import Activity, Fault, Timing, execute, record_trace
from tests.simulator.vector_kernels import call

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/row_product.py"))
CONFIGS = st.fixed_dictionaries({knob: st.sampled_from(values) for knob, values in EXAMPLE["SPACE"].items()})


def launch(x, y, **config):
    return call(EXAMPLE["row_product"], x=x, y=y, rows=len(x), columns=x.shape[1], **config)


@settings(max_examples=24)
@given(st.integers(1, 150), st.integers(1, 1500), st.sampled_from(EXAMPLE["DTYPES"]), CONFIGS)
def test_the_products_are_right(rows, columns, dtype, config):
    assume(EXAMPLE["legal"](config["piece_rows"], config["piece_bytes"], config["stages"]))
    x, y = EXAMPLE["matrix"](rows, columns, dtype), np.zeros(rows, dtype)
    execute(launch(x, y, **config))
    np.testing.assert_array_equal(y, np.multiply.reduce(x.astype(float if "float" in dtype else int), 1).astype(dtype))


def test_deleting_any_flag_or_barrier_or_all_flags_of_an_event_is_a_fault():
    x, y = EXAMPLE["matrix"](9, 300, "float32"), np.zeros(9, np.float32)
    config, lines = {"blocks": 1, "piece_rows": 4, "piece_bytes": 512, "stages": 2}, []
    execute(launch(x, y, edit=lambda ir: lines.extend(ir.splitlines()) or ir, **config))
    # pyasc-dev adds a TPipe, whose own last barrier would stand in for the kernel's.
    lines = [line for line in lines if "= ascendc.pipe " not in line]
    singles = [{number} for number, line in enumerate(lines) if re.search("_flag |pipe_barrier", line)]
    events = set(re.findall(r"set_flag (\w+)", "\n".join(lines)))
    wholes = [{number for number, line in enumerate(lines) if f"_flag {event}," in line} for event in events]
    assert (len(singles), len(wholes)) == (19, 5)
    for doomed in singles + wholes:
        rest = "\n".join(line for number, line in enumerate(lines) if number not in doomed)
        with pytest.raises(Fault, match=r"^row_product\.py:\d+"):
            execute(launch(x, y, edit=lambda _, rest=rest: rest, **config))


def test_a_second_stage_hides_the_arithmetic_behind_the_loads():
    def latency_us(stages):
        x, y = np.empty((512, 4096), np.float32), np.empty(512, np.float32)
        timed = launch(x, y, blocks=8, piece_rows=16, piece_bytes=2048, stages=stages)
        return Timing(Activity.of(timed, record_trace(timed), warm=False), SHIPPED_PROFILE).latency_us

    assert latency_us(2) < 0.9 * latency_us(1)
