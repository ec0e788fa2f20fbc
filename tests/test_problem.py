import pickle
from dataclasses import replace

import pytest

from ascmm import Problem
from ascmm.hardware import make_target
from ascmm.search_spaces import family, why_unsupported, why_untunable

W8A8 = Problem(8, 64, 64, "int8", "bf16", layout="kn_nz", token_scale=True)


@pytest.mark.parametrize("problem", [Problem(8, 64, 64), W8A8, replace(W8A8, groups=4)], ids=str)
def test_a_problem_survives_a_dict_and_a_pickle(problem):
    assert Problem(**problem.to_dict()) == pickle.loads(pickle.dumps(problem)) == problem
    assert why_untunable(problem) is None


def test_the_weights_type_follows_the_inputs_unless_it_was_another():
    assert Problem(8, 64, 64, "bf16", weight_dtype="bf16") == Problem(8, 64, 64, "bf16")
    assert replace(Problem(8, 64, 64, "int8"), dtype="fp16", out_dtype="") == Problem(8, 64, 64)
    assert replace(Problem(8, 64, 64, "int8", "fp16", weight_dtype="int4"), m=1).weight_dtype == "int4"


def test_a_family_is_never_given_a_variant_that_it_does_not_name():
    assert why_unsupported(family("mdl"), Problem(8, 64, 64, groups=2), make_target()) == "mdl does not take groups"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"x_layout": "mn"}, "x_layout"),
        ({"groups": 1025}, "1,024"),
        ({"batch": 0}, "batch"),
        ({"token_scale": True}, "token scale"),
        ({"weight_dtype": "int4"}, "int4 weights with fp16"),
        ({"groups": 2, "batch": 2}, "no batch"),
    ],
)
def test_fields_that_do_not_go_together_are_named(fields, cause):
    assert cause in why_untunable(Problem(8, 64, 64, **fields))
