"""The PyTorch layer: against pytorch-crf, finite differences, and the model's own queries."""

import copy
import pickle
import runpy
from unittest import mock

import numpy as np
import pytest

import ebmdsl
from ebmdsl.runtime import blocking
from ebmdsl.runtime.block import Block
from tests.support.commands import run_python
from tests.support.paths import ROOT

torch = pytest.importorskip("torch")  # `make test-gpu` collects this file without it
THEIR_NAMES = {"A": "transitions", "first": "start_transitions", "last": "end_transitions"}
NET = """
domain Tag = {O, B, I}
size T
input  x[T] : real[2]
input  gain : real
output y[T] : Tag
latent mood : 2
net G = dense(3) >> tanh >> dense(Tag)
param A[2, Tag, Tag] = normal(1)
param train = 0.5
factor emit for t in T: gain * train * G(x[t])[y[t]]
factor link for t in T: A[mood, y[t-1], y[t]]
loss nll()
regularizer 0.1 * sqnorm(G) + 0.2 * sqnorm(A)
"""
SPARSE = """
domain Tag = auto
size T
input  word[T] : text
input  score[T] : real
output y[T] : Tag
features f[t in T] = {word[t]}
sparse param W[f, Tag] = normal(1)
factor emit for t in T: score[t] * dot(f[t], W[:, y[t]])
loss nll()
"""
WORDS = {"word": [["a", "b", "a"], ["c"]], "score": [[1, 2, 3], [1]], "y": [["N", "V", "N"], ["V"]]}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def crf(labels=4, **options):
    layer = ebmdsl.torch.Layer(ebmdsl.compile(ROOT / "models/scores.ebm", consts={"labels": labels}, **options))
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    return layer


def batch(count=3, length=5, labels=4, dtype=torch.float32):
    scores = torch.randn(count, length, labels, dtype=dtype, requires_grad=True)
    return scores, torch.randint(labels, (count, length))


def gradients(loss, tensors):
    return torch.autograd.grad(loss, list(tensors))


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5, equal_nan=True)


@pytest.mark.filterwarnings("ignore:where received a uint8")
@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "token_mean"])
def test_it_gives_the_numbers_of_pytorch_crf(reduction, backend, monkeypatch):
    from torchcrf import CRF

    monkeypatch.setattr(blocking, "_BLOCK_BYTES", 64)  # several blocks on each of two threads
    monkeypatch.setattr(blocking, "_THREAD_BYTES", 128)
    layer, peer, (scores, tags) = crf(backend=backend, threads=2), CRF(4, batch_first=True), batch(9)
    layer.load_state_dict({ours: -getattr(peer, theirs) for ours, theirs in THEIR_NAMES.items()})
    mask = torch.arange(5) < torch.tensor([5, 1, 3, 2, 5, 4, 1, 5, 2])[:, None]
    ours, theirs = layer(scores, tags, mask=mask, reduction=reduction), -peer(scores, tags, mask, reduction)
    close(ours, theirs)
    upstream = torch.randn(ours.shape)
    found = gradients((ours * upstream).sum(), [scores, *layer.parameters()])
    first, *rest = gradients((theirs * upstream).sum(), [scores, *(getattr(peer, n) for n in THEIR_NAMES.values())])
    close(list(found), [first, *(-own for own in rest)])
    paths = layer.decode(scores, mask=mask)["y"]
    assert [row[kept].tolist() for row, kept in zip(paths, mask, strict=True)] == peer.decode(scores, mask)
    assert (paths[~mask] == -100).all()


def passes_gradcheck(layer, call, *inputs):
    names = [name for name, _ in layer.named_parameters()]

    def function(*tensors):
        torch.manual_seed(1)
        params = dict(zip(names, tensors, strict=False))
        return torch.func.functional_call(layer, params, (), call(*tensors[len(names) :]))

    return torch.autograd.gradcheck(function, (*layer.double().parameters(), *inputs))


@pytest.mark.parametrize(
    ("loss", "reduction"), [(None, "none"), (None, "mean"), ("gain * hinge(m=9) + train ** 2 * mee()", "none")]
)
def test_gradcheck_with_a_net_a_latent_holes_and_missing_labels(loss, reduction):
    layer = ebmdsl.torch.Layer(ebmdsl.compile(source=NET), loss, reduction)
    x, gain = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3, 2), (2,)))
    fixed = {"y": torch.tensor([[0, 7, 2], [1, -100, 1]]), "mask": torch.tensor([[1, 0, 1], [1, 1, 1]])}
    assert passes_gradcheck(layer, lambda x, gain: {"x": x, "gain": gain, **fixed}, x, gain)


def test_draws_are_new_at_each_call_and_stand_for_its_backward_pass():
    source = "input x : real[30]\noutput y : 30\nparam b[30]\nfactor f: x[y] + b[y]\nloss nll()"
    model = ebmdsl.compile(source=source, inference=ebmdsl.Inference("importance", draws=3))
    layer, y = ebmdsl.torch.Layer(model, reduction="none"), torch.tensor([4])
    x = torch.randn(1, 30, dtype=torch.float64, requires_grad=True)
    with pytest.warns(ebmdsl.EbmWarning, match="approximate"):
        assert layer(x, y) != layer(x, y)
        assert passes_gradcheck(layer, lambda x: {"x": x, "y": y}, x)


def test_real_outputs():
    source = """
        size T
        input  x[T] : real
        output y[T] : real
        param s = 2
        factor seen for t in T: (y[t] - x[t]) ** 2
        factor moves for t in T: s * (y[t] - y[t-1]) ** 2
        loss nll()
    """
    model = ebmdsl.compile(source=source, dtype="float64")
    layer, x = ebmdsl.torch.Layer(model), torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    y = torch.tensor([[0, torch.nan, 1], [1, 2, 3]])
    assert passes_gradcheck(layer, lambda x: {"x": x, "y": y, "lengths": [3, 2]}, x)
    short = [{"x": x[1, :2]}]
    close(layer.decode(x, lengths=[3, 2])["y"][1].tolist(), [*model.predict(short)[0]["y"], np.nan])
    close(layer.marginals(x, lengths=[3, 2])["y"][1, :2].detach().numpy(), model.marginals(short)[0]["y"])
    with pytest.raises(ebmdsl.UsageError, match="labels get none"):
        layer(x, x)


def test_holes_drop_steps_and_minus_100_leaves_a_label_free(any_backend):
    layer, (scores, tags) = crf(backend=any_backend), batch()
    mask = torch.tensor([[0, 1, 0, 1, 1], [0, 0, 0, 0, 0], [1, 1, 1, 1, 0]], dtype=torch.bool)
    tags[2, 1] = -100
    model, scores = layer.to_model(), scores.masked_fill(~mask[..., None], torch.nan)
    samples = [
        {"score": own[kept].detach(), "y": [None if tag < 0 else tag for tag in row[kept].tolist()]}
        for own, row, kept in zip(scores, tags, mask, strict=True)
    ]
    value, expected = model.loss_and_grad(samples, inputs=["score"])
    loss = layer(scores, tags, mask=mask)
    of_scores, of_links = gradients(loss, [scores, layer.A])
    close([loss.item(), of_scores[mask].numpy(), of_links.numpy()], [value, expected["score"], expected["A"]])
    assert not of_scores[~mask].any()
    for clamp in (False, True):
        paths, chances = (
            query(scores, y=tags, mask=mask, clamp=clamp)["y"] for query in (layer.decode, layer.marginals)
        )
        assert paths[mask].tolist() == [tag for own in model.predict(samples, clamp) for tag in own["y"]]
        close(
            chances[mask].detach().numpy(), np.concatenate([own["y"] for own in model.marginals(samples, clamp=clamp)])
        )
        assert not chances[~mask].any()


def test_several_sizes_and_indices():
    source = """
        size N, M
        input  x[N, N] : real
        input  edge[M, 2] : N
        output head[N] : N
        factor node for n in N: x[n, head[n]]
        factor pair for m in M: 2 * (head[edge[m, 0]] == head[edge[m, 1]])
        loss nll()
    """
    model = ebmdsl.compile(source=source)
    layer, x = ebmdsl.torch.Layer(model), torch.randn(2, 3, 3)
    edge, lengths = torch.tensor([[[0, 1], [9, 9]], [[0, 2], [1, 2]]]), {"N": [2, 3], "M": [1, 2]}
    samples = [
        {"x": x[0, :2, :2], "edge": [[0, 1]], "head": [1, None]},
        {"x": x[1], "edge": edge[1], "head": [2, 0, 1]},
    ]
    loss = layer(x, edge, torch.tensor([[1, -100, 9], [2, 0, 1]]), lengths=lengths)
    close(loss.item(), model.loss_and_grad(samples)[0])
    first, second = (answer["head"] for answer in model.predict(samples))
    assert layer.decode(x, edge, lengths=lengths)["head"].tolist() == [[*first, -100], second]
    close(
        layer.marginals(x, edge, lengths=lengths)["head"][0, :2, :2].detach().numpy(),
        model.marginals(samples)[0]["head"],
    )
    with pytest.raises(ebmdsl.UsageError, match="has 2 sizes; say which"):
        layer.decode(x, edge, lengths=[2, 3])
    with pytest.raises(ebmdsl.DataError, match="cannot have holes"):
        layer.decode(x, edge, mask={"N": [[1, 0, 1], [1, 1, 1]]})


def test_a_lattice_gives_pytorchs_ctc_loss():
    model = ebmdsl.compile(ROOT / "models/ctc.ebm", consts={"symbols": 4})
    layer, (logits, _) = ebmdsl.torch.Layer(model, reduction="none"), batch(length=6)
    text, frames, letters = torch.tensor([[1, 1, 2], [3, -100, -100], [-100] * 3]), [6, 4, 2], [3, 1, 0]
    theirs = torch.nn.CTCLoss(reduction="none")(logits.log_softmax(2).transpose(0, 1), text.relu(), frames, letters)
    ours, upstream = layer(logits, text, lengths=frames), torch.randn(3)
    close([ours, *gradients(ours @ upstream, [logits])], [theirs, *gradients(theirs @ upstream, [logits])])
    close(layer(logits, text.relu(), lengths={"T": frames, "text": letters}), ours)
    close(layer(logits, [[1, 1, 2], [3], []], lengths=frames), ours)
    samples = [{"logits": own[:length]} for own, length in zip(logits, frames, strict=True)]
    best, chances = layer.decode(logits, lengths=frames), layer.marginals(logits, lengths=frames)["frames"]
    for n, answer in enumerate(model.predict(samples)):
        assert best["text"][n][best["text"][n] != -100].tolist() == answer["text"]
        assert best["frames"][n, : frames[n]].tolist() == answer["frames"]
        close(chances[n, : frames[n]], logits[n, : frames[n]].softmax(1))


def test_an_optimiser_trains_it_and_its_state_travels(tmp_path):
    model = ebmdsl.compile(source=NET)
    layer, before = ebmdsl.torch.Layer(model), model.params["A"].copy()
    data = {"x": torch.randn(8, 4, 2), "gain": torch.ones(8), "y": torch.randint(3, (8, 4))}
    assert {"G.dense1.weight", "A", "train_"} < set(layer.state_dict()) and list(layer.params) == list(model.params)
    objective = layer(**data) + layer.regularizer()
    labels = np.array(model.vocabulary("Tag"))[data["y"]]
    value, expected = model.loss_and_grad(data | {"y": labels})
    close(
        [objective.item(), *(own.numpy() for own in gradients(objective, layer.params.values()))],
        [value, *expected.values()],
    )
    assert layer(data["x"], data["gain"], labels) == layer(**data)

    optimizer = torch.optim.Adam(layer.parameters(), lr=0.05)
    for _ in range(5):
        optimizer.zero_grad()
        layer(**data).backward()
        optimizer.step()
    assert layer(**data) + layer.regularizer() < value and (model.params["A"] == before).all()

    torch.save(layer.state_dict(), tmp_path / "state.pt")
    fresh = ebmdsl.torch.Layer(model)
    fresh.load_state_dict(torch.load(tmp_path / "state.pt"))
    layer.to_model().save(tmp_path / "net.safetensors")
    loaded = ebmdsl.torch.Layer(ebmdsl.load(tmp_path / "net.safetensors"))
    for other in (fresh, loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert other(**data) == layer(**data) and other.A.data_ptr() != layer.A.data_ptr()


def test_decoding_treats_latents_as_the_layers_loss_does():
    source = "input x : real[2, 2]\noutput y : 2\nlatent z : 2\nfactor f: x[y, z]\nloss nll()"
    model, x = ebmdsl.compile(source=source), torch.tensor([[[0, 9], [0.1, 0.1]]])
    summing, minimising = ebmdsl.torch.Layer(model), ebmdsl.torch.Layer(model, "perceptron()")
    for layer, best in ((summing, 1), (minimising, 0), (copy.deepcopy(minimising), 0)):
        assert layer.decode(x)["y"] == layer.nbest(x, k=2)[0]["y"][:, 0] == best
        assert layer.to_model().predict({"x": x})[0]["y"] == best
    assert summing.decode(x, latents="min")["y"] == 0 and model.latents == "sum"


def test_further_training_of_the_model_leaves_the_layer_alone():
    model = ebmdsl.compile(source=SPARSE)
    model.fit(WORDS, epochs=0)
    layer = ebmdsl.torch.Layer(model)
    before = layer(**WORDS)
    model.fit({"word": [["new", "a"]], "score": [[1, 1]], "y": [["A", "N"]]}, epochs=1)
    assert layer(**WORDS) == before == pickle.loads(pickle.dumps(layer))(**WORDS)


def test_sparse_parameters_bring_their_entries():
    model = ebmdsl.compile(source=SPARSE)
    with pytest.raises(ebmdsl.UsageError, match="0 epochs"):
        ebmdsl.torch.Layer(model)
    model.fit(WORDS, epochs=0)
    small, score = ebmdsl.torch.Layer(model), torch.rand(2, 3, dtype=torch.float64, requires_grad=True)
    model.fit(WORDS | {"y": [["V", "V", "N"], ["N"]]}, epochs=0)
    large, fixed = ebmdsl.torch.Layer(model), WORDS | {"lengths": [3, 1]}
    assert small.W.shape == (3,) and large.W.shape == (5,)
    assert passes_gradcheck(small, lambda score: fixed | {"score": score}, score)
    small.float().load_state_dict(large.state_dict())
    assert pickle.loads(pickle.dumps(small))(**fixed) == large(**fixed)
    assert (small.to_model().params["W"] == model.params["W"]).all()
    with pytest.raises(ebmdsl.UsageError, match="do not fit its shape"):
        small.load_state_dict(large.state_dict() | {"W_entries": large.W_entries + 6})
    with pytest.raises(ebmdsl.DataError, match="sample 1: T is 1 in a list, but 2"):
        small(**fixed | {"lengths": [3, 2]})


def test_dtypes_and_layouts():
    layer, (scores, tags) = crf(), batch()
    plain = layer(scores, tags)
    assert layer(scores.transpose(0, 1).contiguous().transpose(0, 1), tags.int()) == plain
    assert layer(scores.detach().numpy().astype(">f4"), tags.tolist()) == plain
    assert layer(scores.double(), tags).dtype == torch.float64
    close(copy.deepcopy(layer).double()(scores, tags), plain.double())
    half = scores.bfloat16()
    assert gradients(layer.bfloat16()(half, tags), [half])[0].dtype == torch.bfloat16
    assert layer.decode(scores[:0])["y"].shape == (0, 5) and layer(scores[:, :0], tags[:, :0]) == 0


def test_results_keep_the_dtype_of_the_tensors_where_the_model_needs_float64():
    source = "input x : real[2]\noutput y : 2\nparam b = 100000.1\nfactor f: b - x[y]\nloss nll()"
    layer, x = ebmdsl.torch.Layer(ebmdsl.compile(source=source)).float(), torch.randn(3, 2, requires_grad=True)
    y = torch.tensor([0, 1, 1])
    close(*([own, *gradients(own, [x])] for own in (layer(x, y), torch.nn.functional.cross_entropy(x, y))))
    close([layer.marginals(x)["y"], layer.nbest(x, k=1)[1][:, 0]], [x.softmax(1), layer.b - x.amax(1)])


def test_without_a_gradient_none_is_worked_out(monkeypatch):
    layer, (scores, tags) = crf(), batch()
    expected = {reduction: layer(scores, tags, reduction=reduction) for reduction in ("none", "mean")}
    monkeypatch.delattr("ebmdsl.torch.losses.Gradient")
    with torch.no_grad():
        close({reduction: layer(scores, tags, reduction=reduction) for reduction in expected}, expected)


def test_autograd_refuses_parameters_that_changed_before_the_backward_pass():
    layer = crf()
    losses = layer(*batch(), reduction="none")
    torch.nn.init.zeros_(layer.A)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        losses.sum().backward()


def test_torch_compile_runs_a_call_with_lists_between_two_graphs():
    layer, (scores, tags), graphs = crf(), batch(), []

    def loss(x):
        return layer(x.tanh(), tags.tolist(), lengths=[5, 5, 5])

    with torch.no_grad():
        compiled = torch.compile(loss, backend=lambda graph, _: graphs.append(graph) or graph)
        assert compiled(scores.detach()) == loss(scores) and "tanh" in graphs[0].code
    assert not any("ebmdsl" in graph.code for graph in graphs)


def enumerated(layer, scores):
    """All paths of one sample, and their energies."""
    paths = torch.cartesian_prod(*[torch.arange(scores.shape[1])] * len(scores)).reshape(-1, len(scores))
    links = layer.A[paths[:, :-1], paths[:, 1:]].sum(1) + layer.first[paths[:, 0]] + layer.last[paths[:, -1]]
    return paths, links - scores[torch.arange(len(scores)), paths].sum(1)


def test_scores_of_minus_infinity_are_masks(any_backend):
    layer, (raw, tags) = crf(backend=any_backend), batch(length=3)
    is_masked = (torch.rand(raw.shape) < 0.5).scatter(2, tags[..., None], False)
    scores, expected = raw.masked_fill(is_masked, -torch.inf), []
    best, chances = layer.decode(scores)["y"], layer.marginals(scores)["y"]
    for own, labels, found in zip(scores, tags, best, strict=True):
        paths, energies = enumerated(layer, own)
        expected.append(energies[(paths == labels).all(1)] + torch.logsumexp(-energies, 0))
        assert torch.equal(found, paths[energies.argmin()])
    ours, theirs, tensors = layer(scores, tags), torch.cat(expected).mean(), [raw, *layer.parameters()]
    close([ours, *torch.autograd.grad(ours, tensors, retain_graph=True)], [theirs, *gradients(theirs, tensors)])
    assert not chances[is_masked].any()
    with pytest.raises(ebmdsl.NumericError, match="gives -inf"):
        layer(-scores, tags)
    with pytest.raises(ebmdsl.DataError, match="is NaN"):
        layer(0 * scores, tags)


def test_a_masked_score_has_no_part_in_the_gradient_of_its_weight():
    layer = ebmdsl.torch.Layer(
        ebmdsl.compile(source="input x : real[3]\noutput y : 3\nparam w = 2\nfactor f: -w * x[y]")
    )
    x, y = torch.tensor([[1, -torch.inf, 3]]), torch.tensor([0])
    expected = torch.nn.functional.cross_entropy(layer.w * x[:, [0, 2]], y)
    close(gradients(layer(x, y, loss="nll()"), [layer.w]), gradients(expected, [layer.w]))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_impossible_samples_can_have_the_loss_zero(reduction, any_backend):
    layer, (raw, tags) = crf(backend=any_backend), batch(4)
    is_masked, lengths = torch.zeros(raw.shape, dtype=torch.bool), torch.tensor([5, 2, 4, 3])
    is_masked[0, 1, tags[0, 1]] = is_masked[2, 3] = True  # its label, and all labels
    scores, tensors, rest = raw.masked_fill(is_masked, -torch.inf), [raw, *layer.parameters()], [1, 3]
    with pytest.raises(ebmdsl.ImpossibleError, match="zero_infinity=True"):
        layer(scores, tags)
    theirs = torch.zeros(4).index_put(
        [torch.tensor(rest)], layer(raw[rest], tags[rest], lengths=[2, 3], reduction="none")
    )
    layer.zero_infinity, theirs = True, theirs.mean() if reduction == "mean" else theirs
    ours, upstream = layer(scores, tags, lengths=lengths, reduction=reduction), torch.randn(theirs.shape)
    close(*([own, *gradients((own * upstream).sum(), tensors)] for own in (ours, theirs)))
    nothing = layer(raw - torch.inf, tags, reduction=reduction).sum()
    assert nothing == 0 and not any(own.any() for own in gradients(nothing, tensors))
    with torch.no_grad():
        assert (layer(scores, loss="softmin(E over all)", reduction="none") == 0).tolist() == [
            False,
            False,
            True,
            False,
        ]


def test_one_native_call_sees_masks_and_each_change_of_the_parameters(generated):
    layer, reference, (raw, tags) = crf(backend="c"), crf(backend="numpy"), batch(20)
    mask, is_ruled_out = torch.rand(tags.shape) < 0.8, (torch.arange(4) == 0) & (tags != 0)[..., None]
    changes = [lambda A: A.mul_(2), lambda A: A.set_(A.T), lambda A: A.set_(A.clone() + 1), lambda A: A.neg_()]
    for change, scores in zip(changes, [raw, raw, raw.masked_fill(is_ruled_out, -torch.inf), raw], strict=True):
        with torch.no_grad():
            change(layer.A)
        reference.load_state_dict(layer.state_dict())
        with mock.patch.object(Block, "tabulate", side_effect=AssertionError("the native call declined")):
            loss, paths = layer(scores, tags, mask=mask), layer.decode(scores, mask=mask)["y"]
        expected = reference(scores, tags, mask=mask)
        close([loss, *gradients(loss, [scores, layer.A])], [expected, *gradients(expected, [scores, reference.A])])
        assert paths.equal(reference.decode(scores, mask=mask)["y"])
    layer.zero_infinity = True
    assert layer(raw - torch.inf, tags) == 0


def test_zero_infinity_is_that_of_pytorchs_ctc_loss():
    model = ebmdsl.compile(ROOT / "models/ctc.ebm", consts={"symbols": 4})
    layer, (logits, _) = ebmdsl.torch.Layer(model, reduction="sum", zero_infinity=True), batch(length=4)
    text, frames = torch.tensor([[1, 1, 2], [3, 3, 3], [2, -100, -100]]), [4, 4, 2]
    peer = torch.nn.CTCLoss(reduction="sum", zero_infinity=True)
    theirs = peer(logits.log_softmax(2).transpose(0, 1), text.relu(), frames, [3, 3, 1])
    close(*([own, *gradients(own, [logits])] for own in (layer(logits, text, lengths=frames), theirs)))
    masked, low = (logits.masked_fill(torch.arange(4) == 3, fill) for fill in (-torch.inf, -1e4))
    close(*([own, *gradients(own, [logits])] for own in (layer(masked, text), layer(low, text))))


def test_nbest_and_draws_against_enumeration(backend, monkeypatch):
    monkeypatch.setattr(blocking, "_BLOCK_BYTES", 64)
    layer, (scores, _) = crf(2, backend=backend).requires_grad_(False), batch(3, 3, 2)
    mask = torch.tensor([[1, 1, 1], [0, 1, 0], [1, 0, 1]], dtype=torch.bool)
    (best, energies), (draws, drawn) = (
        layer.nbest(scores, k=5, mask=mask),
        layer.sample(scores, n=2000, mask=mask, beta=0.5),
    )
    assert best["y"].shape == (3, 5, 3) and draws["y"].shape == (3, 2000, 3) and energies.dtype == torch.float32
    for n, kept in enumerate(mask):
        paths, expected = enumerated(layer, scores[n, kept].detach())
        order = expected.argsort()[:5]
        assert torch.equal(best["y"][n, : len(order), kept], paths[order])
        close(energies[n].tolist(), [*expected[order].tolist(), *[np.inf] * (5 - len(order))])
        assert all((own == -100).all() for own in (best["y"][n, len(order) :], draws["y"][n, :, ~kept]))
        hits = (draws["y"][n][:, None, kept] == paths).all(2).float()
        assert (hits.mean(0) - (-0.5 * expected).softmax(0)).abs().max() < 0.04
        close(drawn[n], hits @ expected)


def test_draws_follow_pytorchs_seed_and_say_when_they_are_approximate():
    layer, (scores, tags) = crf(), batch()
    torch.manual_seed(1)
    first, second = (layer.sample(scores, n=9)[0]["y"] for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(first, layer.sample(scores, n=9)[0]["y"]) and not torch.equal(first, second)
    assert torch.equal(layer.sample(scores, tags, clamp=True)[0]["y"][:, 0], tags)
    with pytest.warns(ebmdsl.EbmWarning, match="the draws are approximate") as seen:
        crf(inference="gibbs").sample(scores)
    assert seen[0].filename == __file__


def test_nbest_of_a_lattice():
    model = ebmdsl.compile(ROOT / "models/ctc.ebm", consts={"symbols": 3})
    (logits, _), frames = batch(2, 4, 3), [4, 1]
    found, energies = ebmdsl.torch.Layer(model).nbest(logits, k=4, lengths=frames)
    for n, answers in enumerate(model.nbest([{"logits": own[:t]} for own, t in zip(logits, frames, strict=True)], 4)):
        lacking = 4 - len(answers)
        assert [row[row != -100].tolist() for row in found["text"][n]] == [a["text"] for a in answers] + [[]] * lacking
        close(energies[n].tolist(), [own.energy for own in answers] + [np.inf] * lacking)


def test_faults_are_named():
    layer, (x, y) = crf(), batch()
    faults = {
        "input 'score' is not given": lambda: layer(y=y),
        "needs labels": lambda: layer(x),
        "name any mask=": lambda: layer(x, y, y > 0),
        "got a tensor of bools": lambda: layer(x, y > 0),
        "takes score, but got 2 values": lambda: layer.decode(x, y > 0),
        "give labels with clamp=True": lambda: layer.marginals(x, y),
        "given twice": lambda: layer(x, y, score=x),
        "did you mean 'score'": lambda: layer(scores=x, y=y),
        "unknown reduction": lambda: layer(x, y, reduction="max"),
        "unknown name 'nl'": lambda: layer(x, y, loss="nl()"),
        r"shape \[3, 5, 3\], but needs \[batch, T = 5, 4\]": lambda: layer(x[..., :3], y),
        r"shape \[3, 4\], but needs \[batch, T = 5\]": lambda: layer(x, y[:, :4]),
        r"shape \[3\], but needs \[batch, T\]": lambda: layer(x, y[:, 0]),
        "score has 3, y has 2": lambda: layer(x, y[:2]),
        "single value": lambda: layer(x, y[0, 0]),
        "sample 0: output 'y' holds -1.*0 to 3, or -100": lambda: layer(x, 0 * y - 1),
        "takes whole numbers": lambda: layer(x, y.float()),
        r"sample 0: input score\[0, 0\] is NaN": lambda: layer(x * torch.nan, y),
        "the mask has shape": lambda: layer(x, y, mask=y[:, :2] > 0),
        "a mask holds 1 or True": lambda: layer(x, y, mask=y + 2),
        "not both": lambda: layer(x, y, mask=y > 0, lengths=[1, 1, 1]),
        "a length is 6": lambda: layer(x, y, lengths=[1, 6, 1]),
        "whole number, 0 or more": lambda: layer(x, y, lengths=[1, -1, 1]),
        "unknown size 'U'": lambda: layer(x, y, lengths={"U": [1, 1, 1]}),
        "list of tensors": lambda: layer(list(x), y),
        "not PackedSequence": lambda: layer(torch.nn.utils.rnn.pack_sequence(list(x)), y),
        "no samples": lambda: layer(x[:0], y[:0]),
        "no second derivatives": lambda: torch.autograd.grad(layer(x, y), x, create_graph=True)[0].sum().backward(),
        "takes a model": lambda: ebmdsl.torch.Layer("scores.ebm"),
    }
    for message, call in faults.items():
        with pytest.raises(ebmdsl.EbmError, match=message):
            call()


def test_a_retained_graph_gives_new_gradients_and_none_has_a_derivative():
    layer, (x, y) = crf(), batch()
    loss, tensors = layer(x, y), [*layer.parameters(), x]
    first = torch.autograd.grad(loss, tensors, retain_graph=True)
    expected = [gradient.clone() for gradient in first]
    for gradient in first:
        gradient.zero_()
    for gradient in torch.autograd.grad(loss, tensors, create_graph=True):
        with pytest.raises(ebmdsl.EbmError, match="no second derivatives"):
            gradient.sum().backward(retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, tensors), expected)
    torch.testing.assert_close(torch.autograd.grad(2 * layer(x, y), tensors), [2 * each for each in expected])


def test_the_libraries_load_on_first_use_and_a_missing_one_has_a_remedy(tmp_path):
    program = """if True:
        import sys, ebmdsl
        ebmdsl.Model
        for name in "torch", "sklearn":
            assert name not in sys.modules
            sys.modules[name] = None
            try:
                getattr(ebmdsl, name)
            except ebmdsl.BackendError as error:
                print(isinstance(error, ImportError), str(error).split("run: ")[1])
    """
    lines = run_python("-c", program, cwd=tmp_path).stdout.splitlines()
    assert lines == ['True pip install ".[torch]"', 'True pip install ".[sklearn]"']


def test_the_example_trains_a_bilstm(tmp_path, capsys):
    example = runpy.run_path(str(ROOT / "examples/bilstm_crf.py"))
    example["main"](["--epochs", "2"])
    assert float(capsys.readouterr().out.split("accuracy ")[-1].split(",")[0]) > 0.95
    (tmp_path / "train.txt").write_text("-DOCSTART- O\n\n" + "a DT B-NP\ncat NN I-NP\n\nsat VB O\n\n" * 5)
    example["main"](["--epochs", "1", "--train", str(tmp_path / "train.txt"), "--loss", "softmax_margin()"])
    assert capsys.readouterr().out.startswith("epoch 1: loss")
