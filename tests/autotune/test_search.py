import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ascmm.autotune.search.samplers import SAMPLERS, Candidates, Search
from ascmm.autotune.search.space import Space
from ascmm.autotune.settings import Settings
from ascmm.hardware import make_target
from ascmm.problems import Problem
from ascmm.search_spaces import family, legal_or_none

GRID = np.array(list(itertools.product(range(8), repeat=4)))


def bowl(centre):
    return 10 + np.square(GRID - centre).sum(axis=1) / 4


def explore(search, times_us, trials, batch=1):
    tried = []
    while len(tried) < trials and (rows := search.ask(batch)):
        tried += rows
        for row in rows:
            search.tell(row, times_us[row])
    return tried


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize("size", [1, 12])
def test_each_candidate_comes_once_whatever_fails(sampler, batch, size):
    times_us = [None if row % 3 == 0 else 20.0 - row for row in range(size)]
    search = Search(Candidates(GRID[:size]), sampler, seed=0)
    assert sorted(explore(search, times_us, 99, batch)) == list(range(size))


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_given_rows_come_first_and_earlier_results_are_not_asked_again(sampler):
    search = Search(Candidates(GRID[:6]), sampler, seed=0, first=[4, 2, 5])
    search.tell(2, 1.0)
    tried = explore(search, np.ones(6), 99)
    assert (tried[:2], sorted(tried)) == ([4, 5], [0, 1, 3, 4, 5])


def test_a_right_prior_is_followed():
    times_us = bowl([1, 6, 2, 5])
    assert Search(Candidates(GRID, 3 * times_us), "gap", seed=0).ask() == [times_us.argmin()]


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("prior_us", [None, bowl([3, 4, 4, 3])], ids=["no prior", "wrong prior"])
def test_the_gap_sampler_finds_what_the_prior_misses(prior_us, batch):
    times_us = bowl([1, 6, 2, 5])
    tried = explore(Search(Candidates(GRID, prior_us), "gap", seed=0), times_us, 40, batch)
    assert times_us[tried].min() <= 1.03 * times_us.min()


@settings(max_examples=10)
@given(
    st.builds(
        Problem,
        *[st.integers(1, 3000)] * 3,
        dtype=st.sampled_from(["fp16", "bf16", "fp32", "int8"]),
        bias=st.booleans(),
    ),
    st.integers(1, 20),
    st.sampled_from(["direct", "norm", "mdl"]),
)
def test_a_space_is_what_judging_its_grid_one_by_one_gives(problem, cores, name):
    target = make_target(cores=cores)
    values = {knob: tuple(some[::2]) for knob, some in family(name).space(problem, target).items()}
    grid = (dict(zip(values, point, strict=True), family=name) for point in itertools.product(*values.values()))
    legal = {legal_or_none(problem, target, config) for config in grid} - {None}
    space = Space(problem, target, Settings((name,), {name: values}, sampler="exhaustive"))
    configs = [space.config(row) for row in range(len(space))]
    assert (set(configs), len(configs)) == (legal, len(legal))
    assert [space.row(config) for config in configs[::50]] == list(range(0, len(configs), 50))
