"""What `check` says is what runs, and only a structure's own folder knows which structure a model has."""

import ast
import contextlib
import re
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import ebmdsl
from ebmdsl.explain.plan import _synthetic_batches, describe_plan
from ebmdsl.inference.arc_factored.solver import ArcSolver
from ebmdsl.inference.chain.solver import ChainSolver
from ebmdsl.inference.chart.solver import ChartSolver
from ebmdsl.inference.continuous.problem import ContinuousProblem
from ebmdsl.inference.dense.solver import DenseSolver
from ebmdsl.inference.graph.solver import GraphSolver
from ebmdsl.inference.lattice.solver import LatticeSolver
from ebmdsl.inference.structures import STRUCTURES
from tests.support.paths import MODELS, ROOT
from tests.support.random_models import RandomModel

SOLVERS = {"chain": ChainSolver, "graph": GraphSolver, "lattice": LatticeSolver, "continuous": ContinuousProblem}
SOLVERS |= {"arcs": ArcSolver, "chart": ChartSolver, "dense": DenseSolver}
HEADINGS = {
    "arcs": "tree|projective tree|matching",
    "chain": "chain|single variables",
    "graph": "elimination on a junction tree|'\\w+' was asked for",
    "lattice": "lattice",
    "chart": "chart",
    "dense": "dense",
    "continuous": "real variables",
}
UNEVEN = "output a : 100\noutput b : 2\nparam w[100, 2]\nfactor f: w[a, b]\nloss nll()"


def said(text):
    (name,) = (name for name, heading in HEADINGS.items() if re.search(f"^Plan: ({heading})", text, re.MULTILINE))
    return name


def solvers_made_by(call):
    """The structures whose solvers `call` makes."""
    with contextlib.ExitStack() as stack:
        spies = {
            name: stack.enter_context(mock.patch.object(cls, "__init__", autospec=True, side_effect=cls.__init__))
            for name, cls in SOLVERS.items()
        }
        call()
    return {name for name, spy in spies.items() if spy.called}


def described(model, data=None, loss=None):
    """The text of `check`, without the warnings, whose experiments take long."""
    return describe_plan(model.engine, model.compilation, data and model.read(data), loss)


@pytest.mark.parametrize("path", sorted(MODELS.glob("*.ebm")), ids=lambda path: path.stem)
def test_check_names_the_solver_of_each_bundled_model(path):
    model = ebmdsl.compile(path)
    probe = next(_synthetic_batches(model.engine, model.inference, [32 if model.engine.program.schema.has_nets else 2]))
    assert solvers_made_by(lambda: probe.blocks[0].energy(probe.point).solver) == {said(described(model))}


@pytest.mark.filterwarnings("ignore::ebmdsl.EbmWarning")  # about their source
@pytest.mark.parametrize("seed", range(20))
def test_check_names_the_solver_of_random_models(seed):
    made = RandomModel(seed)
    model = ebmdsl.compile(source=made.source)
    probe = next(_synthetic_batches(model.engine, model.inference, [3]))
    assert solvers_made_by(lambda: probe.blocks[0].energy(probe.point).solver) == {said(described(model))}


PAIRS = st.lists(st.sampled_from(["ab", "bc", "ac"]), unique=True)


@pytest.mark.filterwarnings("ignore::ebmdsl.EbmWarning")  # some methods are approximate
@given(
    widths=st.tuples(*[st.sampled_from([2, 16, 17, 63, 64])] * 3),
    pairs=PAIRS,
    cost=st.sampled_from(["ab", "ac"]),
    method=st.sampled_from(["auto", "auto", "exact", "loopy"]),
)
@example(widths=(100, 2, 2), pairs=["ab"], cost="ab", method="auto")
@example(widths=(64, 17, 17), pairs=["ab", "bc"], cost="ac", method="auto")
def test_check_names_the_solver_whatever_the_sizes_links_and_options(widths, pairs, cost, method):
    lines = [f"output {name} : {width}" for name, width in zip("abc", widths, strict=True)]
    lines += ["param w = 1", "factor alone: w * (a + b + c)", *(f"factor {p}: w * abs({p[0]} - {p[1]})" for p in pairs)]
    lines += [f"cost far: abs({cost[0]} - {cost[1]})", "loss min(E - far over all)"]
    model = ebmdsl.compile(source="\n".join(lines), backend="c", inference=method)
    data = [{"a": 0, "b": 1, "c": 0}]
    for text in (described(model), described(model, data)):
        assert solvers_made_by(lambda: model.predict(data)) == {said(text)}
        for_loss = "graph" if re.search("junction tree|loopy", text.partition("Loss:")[2]) else "chain"
        assert solvers_made_by(lambda: model.loss_and_grad(data)) == {for_loss}


def test_check_says_why_a_chain_takes_the_plan_for_any_graph():
    text = ebmdsl.compile(source=UNEVEN).plan
    assert "a chain, but its kernels would pad a variable of 2 values to 100" in text and "Viterbi" not in text


@pytest.mark.parametrize(("length", "expected"), [(5, "chain"), (100, "graph")])
def test_sizes_in_the_data_refine_the_plan(length, expected):
    model = ebmdsl.compile(source="size T\ninput x[T] : real\noutput a : T\noutput b : 2\nfactor f: x[a] * b")
    data = [{"x": [1.0] * length}]
    assert "elimination on a junction tree serves instead" in model.plan
    assert solvers_made_by(lambda: model.predict(data)) == {said(model.plan_for(data))} == {expected}


def test_check_says_which_solver_lists_a_chains_answers_beside_latents():
    model = ebmdsl.compile(source="output y : 3\nlatent z : 2\nfactor f: y * z")
    assert "nbest: elimination on a junction tree" in model.plan
    assert solvers_made_by(lambda: model.nbest([{}], 2)) == {"graph"}


# The compiler checks and lowers the `lattice` statement and real variables, program/ records them, and the rest draw
# that statement or write it as C.
MAY_ASK = (
    *(f"inference/{name}/" for name in STRUCTURES),
    *(
        "inference/arc_factored/recognise.py",
        "inference/generated/",  # what lattices and charts share
        "inference/structures.py",
        "inference/recognition.py",
        "compiler/",
        "program/",
    ),
    *("draw/dataflow.py", "draw/derivation.py", "draw/lattice.py", "draw/plates.py", "draw/render.py"),
    "standalone/lattice.py",
)


def questions_about_structure(source):
    """The expressions in some Python that tell one structure from another."""

    def is_attribute(node, *names):
        return isinstance(node, ast.Attribute) and node.attr in names

    for node in ast.walk(ast.parse(source)):
        conditions = [node.test] if isinstance(node, ast.If | ast.IfExp | ast.While | ast.Assert) else []
        conditions += node.values if isinstance(node, ast.BoolOp) else []
        conditions += node.ifs if isinstance(node, ast.comprehension) else []
        conditions += [node.operand] if isinstance(node, ast.UnaryOp) else []
        yield from (ast.unparse(condition) for condition in conditions if is_attribute(condition, "continuous"))
        if is_attribute(node, "lattice", "structures", "obstacles"):
            yield ast.unparse(node)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance":
            if re.search(r"\w(Problem|Solver|Plan)\b", ast.unparse(node.args[1])):
                yield ast.unparse(node)
        elif isinstance(node, ast.Compare):
            names = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)} & {*STRUCTURES}
            if names and re.search(r"plan\.name|unfit_for", ast.unparse(node)):
                yield ast.unparse(node)


@pytest.mark.parametrize(
    "question",
    [
        "program.lattice",
        "1 if schema.continuous else 2",
        "isinstance(problem, DiscreteProblem)",
        "plan.name == 'chain'",
        "'chain' in tables.unfit_for",
    ],
)
def test_a_question_about_structure_is_noticed(question):
    assert list(questions_about_structure(question))


def test_no_code_outside_a_structures_folder_asks_which_structure_it_has():
    files = {path.relative_to(ROOT / "ebmdsl").as_posix(): path for path in (ROOT / "ebmdsl").rglob("*.py")}
    found = [
        (name, question)
        for name, path in files.items()
        if not name.startswith(MAY_ASK)
        for question in questions_about_structure(path.read_text(encoding="utf-8"))
    ]
    assert found == []
