"""CPU tensors, whose kernels run on the simulator."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import ascmm
from ascmm import runtime
from ascmm.search_spaces import family, registry
from tests.dispatch.samples import aged, winner, write

TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 1e-4}


def operands(m=5, n=24, k=40, dtype=torch.float16, requires_grad=False):
    torch.manual_seed(0)
    return [(torch.randn(shape) / 2).to(dtype).requires_grad_(requires_grad) for shape in ((m, k), (n, k), (n,))]


def assert_close(actual, expected):
    tolerance = TOLERANCE.get(expected.dtype, 0)
    torch.testing.assert_close(actual, expected, atol=tolerance * 2, rtol=tolerance)


def strided(shape, dtype, style):
    match style:
        case "reversed":
            return torch.randn(shape[::-1]).to(dtype).permute(*range(len(shape))[::-1])
        case "gaps":
            return torch.randn(*shape, 2).to(dtype)[..., 1]
        case "offset":
            return torch.randn(2, *shape).to(dtype)[1]
        case "expanded":
            return torch.randn(shape[-1]).to(dtype).expand(shape)
    plain = torch.randn(shape).to(dtype)
    return ascmm.pack(plain) if style == "packed" else plain


STYLES = ["plain", "reversed", "gaps", "offset", "expanded"]


@settings(max_examples=60)
@given(
    leading=st.lists(st.sampled_from([1, 2, 3, 5, 0]), max_size=3),
    n=st.integers(1, 70),
    k=st.integers(1, 70),
    dtype=st.sampled_from(list(TOLERANCE)),
    x_style=st.sampled_from(STYLES),
    weight_style=st.sampled_from(["packed", *STYLES]),
    bias_style=st.sampled_from([None, *STYLES]),
)
def test_it_agrees_with_torch(empty_table, leading, n, k, dtype, x_style, weight_style, bias_style):
    torch.manual_seed(0)
    x, weight = strided([*leading, k], dtype, x_style), strided([n, k], dtype, weight_style)
    bias = bias_style and strided([n], dtype, bias_style)
    ascmm.reset_stats()
    y = ascmm.linear(x, weight, bias, table=empty_table)
    weight = weight.unpack() if weight_style == "packed" else weight
    assert_close(y, F.linear(x.double(), weight.double(), bias_style and bias.double()).to(dtype))
    if x.numel() and weight_style not in ("gaps", "expanded"):
        assert ascmm.stats().default == 1


def test_calls_are_counted_by_source_and_reason(table_of):
    ascmm.use(table_of(winner((5, 24, 40))))
    x, weight, _ = operands()
    for rows in (x, x, x[:3], x[:0], x.to("meta")):
        ascmm.linear(rows, weight.to(rows.device))
    stats = ascmm.stats()
    assert (stats.exact, stats.nearest, stats.fallbacks) == (2, 1, {"empty": 1, "meta tensor": 1})
    assert stats.last.problem.m == 3


def test_a_transposed_weight_is_read_in_place_as_kn(empty_table):
    x, weight, _ = operands()
    assert_close(ascmm.linear(x, weight.t().contiguous().t(), table=empty_table), F.linear(x, weight))
    assert ascmm.stats().last.problem.layout == "kn"


@pytest.mark.parametrize("x_layout", ["mk", "km"])
def test_a_transposed_x_is_copied_unless_its_layer_was_tuned_so(table_of, x_layout):
    x, weight, _ = operands()
    table = table_of(tuned := winner(ascmm.Problem(5, 24, 40, x_layout=x_layout)))
    assert_close(ascmm.linear(x.t().contiguous().t(), weight, table=table), F.linear(x, weight))
    assert ascmm.stats().exact == 1 and ascmm.stats().last.problem == tuned.problem


def test_a_changed_weight_is_seen_at_once(empty_table):
    x, weight, _ = operands()
    before = ascmm.linear(x, weight, table=empty_table)
    weight.data.mul_(2)
    assert_close(ascmm.linear(x, weight, table=empty_table), 2 * before)


class Subclass(torch.Tensor):
    pass


UNUSUAL = {
    "1-D weight": lambda x, w, b: (x, w[0], None),
    "scalar bias": lambda x, w, b: (x, w, b[0]),
    "matrix bias": lambda x, w, b: (x, w, b.expand(5, 24)),
    "no depth": lambda x, w, b: (x[:, :0], w[:, :0], b),
    "no outputs": lambda x, w, b: (x, w[:0], None),
    "fp64": lambda x, w, b: (x.double(), w.double(), None),
    "integers": lambda x, w, b: (x.long(), w.long(), None),
    "sparse weight": lambda x, w, b: (x.float(), w.float().to_sparse(), None),
    "subclass": lambda x, w, b: (x.as_subclass(Subclass), w, b),
}
REFUSED = {
    "depths differ": lambda x, w, b: (x[:, 1:], w, b),
    "dtypes differ": lambda x, w, b: (x.float(), w, b),
    "short bias": lambda x, w, b: (x, w, b[1:]),
    "fp32 bias": lambda x, w, b: (x, w, b.float()),
    "scalar x": lambda x, w, b: (x[0, 0], w, b),
    "3-D weight": lambda x, w, b: (x, w[None], b),
    "a list": lambda x, w, b: (x.tolist(), w, b),
    "no weight": lambda x, w, b: (x, None, b),
}


@pytest.mark.parametrize("case", UNUSUAL)
def test_what_no_kernel_takes_goes_to_torch(empty_table, case):
    arguments = UNUSUAL[case](*operands())
    y, expected = ascmm.linear(*arguments, table=empty_table), F.linear(*arguments)
    assert type(y) is type(expected) and torch.equal(y, expected)
    assert sum(ascmm.stats().fallbacks.values()) == 1


@pytest.mark.parametrize("case", REFUSED)
def test_what_torch_refuses_raises_its_error(empty_table, case):
    arguments = REFUSED[case](*operands())
    with pytest.raises((RuntimeError, TypeError)) as expected:
        F.linear(*arguments)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        ascmm.linear(*arguments, table=empty_table)


@pytest.mark.parametrize("case", ["depths differ", "dtypes differ", "short bias", "fp32 bias"])
def test_the_op_itself_launches_nothing_on_operands_that_do_not_fit(empty_table, case):
    x, weight, bias = REFUSED[case](*operands())
    with pytest.raises(RuntimeError):
        torch.ops.ascmm.linear(x, weight, bias, empty_table.key)
    assert ascmm.stats().last is None


def test_the_op_needs_neither_bias_nor_table(empty_table):
    ascmm.use(empty_table)
    x, weight, _ = operands(dtype=torch.float32, requires_grad=True)
    torch.ops.ascmm.linear(x, weight).sum().backward()
    assert_close(x.grad, weight.sum(0).expand_as(x))
    assert ascmm.stats().default == 1


@pytest.mark.parametrize(("m", "shapes"), [((), 1), (7, 2), ([5, 7, 9], 3), ("prefill", 7)])
def test_warm_up_takes_m_as_the_shape_readers_do(table_of, m, shapes):
    assert ascmm.warm_up(table_of(winner((5, 24, 40))), m=m) == shapes


def test_autocast_and_transforms_behave_as_in_torch(empty_table):
    ascmm.use(empty_table)
    x, weight, _ = operands(dtype=torch.float32)
    with torch.autocast("cpu"):
        assert torch.equal(ascmm.linear(x, weight), F.linear(x, weight))
    assert_close(torch.vmap(lambda row: ascmm.linear(row, weight))(x), F.linear(x, weight))
    with torch.autograd.forward_ad.dual_level():
        y = ascmm.linear(torch.autograd.forward_ad.make_dual(x, x), weight)
        assert_close(torch.autograd.forward_ad.unpack_dual(y).tangent, F.linear(x, weight))
    assert ascmm.stats().fallbacks == {"transform": 2, "autocast": 1}


def test_inference_mode(empty_table):
    outside = ascmm.pack(operands()[1])
    with torch.inference_mode():
        x, weight, bias = operands()
        for each in (weight, ascmm.pack(weight), outside):
            assert_close(ascmm.linear(x, each, bias, table=empty_table), F.linear(x, weight, bias))
    assert ascmm.stats().default == 3


@pytest.mark.parametrize("leading", [(), (5,), (1, 5)])
@pytest.mark.parametrize("wanted", [(0, 1, 2), (0,), (1,), (2,)])
def test_gradients_are_those_of_torch(empty_table, leading, wanted):
    def gradients(linear):
        x, weight, bias = operands(dtype=torch.float32)
        tensors = [x[0] if not leading else x.view(*leading, 40), weight, bias]
        leaves = [tensors[at].requires_grad_() for at in wanted]
        first = torch.autograd.grad(linear(*tensors).relu_().square().sum(), leaves, create_graph=True)
        return first, torch.autograd.grad(first[0].sum(), leaves)

    ascmm.use(empty_table)
    torch.testing.assert_close(gradients(ascmm.linear), gradients(F.linear), atol=1e-3, rtol=1e-3)
    assert ascmm.stats().default == 1


def test_opcheck(empty_table):
    x, weight, bias = operands(dtype=torch.float32, requires_grad=True)
    assert ascmm.linear(x, weight, table=empty_table).grad_fn.name().count("ascmm") == 1
    torch.library.opcheck(torch.ops.ascmm.linear, (x[None].detach().requires_grad_(), weight, bias, empty_table.key))
    torch.library.opcheck(torch.ops.ascmm.linear, (x.detach(), weight.detach(), None, empty_table.key))


@pytest.mark.parametrize("prepare", [lambda weight: weight, ascmm.pack], ids=["plain", "packed"])
def test_one_compiled_graph_serves_every_m(empty_table, prepare):
    x, weight, bias = operands(9)
    held = prepare(weight)
    compiled = torch.compile(
        lambda x: ascmm.linear(x, held, bias, table=empty_table).relu(),
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    )
    assert_close(compiled(x), F.linear(x, weight, bias).relu())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(x[:4].clone()), F.linear(x[:4], weight, bias).relu())
    assert (ascmm.stats().default, ascmm.stats().last.problem.m) == (2, 4)


def test_a_device_table_leaves_cpu_tensors_to_torch(table_of):
    x, weight, _ = operands()
    table = table_of(winner((5, 24, 40), backend="npu", vendor_us=20.0))
    assert torch.equal(ascmm.linear(x, ascmm.pack(weight), table=table), F.linear(x, weight))
    assert ascmm.stats().fallbacks == {"cpu tensor": 1}


def test_deterministic_mode_avoids_staggered_sums(table_of):
    table = table_of(winner((5, 24, 512), {"family": "direct", "stagger": 1, "tile_k": 128}))
    x, weight, _ = operands(k=512)
    assert_close(ascmm.linear(x, weight, table=table), F.linear(x, weight))
    torch.use_deterministic_algorithms(True)
    try:
        ascmm.linear(x, weight, table=table)
    finally:
        torch.use_deterministic_algorithms(False)
    assert (ascmm.stats().exact, ascmm.stats().fallbacks) == (1, {"not deterministic": 1})


@pytest.mark.parametrize("given_by", ["argument", "use", "environment"])
@pytest.mark.parametrize("damage", ["missing", "empty", "foreign", "cut"])
def test_a_bad_database_warns_once_and_falls_back(tmp_path, empty_table, monkeypatch, caplog, damage, given_by):
    path = tmp_path / "bad.db"
    if damage != "missing":
        path.write_bytes({"empty": b"", "foreign": b"m,n,k\n", "cut": empty_table.path.read_bytes()[:5000]}[damage])
    if given_by == "use":
        ascmm.use(path)
    elif given_by == "environment":
        monkeypatch.setenv("ASCMM_DB", str(path))
    x, weight, _ = operands()
    for _ in range(3):
        y = ascmm.linear(x, weight, table=path if given_by == "argument" else None)
        assert torch.equal(y, F.linear(x, weight))
    [warning] = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert "bad.db" in warning and ascmm.stats().fallbacks == {"no table": 3}


def test_a_running_server_takes_a_new_table(tmp_path):
    x, weight, _ = operands()

    def tile_n_that_runs():
        ascmm.linear(x, weight)
        return ascmm.stats().last.config["tile_n"]

    path = write(tmp_path / "tuned.db", [winner((5, 24, 40))])
    table = ascmm.use(path)
    assert tile_n_that_runs() == 32
    write(path, [winner((5, 24, 40), {"family": "direct", "tile_n": 16})])
    table.reload()
    assert tile_n_that_runs() == 16
    assert ascmm.use(tmp_path / "missing.db") is table and tile_n_that_runs() == 16


def test_sixteen_threads_agree_with_one(table_of):
    table, (x, weight, bias) = table_of(winner((4, 24, 40))), operands(8)

    def products(_):
        return torch.cat([ascmm.linear(x[:m], weight, bias, table=table) for m in (4, 7)])

    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(products, range(16)))
    assert torch.equal(torch.stack(results), products(0).expand(16, -1, -1))
    assert ascmm.stats().nearest == 34


def test_a_plugins_family_is_borrowed_and_dispatched_without_a_cost_model(table_of):
    with mock.patch.dict(registry._families, mine=replace(family("direct"), name="mine", schedule=None)):
        table = table_of(winner((5, 24, 40), {"family": "mine", "l1_stages": 3}), winner((64, 24, 40)))
        x, weight, _ = operands(6)
        assert_close(ascmm.linear(x, weight, table=table), F.linear(x, weight))
    assert ascmm.stats().last.config.items() >= {"family": "mine", "l1_stages": 3}.items()


@pytest.mark.parametrize("slip", [{"k": 32}, {"m": 1000}], ids=["skips a part of K", "reads past x"])
@pytest.mark.parametrize("source", ["nearest", "stale"])
def test_a_config_that_tuning_did_not_vouch_for_is_checked_on_the_simulator_too(table_of, slip, source):
    def plan(problem, target, config):
        launch = runtime.plan(problem, target, ascmm.Config(config, family="direct"))
        return replace(launch, arguments={**launch.arguments, **slip})

    name = f"faulty_{source}_{next(iter(slip))}"
    with mock.patch.dict(registry._families, {name: replace(family("direct"), name=name, plan=plan)}):
        tuned = winner((5, 24, 40), {"family": name})
        table = table_of(aged(tuned, kernel="older") if source == "stale" else tuned)
        x, weight, _ = operands(5 if source == "stale" else 6)
        assert_close(ascmm.linear(x, weight, table=table), F.linear(x, weight))
    assert ascmm.stats().fallbacks == {"found wrong": 1}
