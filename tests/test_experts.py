"""The routings with which a grouped matmul is timed and checked."""

from hypothesis import given
from hypothesis import strategies as st

from ascmm import Problem
from ascmm.experts import edge_counts, even_counts, skewed_counts


@given(st.integers(1, 50) | st.integers(1, 2**30), st.integers(2, 40))
def test_every_routing_gives_each_row_to_one_expert(m, groups):
    for counts in (skewed_counts(m, groups), even_counts(m, groups), *edge_counts(m, groups)):
        assert (len(counts), sum(counts)) == (groups, m) and min(counts) >= 0


def test_the_timed_routing_is_as_skewed_as_the_docs_say():
    counts = skewed_counts(128_000, 128)
    assert 5.5 < max(counts) / 1000 < 6.5 and 0.45 < min(counts) / 1000 < 0.55


def test_the_least_traffic_leaves_out_experts_that_get_no_rows():
    busy = sum(count > 0 for count in skewed_counts(128, 128))
    assert 60 < busy < 90
    assert Problem(128, 64, 32, groups=128).least_traffic_bytes == 2 * (128 * (64 + 32) + busy * 64 * 32)
