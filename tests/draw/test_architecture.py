"""The architecture view."""

import pytest

import ebmdsl
from ebmdsl.draw.dataflow import energy_module
from tests.support.scenes import bundled, draw, nodes, words


def outline(module):
    name = module.name or module.details[0]
    return f"{name}({', '.join(map(outline, module.sources))})" if module.sources else name


def modules(model):
    found = [energy_module(model.compilation.graph, 12)[0]]
    for module in found:
        found += [source for source in module.sources if source not in found]
    return found


@pytest.mark.parametrize(
    ("name", "consts", "expected"),
    [
        ("regressor", {}, "miss(G(x), y)"),
        ("two_nets", {}, "match(Gx(x), Gy(y))"),
        ("siamese", {}, "distance(G(a / 128 - 1(a)), G(b / 128 - 1(b)), same)"),
        ("reader", {}, "select the paths(compose(reading(span, G(piece[s] / 255(piece))), lexicon), text)"),
        ("reader", {"use_lexicon": 0}, "select the paths(reading(span, G(piece[s] / 255(piece))), text)"),
        ("hybrid", {}, "select the paths(compose(hmm(gaussian(h(G(mfcc)))), ngram), text)"),
    ],
)
def test_what_flows_where(name, consts, expected):
    assert f"({expected})" in outline(modules(bundled(name, **consts))[0])


def test_layers_have_their_declared_order_and_shapes():
    (net,) = (module for module in modules(bundled("digits")) if module.kind == "net")
    assert net.layers == [
        ("conv 5×5, relu", "24 × 24 × 16"),
        ("max pool 2", "12 × 12 × 16"),
        ("conv 5×5, relu", "8 × 8 × 32"),
        ("max pool 2", "4 × 4 × 32"),
        ("dense, relu", "128"),
        ("dense", "15"),
    ]


def test_calls_through_functions_and_on_rows_are_one_net():
    source = """
        const smooth = 0
        size T
        input x[T] : real[3]
        output y[T] : real[2]
        net G = dense(4) >> tanh >> dense(2)
        param W[2, 2]
        fn through(f, v) = f(v)
        factor fit for t in T: sqnorm(G(x[t]) + G(x[t-1]) - y[t]) + (sum(W) if smooth else 0)
        factor again for t in T: sqnorm(through(G, v = x[t]) - W @ y[t])
    """
    found = modules(ebmdsl.compile(source=source, backend="numpy"))
    assert outline(found[0]) == "E(+(fit(G(x), y), again(G(x), y)))"
    assert {module.name: module.weights for module in found if module.kind == "factor"} == {
        "fit": (),
        "again": (("parameter", "W"),),
    }


@pytest.mark.parametrize("name", ["siamese", "hybrid"])
def test_arrows_lead_up_from_the_variables(name):
    scene = draw(bundled(name), "architecture")
    assert all(edge.second.at.imag < edge.first.at.imag for edge in scene.edges if edge.has_arrow)
    assert {node.at.imag for node in nodes(scene, "input", "output")} == {max(node.at.imag for node in scene.nodes)}
    assert sum(edge.kind == "uses" for edge in scene.edges) == (name == "siamese")


def test_a_deep_net_is_shortened():
    source = (
        f"input x : real[2]\noutput y : real[2]\nnet G = {' >> '.join(['dense(2)'] * 20)}\nfactor f: sqnorm(G(x) - y)"
    )
    assert "9 more layers" in words(draw(ebmdsl.compile(source=source, backend="numpy"), "architecture"))
