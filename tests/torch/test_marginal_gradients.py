"""The gradients of a layer's marginals: against autograd through an enumeration, and finite differences."""

import itertools

import pytest

import ebmdsl
from ebmdsl.runtime import blocking

torch = pytest.importorskip("torch")  # `make test-gpu` collects this file without it
CHAIN = """
size T
input  score[T] : real[3]
output y[T] : 3
param A[3, 3] = normal(1)
factor emit for t in T: -score[t, y[t]]
factor link for t in T: A[y[t-1], y[t]]
forbid jump for t in T: y[t-1] == 0 and y[t] == 2
"""
SCORED = "size T\ninput score[T] : real[3]\nparam A[3, 3] = normal(1)\n"
OTHERS = {
    "a net and a latent": SCORED
    + """output y[T] : 3
latent mood : 2
net G = dense(2) >> tanh >> dense(3)
factor emit for t in T: G(score[t])[y[t]] * (1 + mood)
factor link for t in T: A[y[t-2], y[t]]""",
    "states and a variable": SCORED
    + """output y : 3
lattice path for t in T, s in 2 from (0, 0) to (T-1, 1):
  node: A[y, s] * score[t, s]
  arc (t-1, s)
  arc (t-1, s-1): A[y, 2]""",
    "a tree": SCORED + "output y[T] : tree\nfactor f for t in T: score[t, y[t] % 3] * A[t % 3, (y[t] + 1) // 3]",
    "a chart": SCORED
    + """output y[T] : 3 = 0
lattice parse for i in T + 1, j in T + 1 where i < j to (0, T):
  start (i, i+1): score[i, 0]
  arc (i, k) & (k, j) for k in T where k > i + 1: A[0, 0]
  arc (i, i+1) & (i+1, j) for v in 3 sets y[i] = v: A[1, v] * score[j-1, v]""",
    "spans": SCORED
    + """domain Kind = {a, b}
output y[T] : spans[Kind]
param B[Kind] = normal(1)
lattice cuts for t in T + 1 from (0,) to (T,):
  arc (t-1,): score[t-1, 0]
  arc (t-n-1,) for n in 2, k in Kind emits k: (A[n, 0] + B[k]) * score[t-1, 1 + n]""",
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def layer_of(source, dtype="float64", **options):
    return ebmdsl.torch.Layer(ebmdsl.compile(source=source, dtype=dtype, **options))


def enumerated_log_marginals(links, scores, beta):
    paths = torch.tensor(list(itertools.product(range(3), repeat=scores.shape[1])))
    paths = paths[~((paths[:, :-1] == 0) & (paths[:, 1:] == 2)).any(1)]
    chosen = torch.nn.functional.one_hot(paths, 3)
    energies = links[paths[:, :-1], paths[:, 1:]].sum(1) - torch.einsum("ptk,btk->bp", chosen.double(), scores)
    return ((-beta * energies).log_softmax(1)[..., None, None] + chosen.double().log()).logsumexp(1)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 2e-4)])
@pytest.mark.parametrize("scale", [1, 4, 10])  # at 10, some of the labels have marginals below 1e-15
def test_the_logarithms_of_marginals_however_small(dtype, tolerance, scale):
    layer, tags = layer_of(CHAIN, dtype), torch.randint(3, (6, 5, 1))
    scores = (scale * torch.randn(6, 5, 3)).to(layer.A.dtype).requires_grad_()
    ours = layer.marginals(scores, beta=1.3)["y"].gather(2, tags).log()
    theirs = enumerated_log_marginals(layer.A.double(), scores.double(), 1.3).gather(2, tags)
    gradients = (torch.autograd.grad(each.sum(), [scores, layer.A]) for each in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=tolerance, atol=tolerance)


def assert_slopes(layer, scores, query):
    """The gradients of a random weighted sum of all results, along a random line for each tensor."""
    weights = {name: torch.randn_like(each) for name, each in query(scores).items()}

    def value():
        return sum((each * weights[name]).sum() for name, each in query(scores).items())

    tensors = [scores, *layer.parameters()]
    for tensor, gradient in zip(tensors, torch.autograd.grad(value(), tensors), strict=True):
        direction, ends = torch.randn_like(tensor), []
        with torch.no_grad():
            for step in (1e-5, -2e-5, 1e-5):
                tensor += step * direction
                ends.append(value())
        torch.testing.assert_close((gradient * direction).sum(), (ends[0] - ends[1]) / 2e-5, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("source", OTHERS.values(), ids=OTHERS)
@pytest.mark.parametrize("clamp", [False, True])
def test_other_structures_with_padding_in_several_blocks(source, clamp, monkeypatch):
    monkeypatch.setattr(blocking, "_BLOCK_BYTES", 300)
    layer, scores = layer_of(source, threads=2), torch.randn(4, 5, 3, dtype=torch.float64, requires_grad=True)
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, "tree" in source, 1, 1, 0], [1, 1, 0, 0, 0], [1, 1, 1, 1, 0]])
    labels = torch.tensor([0, -100, -100, -100, -100]).expand(4, 5) if "y[T]" in source else torch.tensor([0, -100] * 2)

    def marginals(scores):
        found = layer.marginals(scores, y=labels, mask=mask, clamp=clamp, beta=0.8)
        return {name: each for name, each in found.items() if name != "parse"}  # a chart's states have no gradient

    assert_slopes(layer, scores, marginals)


@pytest.mark.parametrize("name", ["states and a variable", "a chart"])
def test_generated_recurrences(name, monkeypatch):
    monkeypatch.setenv("EBMDSL_GENERATE", "always")
    layer, scores = layer_of(OTHERS[name]), torch.randn(3, 4, 3, dtype=torch.float64, requires_grad=True)
    tags = torch.zeros((3, 4) if name == "a chart" else 3, dtype=torch.int64)

    def results(scores):
        found = layer.marginals(scores) | {"loss": layer(scores, tags, loss="entropy() + expected_cost()")}
        return {name: each for name, each in found.items() if name != "parse"}

    assert_slopes(layer, scores, results)


def test_masked_labels_and_cotangents_that_are_not_finite():
    layer, scores = layer_of(CHAIN), torch.randn(2, 4, 3, dtype=torch.float64, requires_grad=True)
    masked = scores.masked_fill(torch.tensor([False, True, False]), -torch.inf)
    marginals = layer.marginals(masked)["y"]
    (slope,) = torch.autograd.grad(torch.special.entr(marginals).sum(), scores, retain_graph=True)
    assert slope.isfinite().all() and slope[..., 0].abs().min() > 0
    (slope,) = torch.autograd.grad(marginals[0, 0, 0] * torch.inf + marginals[1, 0, 0], scores)
    assert slope[0].isnan().any() and slope[1].isfinite().all()  # as a gradient scaler needs


def test_marginals_without_a_gradient_say_why():
    scores = torch.randn(1, 4, 3, dtype=torch.float64, requires_grad=True)
    ring = layer_of(CHAIN + "factor ring: A[y[0], y[T-1]]", inference="loopy", backend="numpy")
    with pytest.warns(ebmdsl.EbmWarning, match="approximate"):
        marginals = ring.marginals(scores)["y"]
    with pytest.raises(ebmdsl.PlanError, match="gradient of marginals needs exact inference.*approximate, by loopy"):
        marginals.square().sum().backward()
    mixture = layer_of(SCORED + "output y : 3\nlatent z : real\nfactor f for t in T: (z - A[y, 0] * score[t, y]) ** 2")
    assert_slopes(mixture, scores, lambda x: {"y": mixture.marginals(x)["y"]})
    with pytest.raises(ebmdsl.UsageError, match="marginals of 'z' have no gradient"):
        mixture.marginals(scores)["z"].sum().backward()
