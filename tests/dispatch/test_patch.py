import copy
import inspect
import io
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ascmm
from ascmm.problems import Problem
from tests.dispatch.samples import winner

FIRST = Problem(4, 24, 20, "fp32", bias=True)
X = torch.linspace(-1, 1, 80).view(4, 20)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(20, 24), nn.ReLU(inplace=True), nn.Linear(24, 8, bias=False))


@pytest.fixture(scope="module")
def table(table_of):
    return table_of(winner(FIRST), winner((4, 8, 24, "fp32")))


def assert_same(model, reference, x=X):
    torch.testing.assert_close(model(x), reference(x), atol=1e-4, rtol=1e-3)


def test_pack_gives_the_padded_nz_form():
    weight = torch.arange(1, 18 * 20 + 1).view(18, 20).half()
    packed = ascmm.pack(weight)
    assert packed.blocks.shape == (2, 32, 16) and packed.blocks.count_nonzero() == weight.numel()
    assert packed.blocks[1, 17, 3] == weight[17, 19]
    assert packed.shape == weight.shape and torch.equal(packed.unpack(), weight)


def test_pack_never_shares_memory_with_its_argument():
    weight = torch.ones(16, 16).half()  # whose NZ form has the same bytes
    packed = ascmm.pack(weight)
    weight.zero_()
    assert packed.unpack().sum() == 256


@pytest.mark.parametrize("weight", [torch.ones(4), torch.ones(4, 4).double(), torch.ones(0, 4)])
def test_pack_refuses_what_is_no_weight(weight):
    with pytest.raises(ascmm.InputError, match=r"\[N, K\] weight"):
        ascmm.pack(weight)


def test_patch_leaves_the_weights_as_they_are(table_of):
    model = mlp()
    address = model[0].weight.data_ptr()
    assert ascmm.patch(model, table_of(winner(replace(FIRST, layout="nz")))) is model
    assert type(model[0].weight) is nn.Parameter and model[0].weight.data_ptr() == address


def test_a_shallow_copy_of_a_patched_layer_reads_its_own_weight(table):
    layer = ascmm.patch(mlp()[0], table)
    twin = copy.copy(layer)
    twin._parameters = layer._parameters | {"weight": nn.Parameter(torch.zeros(24, 20))}
    torch.testing.assert_close(twin(X), layer.bias.expand(4, -1))
    assert_same(layer, mlp()[0])


def test_unpatch_leaves_no_trace(table):
    model = ascmm.patch(ascmm.patch(mlp(), table), table)
    ascmm.unpatch(model)
    assert type(model[0].weight) is nn.Parameter and vars(model[0]).keys() == vars(mlp()[0]).keys()
    assert not model[0]._state_dict_hooks and torch.equal(model(X), mlp()(X))
    assert ascmm.stats().last is None


def test_training_steps_match(table):
    model, reference = mlp(), mlp()
    optimisers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (model, reference)]
    ascmm.patch(model, table)
    for each, optimiser in [*zip((model, reference), optimisers, strict=True)] * 2:
        optimiser.zero_grad()
        each(X.clone().requires_grad_()).square().mean().backward()
        optimiser.step()
    assert not torch.equal(reference(X), mlp()(X))
    assert_same(model, reference)


def test_a_patched_model_can_be_copied_saved_and_cast(table):
    model, file = ascmm.patch(mlp(), table), io.BytesIO()
    twin = copy.deepcopy(model).share_memory()
    assert twin[0].weight.tolist() == mlp()[0].weight.tolist()
    nn.init.zeros_(twin[0].weight)
    torch.save(model, file)
    file.seek(0)
    assert_same(torch.load(file, weights_only=False), mlp())
    assert not torch.equal(twin(X), model(X))
    assert_same(model.double(), mlp().double(), X.double())


def test_a_patched_model_compiles_whole(table):
    compiled = torch.compile(ascmm.patch(mlp(), table), fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert_same(compiled, mlp())
    assert ascmm.stats().exact == 2


def test_layers_with_their_own_forward_keep_it(table):
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Inheriting(nn.Linear):
        pass

    model = nn.Sequential(Doubling(20, 24), Inheriting(24, 8, bias=False))
    reference = copy.deepcopy(model)
    assert_same(ascmm.patch(model, table), reference)
    assert ascmm.stats().exact == 2


def test_a_hugging_face_model_is_recorded_tuned_patched_and_run(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 112, "vocab_size": 101, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, tie_word_embeddings=True)).half()
    tokens = torch.randint(101, (2, 9))
    with torch.inference_mode(), ascmm.record(tmp_path / "shapes.csv"):
        expected = model(tokens).logits
    ascmm.tune(tmp_path / "shapes.csv", db=tmp_path / "tuned.db", backend="sim", trials=2, jobs=1)
    ascmm.patch(model, ascmm.load(tmp_path / "tuned.db"))
    with torch.inference_mode():
        torch.testing.assert_close(model(tokens).logits, expected, atol=2e-3, rtol=2e-3)
    assert (ascmm.stats().exact, ascmm.stats().fallbacks) == (8, {})


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(16, 16)), nn.Parameter(torch.randn(16))

    def forward(self, x):
        return torch.addmm(self.bias, F.linear(x[0], weight=self.weight), self.weight)


class TiedHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.inner = nn.Embedding(9, 16), nn.Linear(16, 16).double()

    def forward(self, x, scale=1):
        return F.linear(self.inner(x.double()).float(), self.embedding.weight) * scale


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randint(-4, 4, (2, 8, 16)).bfloat16())

    def forward(self, x):
        rows = x.flatten(0, 1).round().bfloat16()  # whole numbers, so that any order of the sums gives the same
        return torch._grouped_mm(rows, self.weight.mT, offs=torch.tensor([2, 6], dtype=torch.int32))


def conv1d():
    from transformers.pytorch_utils import Conv1D

    return Conv1D(24, 16)


def wrapped():
    layer = nn.Linear(16, 8)
    layer.forward = lambda x: 2 * nn.Linear.forward(layer, x)
    return layer


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), 1)


LAYERS = {  # how to make and call each, and the calls that fall back
    "Conv1D": (conv1d, lambda model, x: model(x), {}),
    "functional": (Functional, lambda model, x: model(x), {}),
    "experts": (Experts, lambda model, x: model(x), {}),
    "wrapped": (wrapped, lambda model, x: model(x), {}),
    "tied head": (TiedHead, lambda model, x: model(x, scale=2), {"dtype or device": 1}),
    "attention": (lambda: nn.MultiheadAttention(16, 2), lambda model, x: model(x, x + 1, x + 2)[0], {"attention": 4}),
    "fused encoder": (encoder, lambda model, x: model(x), {"attention": 2}),
}


@pytest.mark.parametrize("kind", LAYERS)
@torch.no_grad()
def test_every_recorded_call_is_served_or_counted(empty_table, tmp_path, kind):
    make, call, fallbacks = LAYERS[kind]
    torch.manual_seed(0)
    model, x = make().eval(), torch.randn(2, 3, 16)
    forward = model.forward
    with ascmm.record(tmp_path / "plain.csv") as listed:
        expected = call(model, x)
    torch.testing.assert_close(call(ascmm.patch(model, empty_table), x), expected, atol=1e-4, rtol=1e-3)
    stats = ascmm.stats()
    assert stats.fallbacks == fallbacks and stats.default + sum(fallbacks.values()) == listed.total()
    assert not stats.default or stats.last.problem in listed
    assert list(inspect.signature(model.forward).parameters) == list(inspect.signature(forward).parameters)
    torch.testing.assert_close(call(copy.deepcopy(model), x), expected, atol=1e-4, rtol=1e-3)
    with ascmm.record(tmp_path / "patched.csv") as listed_patched:
        call(model, x)
    assert listed_patched == listed and ascmm.unpatch(model).forward == forward


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_an_encoder_that_drops_its_padding_is_counted(empty_table):
    model, x, padding = encoder().eval(), torch.randn(1, 3, 16), torch.tensor([[False, False, True]])
    expected = model(x, src_key_padding_mask=padding)
    assert torch.equal(ascmm.patch(model, empty_table)(x, src_key_padding_mask=padding), expected)
    assert ascmm.stats().fallbacks == {"attention": 4}


class OwnForward(nn.Linear):
    def __init__(self, multiply):
        super().__init__(16, 8)
        self.multiply = multiply

    def forward(self, x):
        return self.multiply(x, self.weight)


@pytest.mark.parametrize(
    ("multiply", "served", "fallbacks"),
    [(F.linear, 1, {}), (ascmm.linear, 1, {}), (lambda x, weight: x @ weight.t(), 0, {"own forward": 1})],
)
def test_a_subclass_is_served_or_counted_once(empty_table, multiply, served, fallbacks):
    ascmm.use(empty_table)
    ascmm.patch(OwnForward(multiply))(torch.ones(2, 16))
    assert (ascmm.stats().default, ascmm.stats().fallbacks) == (served, fallbacks)


def test_a_patched_subclass_compiles_whole_and_exports(empty_table):
    layer, x = ascmm.patch(OwnForward(F.linear), empty_table), torch.ones(2, 16)
    for graph in (torch.compile(layer, fullgraph=True, backend="eager"), torch.export.export(layer, (x,)).module()):
        torch.testing.assert_close(graph(x), F.linear(x, layer.weight))


def test_a_conv1d_compiles_whole(empty_table):
    compiled = torch.compile(ascmm.patch(conv1d(), empty_table), fullgraph=True, backend="aot_eager")
    compiled(torch.ones(2, 16))
    assert ascmm.stats().last.problem == Problem(2, 24, 16, "fp32", bias=True, layout="kn")


@torch.no_grad()
def test_a_patched_model_is_exported_saved_and_served(table):
    model, file = ascmm.patch(mlp(), table), io.BytesIO()
    torch.export.save(torch.export.export(model, (X,)), file)
    assert_same(torch.export.load(file).module(), mlp())
    assert ascmm.stats().exact == 2
