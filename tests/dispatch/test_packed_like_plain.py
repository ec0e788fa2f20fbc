"""The same steps, on a patched layer and on a plain one, give the same results or a clear error."""

import copy
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import ascmm
from ascmm.dispatch.packing import PackedWeight
from ascmm.records import Problem
from tests.dispatch.samples import winner

N, K = 6, 5
X = torch.linspace(-1, 1, 2 * K).view(2, K)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture(scope="module")
def table(table_of):
    return table_of(winner(Problem(2, N, K, "fp32", bias=True, layout="nz")))


def fresh():
    return torch.randn(N, K) / 4


def weight(run):
    """The parameter, whatever name pruning or a parametrisation has given it."""
    return next(each for each in run.layer.parameters() if each.shape == (N, K))


def keep(take):
    return lambda run: run.aliases.append(take(weight(run)))


def write_aliases(run):
    with torch.no_grad():
        for alias in run.aliases:
            alias[0] += 0.25


def assign_data(run, value):
    run.aliases.append(value)
    weight(run).data = value


def swap_data_and_back(run):
    old = weight(run).data
    weight(run).data = fresh()
    weight(run).data = old


def train(run):
    run.layer(X.to(weight(run).dtype)).tanh().mean().backward()
    run.optimiser.step()
    run.seen.append(weight(run).grad.clone())
    run.layer.zero_grad()


def write_before_backward(run):
    y = run.layer(X.to(weight(run).dtype).clone().requires_grad_())
    for each in run.layer.state_dict().values():
        each.mul_(0.5)
    try:
        y.sum().backward()
    except RuntimeError as error:
        run.seen.append("modified by an inplace operation" in str(error))


def with_own_weight(make_twin):
    def step(run):
        twin = make_twin(run.layer)
        twin._parameters = {name: nn.Parameter(torch.randn_like(each)) for name, each in run.layer._parameters.items()}
        run.seen.append(twin.forward(X.to(weight(run).dtype)).detach())

    return step


def go_on_with(duplicate):
    def step(run):
        if type(run.layer) is nn.Linear and "weight" in run.layer._parameters:  # torch copies no others reliably
            run.aliases.append(weight(run).detach())
            run.layer = duplicate(run.layer)
            run.optimiser = torch.optim.SGD(run.layer.parameters(), lr=0.1)

    return step


def reparametrise(apply):
    return lambda run: "weight" in run.layer._parameters and apply(run.layer)


def call_functionally(run):
    values = {name: torch.randn_like(each) for name, each in run.layer.named_parameters()}
    run.seen.append(torch.func.functional_call(run.layer, values, X.to(weight(run).dtype)))


def load(**options):
    def step(run):
        state = {name: torch.rand_like(each) for name, each in run.layer.state_dict().items()}
        run.aliases.extend(state.values())
        run.layer.load_state_dict(state, **options)

    return step


def count_versions(run):
    before = weight(run)._version
    weight(run).data.mul_(0.5)
    weight(run).detach().add_(0.1)
    run.seen.append(weight(run)._version - before)


@torch.inference_mode()
def reshape_in_inference_mode(run):
    turned = weight(run).t()
    run.seen += [turned.reshape(-1) + 0, turned.contiguous() + 0, turned.to(torch.float64) + 0]


STEPS = {
    "keep data": keep(lambda w: w.data),
    "keep copied data": keep(lambda w: copy.deepcopy(w.data)),
    "keep data as a parameter": keep(lambda w: nn.Parameter(w.data)),
    "keep detached": keep(lambda w: w.detach()),
    "keep rows": keep(lambda w: w.detach().t()[1:]),
    "keep numpy": keep(lambda w: w.detach().numpy()),
    "keep array": keep(lambda w: np.asarray(w.detach()[2:])),
    "keep dlpack": keep(lambda w: torch.from_dlpack(w.detach())),
    "keep shallow copy": keep(lambda w: copy.copy(w.detach())),
    "keep deep copies": lambda run: run.aliases.extend(copy.deepcopy([weight(run).detach(), weight(run).detach()])),
    "keep state": lambda run: run.aliases.extend(run.layer.state_dict().values()),
    "write aliases": write_aliases,
    "drop aliases": lambda run: run.aliases.clear(),
    "write": lambda run: weight(run).detach()[1:3].mul_(-0.5),
    "assign data": lambda run: assign_data(run, fresh().to(weight(run).dtype)),
    "assign strided data": lambda run: assign_data(run, fresh().to(weight(run).dtype).t().contiguous().t()),
    "swap data and back": swap_data_and_back,
    "gradient hook": lambda run: weight(run).register_hook(lambda gradient: gradient * 2),
    "accumulation hook": lambda run: weight(run).register_post_accumulate_grad_hook(lambda _: run.seen.append(1)),
    "forward hook": lambda run: run.layer.register_forward_hook(halve),
    "train": train,
    "write before backward": write_before_backward,
    "shallow copy": with_own_weight(copy.copy),
    "replica": with_own_weight(lambda layer: layer._replicate_for_data_parallel()),
    "deep copy": go_on_with(copy.deepcopy),
    "pickle": go_on_with(lambda layer: pickle.loads(pickle.dumps(layer))),
    "prune": reparametrise(lambda layer: prune.l1_unstructured(layer, "weight", 0.3)),
    "parametrise": reparametrise(lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh())),
    "weight norm": reparametrise(parametrizations.weight_norm),
    "functional call": call_functionally,
    "load": load(),
    "load by assignment": load(assign=True),
    "to fp32": lambda run: run.layer.float(),
    "to fp64": lambda run: run.layer.double(),
    "versions": count_versions,
    "inference mode": reshape_in_inference_mode,
    "patch": lambda run: run.table and ascmm.patch(run.layer, run.table),
    "unpatch": lambda run: run.table and ascmm.unpatch(run.layer),
}


def halve(layer, args, y):
    return y / 2


def outcome(steps, table):
    """All that can be observed. Without a table, the layer stays plain."""
    torch.manual_seed(0)
    layer = nn.Linear(K, N)
    optimiser = torch.optim.SGD(layer.parameters(), lr=0.1, momentum=0.9)
    run = SimpleNamespace(layer=layer, table=table, optimiser=optimiser, aliases=[], seen=[])
    for name in [*steps, "write aliases", "write", "train"]:
        STEPS[name](run)
    with torch.no_grad():
        y = run.layer(X.to(weight(run).dtype))
        return y, run.seen, [torch.as_tensor(each) + 0 for each in run.aliases], dict(run.layer.state_dict())


def assert_like_plain(steps, table):
    torch.testing.assert_close(outcome(steps, table), outcome(steps, None), atol=1e-4, rtol=1e-3, msg=str(steps))


def test_the_layer_under_test_is_packed(table):
    assert isinstance(ascmm.patch(nn.Linear(K, N), table).weight, PackedWeight)


@pytest.mark.parametrize("name", STEPS)
def test_one_step_before_or_after_patch(table, name):
    assert_like_plain([name, "patch"], table)
    assert_like_plain(["patch", name], table)


@pytest.mark.parametrize("seed", range(100))
def test_random_steps(table, seed):
    chance = random.Random(seed)
    steps = chance.choices(list(STEPS), k=7)
    steps.insert(chance.choice([0, 0, 1, 2]), "patch")
    try:
        outcome(steps, None)
    except RuntimeError:  # torch refuses these steps itself
        with pytest.raises((RuntimeError, ascmm.InputError)):
            outcome(steps, table)
    else:
        assert_like_plain(steps, table)
