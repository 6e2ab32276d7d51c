"""Trees and matchings as a user meets them: errors, files, training, other back ends, the layer and packages."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ebmdsl
from tests.support.arc_listing import as_sample, scorer
from tests.support.commands import run_ebmdsl, run_python
from tests.support.enumeration import randomise

KINDS = ["tree", "projective_tree", "matching[M]"]
HEAD = "size T\ninput x[T] : real\noutput head[T] : tree\noutput tag[T] : 2\n"
LABELLED = """
size T
input x[T] : real
output head[T] : {kind}
output tag[T] : 3
param w = 1
param A[3, 2]
factor arc for t in T: w * abs(head[t] - t - 1 + x[t])
factor label for t in T: A[tag[t], head[t] > t] * x[t]
factor prior for t in T: A[tag[t], 0]
loss nll() + hinge()
"""
SAMPLES = [{"x": [0.3, -1.2, 0.8], "head": [3, None, 0], "tag": [0, 2, 1]}, {"x": [1.1, 0.4], "head": [2, 0]}]
PARSER = """
domain Relation = auto
size T
input upos[T] : text
output head[T] : {kind}
output deprel[T] : Relation
features f[m in T, h in T + 1] = {{(upos[m], upos[h-1]), (upos[m], upos[h-1], h - m)}}
sparse param W[f, Relation]
factor arc for m in T: dot(f[m, head[m]], W[:, deprel[m]])
loss nll()
"""
STRAIGHT = [("DET", 2, "det"), ("NOUN", 3, "nsubj"), ("VERB", 0, "root")]
CROSSING = [("NOUN", 2, "nsubj"), ("VERB", 0, "root"), ("ADJ", 1, "amod")]


def conllu(*sentences):
    lines = [
        [f"{n}\tw\t_\t{upos}\t_\t_\t{head}\t{deprel}\t_\t_\n" for n, (upos, head, deprel) in enumerate(words, 1)]
        for words in sentences
    ]
    return "".join("".join(sentence) + "\n" for sentence in lines)


def labelled(kind, **options):
    model = ebmdsl.compile(source=LABELLED.format(kind=kind.replace("[M]", "[T + 1]")), **options)
    randomise(model)
    return model


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("factor f for t in T: head[t] == head[t-1]", "factor 'f' reads several elements of 'head', which the tree"),
        ("factor f for t in T: tag[t] * tag[t-1]", "reads several elements of 'tag'"),
        ("factor f for t in T where t > 0: head[t] * tag[t-1]", "reads 'head' and 'tag' at different places"),
        ("factor f for t in T: tag[head[t] - 1] if head[t] else 0", "reads 'head' and 'tag' at different places"),
        ("forbid f: sum(head[t] == 1 for t in T) > 2", "forbid 'f' reads many elements at once"),
        ("cost f for t in T: head[t] == head[0]", "cost 'f' reads several elements"),
        ("output y : 2", "output 'y' cannot be in one model with the tree 'head'"),
        ("latent z[T] : real", "latent 'z' cannot be in one model"),
        ("output mate[T] : matching[T]", "output 'mate' cannot be in one model"),
    ],
)
def test_anything_else_in_the_model_is_refused_at_its_line(line, message):
    with pytest.raises(ebmdsl.PlanError, match=message) as caught:
        ebmdsl.compile(source=HEAD + line)
    assert caught.value.diagnostics[0].span.line == 5


def test_a_sum_of_terms_and_a_users_own_names_are_not():
    model = ebmdsl.compile(source=HEAD + "factor f: sum(x[t] / (head[t] - t - 1) + tag[t] for t in T)")
    assert model.predict([{"x": [-1, 1]}])[0]["head"] == [2, 0]  # nor is the division by 0 at a word's own place
    assert ebmdsl.compile(source="domain tree = 3\noutput y[2] : tree").engine.plan.name == "chain"
    with pytest.raises(ebmdsl.UsageError, match="the inference for a tree is 'auto' or 'exact'; not 'gibbs'"):
        ebmdsl.compile(source=HEAD, inference="gibbs")


@pytest.mark.parametrize(
    ("kind", "labels", "message"),
    [
        ("tree", [2, 1, 0], "is no tree: words 1 and 2 form a cycle"),
        ("tree", [None, 2, None], "is no tree: word 2 is its own head"),
        ("projective_tree", [0, 0, 1], "is no tree: words 1 and 2 have the head 0"),
        ("projective_tree", [2, 0, 1], "is not projective: the arc from 0 to 2 crosses the arc from 1 to 3"),
        ("matching[M]", [1, None, 1], "is no matching: its elements 0 and 2 have the same value"),
    ],
)
def test_labels_that_are_not_valid_name_their_sample(kind, labels, message):
    model, sample = ebmdsl.compile(source=scorer(kind)), as_sample(np.zeros((3, 4)))
    data = [sample, sample | {"y": labels}]
    with pytest.raises(
        ebmdsl.ImpossibleError, match=f"sample 1: its labels are forbidden, because output 'y' {message}"
    ):
        model.loss_and_grad(data)
    assert model.energy(data).tolist() == [0, np.inf]


def test_samples_with_no_answer_are_named():
    with pytest.raises(ebmdsl.ImpossibleError, match="sample 0: every .* it has 3 items, and only 2 values"):
        ebmdsl.compile(source=scorer("matching[M]")).predict([as_sample(np.zeros((3, 2)))])
    two_roots = as_sample(np.array([[0, np.inf, np.inf]] * 2))
    with pytest.raises(ebmdsl.ImpossibleError, match="sample 0: every configuration is forbidden by forbid 'bar'"):
        ebmdsl.compile(source=scorer("tree")).marginals([two_roots])


def test_a_treebank_is_trained_on_scored_and_written(tmp_path):
    (train := tmp_path / "train.conllu").write_text(conllu(STRAIGHT, CROSSING, STRAIGHT))
    model = ebmdsl.compile(source=PARSER.format(kind="projective_tree"))
    with pytest.warns(ebmdsl.EbmWarning, match=r"skipping 1 of 3 samples, whose trees are not projective; .*conllu:5"):
        model.fit(train, epochs=10)
    wrong = [("DET", 3, "det"), ("NOUN", 3, "det"), ("VERB", 0, "root"), ("DET", "_", "_")]
    (test := tmp_path / "test.conllu").write_text(conllu(wrong[:3], [*STRAIGHT[:2], ("VERB", "_", "_")]))
    figures = model.evaluate(test, per_label=True)
    assert (figures["uas"], figures["las"], list(figures["labels"])) == (4 / 5, 3 / 5, ["deprel"])
    model.save(tmp_path / "parser.safetensors")
    run_ebmdsl("predict parser.safetensors --data test.conllu -o out.conllu", tmp_path)
    assert (tmp_path / "out.conllu").read_text() == conllu(STRAIGHT, STRAIGHT)


@pytest.mark.parametrize("loss", ["structured_hinge()", "perceptron()", "hinge()", "contrastive_divergence()"])
def test_other_losses_train(loss):
    upos, head, deprel = zip(*CROSSING, strict=True)
    model, data = ebmdsl.compile(source=PARSER.format(kind="tree")), [{"upos": upos, "head": head, "deprel": deprel}]
    model.fit(data, loss=loss, epochs=10)
    assert model.evaluate(data, loss="nll()")["las"] == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_device_gives_the_same(kind, cuda):
    def results(model):
        value, gradients = model.loss_and_grad(SAMPLES)
        found = [value, *gradients.values(), *model.marginals(SAMPLES, clamp=True)[0].values()]
        return [*found, model.nbest(SAMPLES, 2)[0][1]["head"], model.sample(SAMPLES, 1)[0][0]["head"]]

    model = labelled(kind, backend="cuda")
    assert "On the CPU, where needed, being sequential: reading and indexing the data; all inference" in model.plan
    for found, expected in zip(results(model), results(labelled(kind, backend="numpy")), strict=True):
        assert_allclose(found, expected, 1e-4, 1e-5)


def test_results_as_arrays_factor_marginals_and_explanations(tmp_path):
    model = labelled("tree")
    answers, marginals = model.predict(SAMPLES), model.marginals(SAMPLES)
    assert model.predict(SAMPLES, arrays=True).padded("head", -1).tolist() == [
        answers[0]["head"],
        [*answers[1]["head"], -1],
    ]
    assert_array_equal(model.marginals(SAMPLES, arrays=True).padded("head")[1], np.pad(marginals[1]["head"], (0, 1)))
    (joint,) = (table for key, table in model.factor_marginals(SAMPLES)[0]["label"].items() if "head[1]" in key)
    assert_allclose(joint.sum(0), marginals[0]["head"][1], atol=1e-6)
    assert sum(row["prediction"] for row in model.explain(SAMPLES)["factors"]) == pytest.approx(answers[0].energy)
    with pytest.raises(ebmdsl.UsageError, match="a UAI file holds only a graph"):
        model.export(SAMPLES, tmp_path / "tree.uai")


@pytest.mark.parametrize("kind", KINDS)
def test_the_layer(kind):
    torch = pytest.importorskip("torch")
    from ebmdsl.torch import Layer

    model = labelled(kind, dtype="float64")
    layer, x = Layer(model), torch.tensor([[0.3, -1.2, 0.8], [1.1, 0.4, 9]], dtype=torch.float64, requires_grad=True)
    head, tag = torch.tensor([[3, -100, 0], [2, 0, -100]]), torch.tensor([[0, 2, 1], [-100] * 3])
    (loss := layer(x, head, tag, lengths=[3, 2])).backward()
    value, gradients = model.loss_and_grad(SAMPLES, inputs="x")
    assert_allclose([loss.item(), *x.grad.reshape(-1)], [value, *gradients["x"], 0], 1e-9)
    first, second = model.predict(SAMPLES)
    assert layer.decode(x, lengths=[3, 2])["head"].tolist() == [first["head"], [*second["head"], -100]]
    marginals = layer.marginals(x, lengths=[3, 2])["head"].detach()
    assert_allclose(marginals[1], np.pad(model.marginals(SAMPLES)[1]["head"], (0, 1)))
    assert torch.autograd.gradcheck(lambda x: layer.marginals(x, lengths=[3, 2])["head"], x, fast_mode=True)


def test_a_package(tmp_path):
    (model := labelled("projective_tree(multiroot = 1)")).write_package(tmp_path / "parse")
    program = f"import parse, sys; print(parse.predict({SAMPLES})[0]['head'], 'ebmdsl.compiler' in sys.modules)"
    assert run_python("-c", program, cwd=tmp_path).stdout == f"{model.predict(SAMPLES)[0]['head']} False\n"


def test_check_gives_the_methods_and_their_cost():
    text = labelled("projective_tree").plan_for(SAMPLES)
    assert "Plan: projective tree, exact" in text and "T^3 / 2 steps" in text and "largest sample has 3 words" in text
    model = ebmdsl.compile(source=scorer("matching[M]"))
    assert "the Bethe permanent, approximate" in model.plan and "16 items if M = N" in model.plan
    assert "approximate" not in model.plan_for([as_sample(np.zeros((3, 4)))])
    assert model.check() == []


@pytest.mark.parametrize("kind", KINDS[::2])
def test_render_draws_the_answer_and_the_labels_that_differ(kind, tmp_path):
    model = labelled(kind)
    (answer,) = model.predict(SAMPLES[:1])
    text = model.render(
        tmp_path / "m.dot", data=[SAMPLES[0] | answer | {"tag": [(t + 1) % 3 for t in answer["tag"]]}]
    ).read_text()
    assert text.count("penwidth=2.4") == 3 and text.count("dashed") == 3
    model.render(tmp_path / "m.tex", "arcs", data=SAMPLES, start={"T": 1}, limit=2, legend=True)
    model.render(tmp_path / "m.dot", "arcs", data=[{"x": []}])
    model.render(tmp_path / "m.dot", "unrolled", data=SAMPLES)
    with pytest.raises(ebmdsl.UsageError, match="so the views are plates, unrolled and arcs"):
        model.render(tmp_path / "m.dot", "junction")
