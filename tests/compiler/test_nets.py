"""Nets, against the same layers written out in NumPy, and their gradients against finite differences."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.backends import ops
from ebmdsl.learn.stochastic import Descent


def randomised(source, backend="c", seed=0):
    model = ebmdsl.compile(source=source + "loss nll()", backend=backend, dtype="float64")
    random = np.random.default_rng(seed)
    values = {name: random.normal(0, 0.5, model.params[name].shape) for name in model.params}
    for name, value in values.items():
        model.params[name] = value
    return model, values


def dense(values, name, x):
    weight = values[f"{name}.weight"]
    return weight.reshape(len(weight), -1) @ np.ravel(x) + values[f"{name}.bias"]


def convolve(values, name, image, stride=1, pads=True):
    weight = values[f"{name}.weight"]
    sizes = weight.shape[1:-1]
    image = np.pad(image, [((size - 1) // 2, size // 2) if pads else (0, 0) for size in sizes] + [(0, 0)])
    return (
        slide(image, sizes, stride, lambda part: weight.reshape(len(weight), -1) @ part.ravel())
        + values[f"{name}.bias"]
    )


def slide(image, sizes, stride, function):
    counts = [max((length - size) // stride + 1, 0) for length, size in zip(image.shape, sizes, strict=False)]
    rows = [
        function(image[tuple(slice(stride * i, stride * i + size) for i, size in zip(at, sizes, strict=True))])
        for at in np.ndindex(*counts)
    ]
    return np.reshape(rows, (*counts, len(function(np.zeros((*sizes, image.shape[-1]))))))


def pool(image, rank, size, stride, reduce):
    return slide(image, [size] * rank, stride, lambda part: reduce(part, tuple(range(rank))))


def assert_gradients(model, data):
    assert max(model.check_gradients(data).values()) < 1e-5


def test_a_convolutional_classifier(any_backend):
    source = """
    domain Digit = 3
    input x : real[7, 6]
    output y : Digit
    net G = conv2d(4, 3) >> relu >> pool(2) >> conv2d(2, (2, 3), padding = "valid") >> tanh >> dense(Digit)
    factor score: G(x / 2)[y]
    regularizer 0.1 * sqnorm(G) + sum(G.dense1.bias)
    """
    model, values = randomised(source, any_backend)
    x = np.random.default_rng(1).normal(size=(2, 7, 6))
    data = {"x": x, "y": [2, 0]}
    for image, label, found in zip(x, data["y"], model.energy(data), strict=True):
        hidden = pool(np.maximum(convolve(values, "G.conv1", image[..., None] / 2), 0), 2, 2, 2, np.max)
        assert found == pytest.approx(
            dense(values, "G.dense1", np.tanh(convolve(values, "G.conv2", hidden, pads=False)))[label]
        )
    penalty = 0.1 * sum((own**2).sum() for name, own in values.items() if name.endswith("weight"))
    loss = np.mean(model.energy(data) - model.free_energy(data))
    value, gradients = model.loss_and_grad(data)
    assert value == pytest.approx(loss + penalty + values["G.dense1.bias"].sum())
    reference = randomised(source)[0]
    assert_gradients(reference, data)
    for name, expected in reference.loss_and_grad(data)[1].items():
        assert_allclose(gradients[name], expected, atol=1e-10)


@given(
    st.sampled_from([1, 2]),
    st.booleans(),
    st.tuples(st.integers(1, 4), st.integers(1, 3), st.booleans()),
    st.tuples(st.integers(1, 2), st.integers(1, 2), st.sampled_from(["pool", "mean_pool"])),
)
@settings(max_examples=30)
def test_windows_of_any_shape_on_fixed_and_ragged_images(rank, is_ragged, convolution, pooling):
    (width, stride, pads), (size, step, kind) = convolution, pooling
    shape = (9, 8)[:rank]
    axes = ", ".join(["H", "W"][:rank] if is_ragged else map(str, shape))
    source = f"""
    size {", ".join(["H", "W"][:rank]) if is_ragged else "U"}
    input x[{axes}] : real[2]
    output y : 2
    net G = conv{rank}d(3, {width}, {stride}, "{"same" if pads else "valid"}") >> tanh >> {kind}({size}, {step})
      >> conv{rank}d(2, 2)
    factor all: sum(sin(G(x)[{":, " * rank}y]))
    """
    model, values = randomised(source)
    random = np.random.default_rng(0)
    shapes = [shape, *([(5, 7)[:rank], (1, 1)[:rank]] if is_ragged else [shape])]
    data = [{"x": random.normal(size=(*own, 2)), "y": 1, "U": 0} for own in shapes]
    for sample, found in zip(data, model.energy(data), strict=True):
        hidden = np.tanh(convolve(values, "G.conv1", sample["x"], stride, pads))
        hidden = pool(hidden, rank, size, step, np.max if kind == "pool" else np.mean)
        assert found == pytest.approx(np.sin(convolve(values, "G.conv2", hidden)[..., 1]).sum())
    assert_gradients(model, data)


def test_calls_share_weights_and_nets_nest():
    source = """
    input a : real[3]
    input b : real[3]
    output same : 2
    fn block(n) = dense(n) >> tanh
    net G = block(3) >> block(3)
    net H = G >> (G >> dense(1, bias = 0))
    factor near: same * l1norm(G(a) - G(b)) + H(a * same)[0] + sum(G(G(b * same)))
    """
    model, values = randomised(source)
    assert list(values) == ["G.dense1.weight", "G.dense1.bias", "G.dense2.weight", "G.dense2.bias", "H.dense1.weight"]
    a, b = np.random.default_rng(0).normal(size=(2, 3))

    def net(x):
        return np.tanh(dense(values, "G.dense2", np.tanh(dense(values, "G.dense1", x))))

    data = [{"a": a, "b": b, "same": 1}]
    expected = np.abs(net(a) - net(b)).sum() + values["H.dense1.weight"][0] @ net(net(a)) + net(net(b)).sum()
    assert model.energy(data)[0] == pytest.approx(expected)
    assert_gradients(model, data)


def test_embeddings_of_inputs_and_outputs():
    source = """
    domain Word = {a, b, c, d}
    input before[2] : Word
    input place : int
    output word : Word
    net V = embedding(3)
    net P = embedding(2, count = 5)
    net G = dense(4) >> tanh >> dense(1)
    factor fit: G(concat(V(before[0]), V(before)[1], V(word), P(place)))[0]
    """
    model, values = randomised(source)
    table, data = values["V.embedding1.weight"], [{"before": ["d", "a"], "place": 4, "word": "c"}]
    joined = np.concatenate([table[3], table[0], table[2], values["P.embedding1.weight"][4]])
    assert model.energy(data) == pytest.approx(dense(values, "G.dense2", np.tanh(dense(values, "G.dense1", joined))))
    assert_gradients(model, data)
    with pytest.raises(ebmdsl.DataError, match="sample 0.*the number given to an embedding is 5"):
        model.energy([data[0] | {"place": 5}])


def test_a_net_sees_each_row_once_whatever_reads_it(monkeypatch):
    source = """
    domain Tag = 4
    size T
    input x[T] : real[5]
    output y[T] : Tag
    latent z : T
    net G = dense(7) >> tanh >> dense(Tag)
    factor emit for t in T: G(x[t] / 2)[y[t]]
    factor link for t in T: G(x[t-1] / 2)[y[t-1]] * G(x[t] / 2)[y[t]]
    factor focus: G(x[z] / 2)[0]
    """
    model, values = randomised(source)
    x, labels, shapes, contract = np.random.default_rng(0).normal(size=(6, 5)), [0, 3, 1, 1, 2, 0], [], ops.contract
    monkeypatch.setattr(ops, "contract", lambda *a: shapes.append((result := contract(*a)).shape) or result)
    found = model.energy([{"x": x, "y": labels}])
    assert [sorted(shape) for shape in shapes] == [[6, 7], [4, 6]]
    scores = np.array([dense(values, "G.dense2", np.tanh(dense(values, "G.dense1", row / 2))) for row in x])
    chosen = scores[np.arange(6), labels]
    assert found[0] == pytest.approx(chosen.sum() + chosen[1:] @ chosen[:-1] + scores[:, 0].min())


def test_a_net_on_a_window_that_a_latent_picks():
    source = """
    input x : real[5, 6]
    output y : 2
    latent i : 3
    net G = conv2d(2, 2) >> tanh >> dense(1)
    factor face: y * G(x[i : i + 3, 1:])[0]
    """
    model, values = randomised(source)
    x = np.random.default_rng(0).normal(size=(5, 6))
    scores = [dense(values, "G.dense1", np.tanh(convolve(values, "G.conv1", x[i : i + 3, 1:, None]))) for i in range(3)]
    assert model.energy([{"x": x, "y": 1}])[0] == pytest.approx(np.min(scores))
    assert_gradients(model, [{"x": x, "y": 1}])


def test_a_net_on_sparse_features_and_an_auto_domain_learns_and_is_saved(tmp_path):
    source = """
    domain Tag = auto
    size T
    input word[T] : text
    output tag[T] : Tag
    features f[t in T] = {word[t]}
    net G = dense(16) >> relu >> conv1d(8, 3) >> tanh >> dense(Tag)
    factor emit for t in T: G(f)[t, tag[t]]
    loss nll()
    """
    words = np.random.default_rng(0).choice(["a", "b"], (40, 5)).tolist()
    data = [
        {"word": row, "tag": ["same" if p == q else "new" for p, q in zip(["", *row], row, strict=False)]}
        for row in words
    ]
    model = ebmdsl.compile(source=source)
    frozen = model.params["G.conv1.weight"].copy()
    assert model.fit(data, epochs=40, freeze="G.conv1", learning_rate=0.05)[-1]["optimizer"] == "adam"
    assert (model.params["G.conv1.weight"] == frozen).all()
    model.save(tmp_path / "m.safetensors")
    assert ebmdsl.load(tmp_path / "m.safetensors").evaluate(data)["accuracy"] > 0.9


def test_starting_values_keep_a_deep_net_in_scale():
    layers = " >> ".join(["dense(64) >> relu"] * 12)
    model = ebmdsl.compile(
        source=f"input x : real[64]\noutput y : 1\nnet G = {layers}\nfactor f: sqnorm(G(x)) / 64 + y"
    )
    assert 0.1 < model.energy({"x": np.random.default_rng(0).normal(size=(50, 64))}).mean() < 10


@pytest.mark.parametrize("activation", ["tanh", "abs"])
@pytest.mark.parametrize("kind", ["pool", "mean_pool"])
def test_a_pool_goes_first_only_where_that_changes_nothing(activation, kind):
    source = f"""
    input x : real[6, 2]
    output y : 1
    net G = conv1d(4, 3) >> {activation} >> {kind}(2)
    net H = conv1d(4, 3) >> {activation} >> {kind}((2, 2))
    factor f: sum(sin(G(x))) + sum(sin(H(x))) + y
    """
    (model, values), x = randomised(source), np.random.default_rng(0).normal(size=(6, 2))
    g, h = (getattr(np, activation)(convolve(values, f"{net}.conv1", x)) for net in "GH")
    reduce = np.max if kind == "pool" else np.mean
    expected = np.sin(pool(g, 1, 2, 2, reduce)).sum() + np.sin(pool(h[..., None], 2, 2, 2, reduce)).sum()
    assert model.energy([{"x": x}])[0] == pytest.approx(expected)


SMALL = "input x : real[2]\noutput y : 2\nnet G = dense(8) >> tanh >> dense(2)\nfactor f: G(x)[y]\nloss nll()\n"


def crossed():
    x = np.random.default_rng(0).normal(size=(200, 2))
    return {"x": x, "y": (x[:, 0] * x[:, 1] > 0).astype(int)}


def test_plain_decay_takes_the_steps_that_the_regularizer_would():
    """The second regularizer is the first, but for a term too small to matter that is no square."""
    runs = []
    for extra in ("", " + 1e-12 * sum(G.dense1.bias)"):
        model = ebmdsl.compile(source=f"{SMALL}regularizer 0.01 * sqnorm(G){extra}", dtype="float64")
        history = model.fit(crossed(), epochs=4, learning_rate=0.02, freeze="G.dense2.bias")
        assert history[-1]["objective"] == pytest.approx(model.loss_and_grad(crossed())[0])
        runs.append([*(record["objective"] for record in history), *model.params["G.dense1.weight"].ravel()])
    assert_allclose(*runs, atol=1e-6)


def test_the_trial_lowers_a_nets_rate_where_it_must_and_never_raises_it(monkeypatch):
    rates, find_rate = [], Descent.find_rate
    monkeypatch.setattr(Descent, "find_rate", lambda *given: rates.append(find_rate(*given)) or rates[-1])
    for source in (SMALL, SMALL.replace("G(x)[y]", "G(x)[y] + 1e3 * b[y]") + "param b[2]"):
        ebmdsl.compile(source=source).fit(crossed(), callback=lambda record: True)
    assert rates[0] == 0.005 and rates[1] < 0.005


def test_a_minibatch_in_joined_blocks_takes_the_same_steps(monkeypatch):
    found = []
    for block_bytes, threads in ((1 << 21, 1), (1 << 8, 1), (1 << 8, 2)):
        monkeypatch.setattr("ebmdsl.runtime.blocking._BLOCK_BYTES", block_bytes)
        model = ebmdsl.compile(source=SMALL, dtype="float64", threads=threads)
        model.fit(crossed(), epochs=1, batch_size=50, learning_rate=0.01)
        found.append(model.params["G.dense1.weight"])
    assert_allclose(found[1:], [found[0]] * 2)


def test_a_size_in_place_of_the_bias_warns():
    source = "input x : real[8]\noutput y : 3\nnet G = dense(8, 3)\nfactor f: G(x)[y]"
    with pytest.warns(ebmdsl.EbmWarning, match="second argument of dense is 'bias'"):
        model = ebmdsl.compile(source=source, backend="numpy")
    assert model.params["G.dense1.bias"].shape == (8,)
