"""The PyTorch layer under tracers, compilers and transforms, against a chain written with PyTorch's own operations."""

import io

import pytest

import ebmdsl
from tests.support.commands import run_python
from tests.support.paths import MODELS

torch = pytest.importorskip("torch")  # `make test-gpu` collects this file without it
from torch import func  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

# PyTorch has deprecated TorchScript, which its own forward mode still uses.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.*deprecated")
CHAIN = """
size T
input  score[T] : real[3]
output y[T] : 3
param A[3, 3] = normal(1)
factor emit for t in T: -score[t, y[t]]
factor link for t in T: A[y[t-1], y[t]]
loss nll()
regularizer 0.1 * sqnorm(A)
"""


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5, equal_nan=True)


def batch(count=3, length=4):
    lengths = torch.randint(1, length + 1, (count, 1))
    return torch.randn(count, length, 3), torch.randint(3, (count, length)), torch.arange(length) < lengths


def plain_losses(links, scores, tags, mask):
    emitted = scores.gather(2, tags[..., None])[..., 0]
    energy = (links[tags[:, :-1], tags[:, 1:]] * mask[:, 1:]).sum(1) - (emitted * mask).sum(1)
    alpha = scores[:, 0]
    for t in range(1, scores.shape[1]):
        alpha = torch.where(mask[:, t, None], (alpha[..., None] - links).logsumexp(1) + scores[:, t], alpha)
    return energy + alpha.logsumexp(1)


class Tagger(torch.nn.Module):
    def __init__(self, reduction="mean"):
        super().__init__()
        self.crf = ebmdsl.torch.Layer(ebmdsl.compile(source=CHAIN), reduction=reduction)

    def forward(self, scores, tags, mask):
        return self.crf(2 * scores, tags, mask=mask) + self.crf.regularizer()

    def plain(self, links, scores, tags, mask):
        losses = plain_losses(links, 2 * scores, tags, mask)
        return (losses if self.crf.reduction == "none" else losses.mean()) + (0.1 * links.square()).sum()


class Queries(Tagger):
    def forward(self, scores, tags, mask):
        crf = self.crf
        best, energies = crf.nbest(scores, k=2, mask=mask)
        draws = crf.sample(scores, tags, n=2, mask=mask, clamp=True)[0]
        return (
            crf.decode(scores, mask=mask)["y"],
            crf.marginals(scores, mask=mask)["y"],
            best["y"],
            energies,
            draws["y"],
        )


def reloaded(save, load, graph):
    save(graph, buffer := io.BytesIO())
    buffer.seek(0)
    return load(buffer)


def exported(module, example):
    count, length = torch.export.Dim("count"), torch.export.Dim("length")
    program = torch.export.export(module, example, dynamic_shapes=[{0: count, 1: length}] * 3)
    return reloaded(torch.export.save, torch.export.load, program).module()


def compiled(module, example):
    torch.compiler.reset()
    graph = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    graph(*example)
    return graph


TRACERS = {
    "jit": lambda module, example: reloaded(torch.jit.save, torch.jit.load, torch.jit.trace(module, example)),
    "export": exported,
    "compile": compiled,
    "make_fx": lambda module, example: make_fx(module)(*example),
}


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("tracer", ["jit", "export", "compile"])
def test_a_recorded_loss_serves_other_batches_and_trains(tracer, reduction):
    module, example, (scores, *rest) = Tagger(reduction), batch(), batch(5, 6)
    example[0].requires_grad_(tracer == "compile")
    graph = TRACERS[tracer](module, example)
    (links,), scores = graph.parameters(), scores.requires_grad_()
    with torch.no_grad():
        links.normal_()
    results = graph(scores, *rest), module.plain(links, scores, *rest)
    close(*([own, *torch.autograd.grad(own.square().sum(), [scores, links])] for own in results))


@pytest.mark.parametrize("tracer", TRACERS)
def test_recorded_queries_are_no_constants(tracer):
    module, other = Queries(), batch(5, 6)
    graph = TRACERS[tracer](module, batch())
    close(graph(*other), module(*other))
    with torch.inference_mode():
        close(graph(*other), module(*other))


def test_results_whose_shapes_depend_on_the_values():
    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.ctc = ebmdsl.torch.Layer(ebmdsl.compile(MODELS / "ctc.ebm", consts={"symbols": 3}))

        def forward(self, logits, lengths):
            queries = self.ctc.decode, self.ctc.marginals
            return [query(logits, lengths=lengths) for query in queries], self.ctc.nbest(logits, k=2, lengths=lengths)

    module, other = Decoder(), (torch.randn(2, 5, 3), torch.tensor([5, 3]))
    program = torch.export.export(module, (torch.zeros(2, 5, 3), torch.tensor([1, 2])))
    close(program.module()(*other), module(*other))
    together = func.vmap(lambda logits: module.ctc.decode(logits[None])["text"][0])(other[0])
    close(together, module.ctc.decode(other[0])["text"])


def test_a_saved_graph_runs_in_another_process(tmp_path):
    module, other = Tagger(), batch(5, 6)
    torch.jit.save(torch.jit.trace(module, batch()), tmp_path / "graph.pt")
    torch.save(other, tmp_path / "batch.pt")
    program = "import torch, ebmdsl.torch; print(torch.jit.load('graph.pt')(*torch.load('batch.pt')).item())"
    assert float(run_python("-c", program, cwd=tmp_path).stdout) == pytest.approx(module(*other).item())


@pytest.mark.parametrize("tracer", ["jit", "compile"])
def test_a_recorded_graph_makes_new_draws(tracer):
    class Drawer(Tagger):
        def forward(self, scores, tags, mask):
            return torch.stack([self.crf.sample(scores, n=20)[0]["y"] for _ in range(2)])

    example = batch()
    graph = (
        compiled(Drawer(), example) if tracer == "compile" else torch.jit.trace(Drawer(), example, check_trace=False)
    )
    assert len({str(own.tolist()) for _ in range(2) for own in graph(*example)}) == 4


def test_what_cannot_be_recorded_is_refused():
    layer, (scores, _, _) = Tagger().crf.requires_grad_(False), batch()
    with pytest.raises(ebmdsl.UsageError, match="only if its values, mask and lengths are all tensors"):
        torch.jit.trace(lambda x: layer.decode(x, lengths=[x.shape[1]] * 3)["y"], (scores,))
    model = ebmdsl.compile(source=CHAIN.replace("param A", "sparse param A"))
    model.fit([{"score": scores[0], "y": [0, 1, 0, 1]}], epochs=0)
    sparse = ebmdsl.torch.Layer(model)
    with pytest.raises(ebmdsl.UsageError, match="other entries"):
        func.functional_call(sparse, {"A_entries": sparse.A_entries + 1}, batch()[:2])


def tangent(function, primals, tangents):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(*map(forward_ad.make_dual, primals, tangents))).tangent


def summed(function):
    return lambda *primals: function(*primals).square().sum()


def doubled(primal):
    return torch.stack([primal, -primal])


FIRST_ORDER = {
    "forward_ad": lambda f, links, scores: tangent(f, (links, scores), (links.cos(), scores.sin())),
    "jvp": lambda f, links, scores: func.jvp(lambda x: f(links, x), (scores,), (scores.sin(),)),
    "grad": lambda f, *primals: func.grad(summed(f), (0, 1))(*primals),
    "jacrev": lambda f, *primals: func.jacrev(f, (0, 1))(*primals),
    "jacfwd": lambda f, links, scores: func.jacfwd(f)(links, scores),
    "vmap": lambda f, links, scores: func.vmap(f, (0, 3))(doubled(links), doubled(scores).movedim(0, 3)),
    "vmap of grad": lambda f, links, scores: func.vmap(func.grad(summed(f)), (None, 0))(links, doubled(scores)),
    "grad of vmap": lambda f, links, scores: func.grad(summed(func.vmap(f, (None, 0))))(links, doubled(scores)),
}


def as_function(module, rest):
    return lambda links, scores: func.functional_call(module, {"crf.A": links}, (scores, *rest))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("is_exported", [False, True])
def test_first_derivatives_and_vmap(is_exported, reduction):
    module, (scores, *rest) = Tagger(reduction), batch()
    ours = as_function(torch.export.export(module, batch()).module() if is_exported else module, rest)
    links = torch.randn(3, 3)
    for transform in FIRST_ORDER.values():
        close(transform(ours, links, scores), transform(lambda *both: module.plain(*both, *rest), links, scores))


def test_compiled_gradients_for_each_sample():
    module, samples = Tagger(), [own[:, None] for own in batch()]

    def of_each(function):
        return func.vmap(func.grad(function), (None, 0, 0, 0))

    ours = of_each(lambda links, *sample: func.functional_call(module, {"crf.A": links}, sample))
    links, graph = torch.randn(3, 3), torch.compile(ours, backend="aot_eager", fullgraph=True)
    close([ours(links, *samples), graph(links, *samples)], [of_each(module.plain)(links, *samples)] * 2)


@pytest.mark.parametrize("name", ["forward_ad", "jvp"])
def test_compiled_forward_mode(name):
    module, (scores, *rest), links = Tagger().requires_grad_(False), batch(), torch.randn(3, 3)
    graph = torch.compile(lambda *both: FIRST_ORDER[name](as_function(module, rest), *both), backend="aot_eager")
    close(graph(links, scores), FIRST_ORDER[name](lambda *both: module.plain(*both, *rest), links, scores))


def test_transforms_that_cannot_pass_are_refused():
    module, (scores, *rest) = Tagger("none"), batch()
    with pytest.raises(ebmdsl.UsageError, match="functionalize"):
        func.functionalize(module)(scores, *rest)
    with pytest.raises(ebmdsl.UsageError, match="use torch.func.jacrev"):
        torch.autograd.functional.jacobian(lambda x: module(x, *rest), scores, vectorize=True)


def gradient(function, primal, **options):
    primal = primal.requires_grad_() if primal.is_leaf else primal
    return torch.autograd.grad(function(primal), primal, **options)[0]


SECOND_ORDER = {
    "double backward": lambda f, x: gradient(lambda x: gradient(f, x, create_graph=True).square().sum() + x.sum(), x),
    "forward over reverse": lambda f, x: tangent(lambda x: gradient(f, x), [x], [x.sin()]),
    "hessian": lambda f, x: func.hessian(f)(x),
    "reverse over reverse": lambda f, x: func.jacrev(func.jacrev(f))(x),
    "reverse over forward": lambda f, x: func.jacrev(func.jacfwd(f))(x),
    "forward over forward": lambda f, x: func.jacfwd(func.jacfwd(f))(x),
}


@pytest.mark.parametrize("name", SECOND_ORDER)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_second_derivatives_are_refused(name, reduction):
    module, (scores, *rest) = Tagger(reduction), batch(2, 2)
    with pytest.raises(ebmdsl.UsageError, match="no second derivatives"):
        SECOND_ORDER[name](lambda x: module(x, *rest).sum(), scores)


def test_a_gradient_with_a_graph_serves_as_a_constant():
    module, (scores, *rest) = Tagger(), batch()
    expected = gradient(lambda x: module.plain(module.crf.A, x, *rest), scores)
    close(gradient(lambda x: module(x, *rest), scores, create_graph=True), expected)


def test_labels_pass_through_transforms_and_energies_refuse_them():
    layer, (scores, _, _) = Tagger().crf, batch()
    best = layer.decode(scores)["y"]
    value, slope = func.jvp(lambda x: x.gather(2, layer.decode(x)["y"][..., None]), (scores,), (2 * scores,))
    close([value, slope], [scores.gather(2, best[..., None]), 2 * value])
    for transform in (func.jacfwd, func.jacrev):
        with pytest.raises(ebmdsl.UsageError, match="nbest have no derivatives"):
            transform(lambda x: layer.nbest(x, k=1)[1])(scores)
    with pytest.raises(ebmdsl.UsageError, match="nbest have no derivatives"):
        tangent(lambda x: layer.nbest(x, k=1)[1], [scores], [scores.sin()])


def plain_marginals(links, scores, mask):
    def log_partition(scores):
        tags = torch.zeros(mask.shape, dtype=torch.int64)
        return (plain_losses(links, scores, tags, mask) + (scores[..., 0] * mask).sum(1)).sum()

    return func.grad(log_partition)(scores)


class Marginals(Tagger):
    def forward(self, scores, tags, mask):
        return self.crf.marginals(scores, mask=mask)["y"]


@pytest.mark.parametrize("tracer", ["jit", "export", "compile"])
def test_recorded_marginals_serve_other_batches_and_train(tracer):
    module, example, (scores, tags, mask) = Marginals(), batch(), batch(5, 6)
    example[0].requires_grad_(tracer == "compile")
    graph = TRACERS[tracer](module, example)
    (links,), scores = graph.parameters(), scores.requires_grad_()
    results = graph(scores, tags, mask), plain_marginals(links, scores, mask)
    close(*([own, *torch.autograd.grad(own.square().sum(), [scores, links])] for own in results))


@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd])
def test_the_jacobian_of_marginals(transform):
    module, (scores, tags, mask) = Marginals(), batch(2, 2)

    def ours(links, scores):
        return func.functional_call(module, {"crf.A": links}, (scores, tags, mask))

    arguments = module.crf.A.detach(), scores
    close(transform(ours, (0, 1))(*arguments), transform(plain_marginals, (0, 1))(*arguments, mask))


def test_marginals_have_gradients_under_vmap_and_no_second_derivatives():
    layer, (scores, _, mask) = Tagger().crf, batch()
    ours = func.vmap(func.grad(lambda x: layer.marginals(x[None])["y"].square().sum()))(scores)
    close(ours, func.grad(lambda x: plain_marginals(layer.A, x, mask | True).square().sum())(scores))
    with pytest.raises(ebmdsl.UsageError, match="no second derivatives"):
        func.jacrev(func.grad(lambda x: layer.marginals(x)["y"].square().sum()))(scores[:1, :1])


def test_a_compiled_gradient_needs_frozen_parameters_and_says_so():
    module, (scores, *rest) = Tagger(), batch()
    slope = func.grad(lambda x: module(x, *rest))
    with pytest.raises(Exception, match=r"call requires_grad_\(False\)"):  # the compiler wraps the UsageError
        torch.compile(slope, backend="aot_eager")(scores)
    torch.compiler.reset()
    module.requires_grad_(False)
    close(torch.compile(slope, backend="aot_eager")(scores), slope(scores))


def test_a_warning_in_a_recorded_graph_points_at_its_caller():
    source = "input s[4] : real[2]\noutput y[4] : 2\n"
    source += "factor f for t in 4: s[t, y[t]] + (y[t] == y[(t + 1) % 4])\nloss nll()"
    layer = ebmdsl.torch.Layer(ebmdsl.compile(source=source, inference="loopy", backend="numpy"))
    with pytest.warns(ebmdsl.EbmWarning) as seen:
        torch.compile(layer, backend="aot_eager")(torch.randn(1, 4, 2), torch.tensor([[0, 1, 1, 0]]))
    assert {own.filename for own in seen if own.category is ebmdsl.EbmWarning} == {__file__}
