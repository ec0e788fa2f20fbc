"""The examples' kernels are right at ragged sizes, and need each of their flags and barriers."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ascmm.hardware import SHIPPED_PROFILE
from ascmm.simulator import Activity, Fault, Timing, execute
from tests.simulator.vector_kernels import call

EXAMPLES = Path(__file__).parents[2] / "examples"
PRODUCT, SILU, LINEAR = (
    runpy.run_path(str(EXAMPLES / f"{name}.py")) for name in ("row_product", "matmul_silu", "tuned_linear")
)
CONFIGS = st.fixed_dictionaries({knob: st.sampled_from(values) for knob, values in PRODUCT["SPACE"].items()})


def row_product(rows, columns, dtype, **config):
    x, y, *_ = PRODUCT["arguments"](rows, columns, dtype)
    return call(PRODUCT["row_product"].kernel, x=x, y=y, rows=rows, columns=columns, **config), x, y


def matmul_silu(m, n, k, **config):
    x, weight, ring, y, *_ = SILU["arguments"](m, n, k)
    return call(SILU["matmul_silu"].kernel, x=x, weight=weight, ring=ring, y=y, m=m, n=n, k=k, **config), x, weight, y


@settings(max_examples=24)
@given(st.integers(1, 150), st.integers(1, 1500), st.sampled_from(PRODUCT["DTYPES"]), CONFIGS)
def test_the_products_are_right(rows, columns, dtype, config):
    assume(PRODUCT["legal"](config["piece_rows"], config["piece_bytes"], config["stages"]))
    launch, x, y = row_product(rows, columns, dtype, **config)
    execute(launch)
    np.testing.assert_array_equal(y, np.multiply.reduce(x.astype(float if "float" in dtype else int), 1).astype(dtype))


@settings(max_examples=10)
@given(st.integers(1, 300), st.integers(1, 3), st.integers(1, 2), st.integers(1, 3))
def test_the_activations_are_right(m, chunks, stages, blocks):
    config = {"tile_m": 64, "tile_n": 64, "tile_k": 64, "stages": stages, "blocks": blocks}
    launch, x, weight, y = matmul_silu(m, 128, 64 * chunks, **config)
    execute(launch)
    np.testing.assert_allclose(y, SILU["reference"](x, weight), rtol=2e-3, atol=1e-4)


def direct_linear(edit):
    x, weight, y = LINEAR["arguments"](64, 128, 128)
    tiling = LINEAR["derive"](x, weight, "direct", base_m=64, base_n=64, base_k=64, region=1)["tiling"]
    return [call(LINEAR["direct"], x=x, weight=weight, y=y, tiling=tiling, edit=edit)]


SMALL_LAUNCHES = {
    "tuned_linear": direct_linear,
    "row_product": lambda edit: row_product(
        9, 300, "float32", blocks=1, piece_rows=4, piece_bytes=512, stages=2, edit=edit
    ),
    "matmul_silu": lambda edit: matmul_silu(
        64, 256, 192, blocks=1, tile_m=64, tile_n=64, tile_k=64, stages=2, edit=edit
    ),
}


@pytest.mark.parametrize("name", SMALL_LAUNCHES)
def test_deleting_any_flag_or_barrier_or_all_flags_of_an_event_is_a_fault(name):
    lines = []
    execute(SMALL_LAUNCHES[name](lambda ir: lines.extend(ir.splitlines()) or ir)[0])
    # pyasc-dev adds a TPipe, whose own last barrier would stand in for the kernel's.
    lines = [line for line in lines if "= ascendc.pipe " not in line]
    singles = [{number} for number, line in enumerate(lines) if re.search("_flag |pipe_barrier", line)]
    events = set(re.findall(r"\.set_flag (\w+)", "\n".join(lines)))
    wholes = [{number for number, line in enumerate(lines) if f"_flag {event}," in line} for event in events]
    assert len(singles) >= 19 and len(wholes) >= 5
    for doomed in singles + wholes:
        rest = "\n".join(line for number, line in enumerate(lines) if number not in doomed)
        with pytest.raises(Fault, match=rf"^{name}\.py:\d+"):
            execute(SMALL_LAUNCHES[name](lambda _, rest=rest: rest)[0])
            pytest.fail(f"passes without {[lines[number] for number in doomed]}")


def test_a_second_stage_hides_the_arithmetic_behind_the_loads():
    def latency_us(stages):
        timed, *_ = row_product(512, 4096, "int32", blocks=8, piece_rows=16, piece_bytes=2048, stages=stages)
        return Timing(Activity(timed, warm=False), SHIPPED_PROFILE).latency_us

    assert latency_us(2) < 0.9 * latency_us(1)
