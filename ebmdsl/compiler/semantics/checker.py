"""Checking a whole model. Declarations are worked out on first use, so their order does not matter.

A name's *meaning* is what it stands for: an array, a domain, a function and so on. A *rule* is a `factor`, `forbid` or
`cost` statement, and a *term* is a part of it that reads one tuple of variables. A lattice *spells* an output that is
made of the labels on its path.
"""

import dataclasses
import functools
import math
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import declarations
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.constraints import constrained_output, constraint_of
from ebmdsl.compiler.semantics.declarations import forbid_reading
from ebmdsl.compiler.semantics.evaluate import THE_ENERGY, Scope, condition_of, define_function, evaluate, free_names
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.functions import BUILT_IN
from ebmdsl.compiler.semantics.given import given_constants
from ebmdsl.compiler.semantics.graph import FeatureSet, Formula, Graph, Rule, Term
from ebmdsl.compiler.semantics.labels import absent_labels
from ebmdsl.compiler.semantics.lattice.check import check_lattice, stray_statements
from ebmdsl.compiler.semantics.lattice.outputs import spelled_as, spelled_output
from ebmdsl.compiler.semantics.limits import bounded_work
from ebmdsl.compiler.semantics.nets import declare_net, net_warnings
from ebmdsl.compiler.semantics.terms import is_given, split_rule
from ebmdsl.compiler.semantics.values import DomainName, Meaning, Mix, Spelled, Truth, Value
from ebmdsl.compiler.syntax import tree
from ebmdsl.compiler.syntax.parser import Parsed, parse_expression, parse_model
from ebmdsl.data.lookups import Constant
from ebmdsl.errors import Diagnostic, ModelError, Source, Span, UsageError, did_you_mean, fault, unknown_choice
from ebmdsl.program.program import ENERGY, HAMMING
from ebmdsl.program.schema import Domain, Field, Parameter, Schema


def check_model(source: Source, constants: Mapping[str, Any], parsed: Parsed | None = None) -> Graph:
    """The checked graph of a model, with its rules split into terms. Raises `ModelError` with all of its faults.

    `constants` replace the values of `const` statements. `parsed` is what `parse_model` gave, if it has run already.
    """
    return _Checker(source, given_constants(constants, source), parsed or parse_model(source)).run()


def checked_scope(graph: Graph) -> tuple[Sequence[tree.Node], Scope]:
    """A checked model's statements, and the scope in which their expressions can be evaluated again."""
    checker = _Checker(graph.source, graph.constants, parsed := parse_model(graph.source))
    checker.run()
    return parsed.statements, checker.scope


class Analysis(NamedTuple):
    """What an editor shows of a model, which may have faults."""

    graph: Graph | None  # None if there is an error
    diagnostics: Sequence[Diagnostic]
    meanings: Mapping[Span, Meaning]  # of the names that could be checked
    open_constants: Sequence[Span]  # the names of those whose values must be given


def analyse(source: Source, parsed: Parsed) -> Analysis:
    """Checks as much of a model as its faults allow, with no constants given."""
    checker, graph = _Checker(source, {}, parsed), None
    try:
        diagnostics = (graph := checker.run()).warnings
    except ModelError as error:
        diagnostics = error.diagnostics
    constants = [node.name.span for node in parsed.statements if isinstance(node, tree.Const) and node.value is None]
    return Analysis(graph, diagnostics, checker.scope.resolved, constants)


@functools.cache
def prelude() -> list[tree.Node]:
    """The statements that define the standard losses."""
    path = Path(__file__).parents[1] / "prelude" / "losses.ebm"
    statements, diagnostics = parse_model(Source(path.name, path.read_text(encoding="utf-8")))
    assert not diagnostics
    return statements


class _Checker:
    def __init__(self, source: Source, constants: Mapping[str, Constant], parsed: Parsed) -> None:
        self._source = source
        self._statements, self._diagnostics = parsed.statements, list(parsed.diagnostics)
        self._constants = constants
        self._meanings: dict[tree.Declaration, Meaning | None] = {}  # None for one that failed
        self._under_way: list[tree.Declaration] = []  # those being worked out, to find cycles
        self._declared: dict[str, Domain | Field | Parameter] = {}
        self._nets: dict[str, Callable[[], list[Parameter]]] = {}  # each lists the parameters that calls have made
        self._tags: Domain | None = None  # the BIO tags of an output of spans
        self._features: list[FeatureSet] = []
        self._costs: dict[str, tuple[Term, ...]] = {}
        self._truths: dict[str, ex.Stored] = {}  # the array of given labels, for each output that has one read
        self._parameters: set[str] = set()  # their names, once the model is checked
        self._lock = threading.Lock()  # for `_other_loss`, which threads may call at once
        standard: dict[str, Meaning] = {
            "E": THE_ENERGY,
            HAMMING: Mix({HAMMING: 1.0}),
            "truth": Truth(self._given_label),
        }
        losses = self._scope_of(prelude(), Scope(BUILT_IN | standard, None, is_built_in=True), is_built_in=True)
        self.scope = self._scope_of(self._statements, Scope(self._symbols(), losses))  # the model's names

    def run(self) -> Graph:
        known = [node.name.text for node in self._all(tree.Const)]
        for name in self._constants:
            if name not in known and not self._diagnostics:
                raise UsageError(unknown_choice("constant", name, known))
        rules: list[Rule] = []
        terms: list[Term] = []
        formulas: dict[type, list[Formula]] = {tree.Loss: [], tree.Regularizer: []}
        lattice = None
        # Factors and lattices go first, since their calls give the nets their shapes.
        for node in sorted(self._statements, key=lambda node: not isinstance(node, tree.Rule | tree.Lattice)):
            with self._reporting(node.span):
                if isinstance(node, tree.Rule) and node.kind != "cost":
                    rules.append(self._rule(node))
                    terms += self._split(rules[-1])
                elif isinstance(node, tree.Lattice) and node is self._all(tree.Lattice)[0]:
                    lattice, lines, doubts = check_lattice(node, self._statements, self.scope)
                    rules += lines
                    self._diagnostics += doubts
                elif isinstance(node, tree.Declaration):
                    self._resolve(node, self.scope, node.span)
                elif isinstance(node, tree.Loss):
                    formulas[tree.Loss].append(self._loss(node.body))
                elif isinstance(node, tree.Regularizer):
                    formulas[tree.Regularizer].append(self._regularizer(node.body))
        self._check_model_wide_rules()
        if any(diagnostic.severity == "error" for diagnostic in self._diagnostics):
            for const in self._all(tree.Const):
                if (given := self._constants.get(const.name.text)) is not None and declarations.is_ragged(given):
                    problem = f"'{const.name.text}' is text, since {declarations.RAGGED}"
                    self._diagnostics.append(Diagnostic(problem, const.name.span))
        domains = {name: d.values for name, d in self._declared.items() if isinstance(d, Domain) and d.values}
        self._diagnostics += absent_labels([*rules, *(cost[0].rule for cost in self._costs.values() if cost)], domains)
        warnings = self._finish()
        penalties = formulas[tree.Regularizer]
        names = [node.name.text for node in self._all(tree.ModelName)]
        schema = self._schema()
        self._parameters = {parameter.name for parameter in schema.parameters}
        return Graph(
            self._source,
            names[0] if names else Path(self._source.name.strip("<>")).name.split(".")[0],
            schema,
            self._constants,
            tuple(rules),
            tuple(terms),
            tuple(term for cost in self._costs.values() for term in cost),
            tuple(self._features),
            Formula(penalties[0].span, ex.total(part.body for part in penalties), {}) if penalties else None,
            next(iter(formulas[tree.Loss]), None),
            warnings,
            self._other_loss,
            {node.name.text: node.name.span for node in self._all(tree.Variable)},
            lattice,
        )

    def _all(self, kind: Any) -> list[Any]:
        return [node for node in self._statements if isinstance(node, kind)]

    @contextmanager
    def _reporting(self, span: Span) -> Iterator[None]:
        """Limits the work on one statement, and collects its faults so that checking goes on."""
        try:
            with bounded_work(span):
                yield
        except ModelError as error:
            self._diagnostics += error.diagnostics
        except RecursionError:
            self._diagnostics.append(Diagnostic("this is nested too deeply", span, "split it, or use sum( )"))

    def _finish(self) -> tuple[Diagnostic, ...]:
        """Raises the errors so far, or returns the warnings."""
        # A name may be unknown only because the statement that declares it is broken.
        doubtful = {
            f"unknown name '{word}'" for b in self._all(tree.Broken) for word in re.findall(r"\w+", b.span.text)
        }
        found = [d for d in dict.fromkeys(self._diagnostics) if d.message not in doubtful]
        self._diagnostics = []
        found.sort(key=lambda diagnostic: diagnostic.span.start if diagnostic.span else 0)
        if errors := [diagnostic for diagnostic in found if diagnostic.severity == "error"]:
            raise ModelError(errors)
        return tuple(found)

    def _check_model_wide_rules(self) -> None:
        for kind, what in ((tree.ModelName, "name"), (tree.Loss, "loss")):
            for node in self._all(kind)[1:]:
                self._diagnostics.append(Diagnostic(f"the model already has a {what}", node.span))
        self._first_of_each([node for node in self._all(tree.Rule) if node.kind != "cost"])
        self._diagnostics += stray_statements(self._statements)
        if not self._all(tree.Broken | tree.Lattice) and all(node.role == "input" for node in self._all(tree.Variable)):
            message = f"{self._source.name} declares no output or latent"
            self._diagnostics.append(Diagnostic(message, None, "add one, as in 'output y : 2'"))

    def _first_of_each(self, nodes: Sequence[tree.Declaration]) -> dict[str, tree.Declaration]:
        """The first declaration of each name. Any later one is reported."""
        firsts: dict[str, tree.Declaration] = {}
        for node in nodes:
            if (first := firsts.setdefault(node.name.text, node)) is not node:
                message = f"'{node.name.text}' is already declared, on line {first.span.line}"
                self._diagnostics.append(Diagnostic(message, node.name.span))
        return firsts

    def _symbols(self) -> dict[str, Meaning]:
        """A bare word in a domain's braces stands for its own text."""
        lists = [node.values.items for node in self._all(tree.Domain) if isinstance(node.values, tree.Collection)]
        return {
            item.text: Value(ex.const(item.text)) for items in lists for item in items if isinstance(item, tree.Name)
        }

    def _scope_of(self, statements: Sequence[tree.Node], outer: Scope, is_built_in: bool = False) -> Scope:
        named = [node for node in statements if isinstance(node, tree.Declaration)]
        firsts = self._first_of_each([n for n in named if not isinstance(n, tree.Rule) or n.kind == "cost"])
        names: dict[str, Callable[[Span], Meaning]] = {}
        scope = Scope(names, outer, firsts, is_built_in)
        names |= {name: functools.partial(self._resolve, node, scope) for name, node in firsts.items()}
        return scope

    def _resolve(self, node: tree.Declaration, scope: Scope, use: Span) -> Meaning:
        """The declaration's meaning, which is worked out once. `use` is where it is asked for."""
        if node in self._under_way:
            raise fault(f"'{node.name.text}' is defined in terms of itself", use)
        if node not in self._meanings:
            self._under_way.append(node)
            self._meanings[node] = None
            try:
                with self._reporting(node.span):
                    self._meanings[node] = scope.resolved[node.name.span] = self._declare(node, scope)
            finally:
                self._under_way.pop()
        meaning = self._meanings[node]
        if meaning is None:
            raise ModelError([])  # its own fault has been reported
        return meaning

    def _declare(self, node: tree.Declaration, scope: Scope) -> Meaning:
        name = node.name.text
        meaning: Meaning
        match node:
            case tree.Size():
                return declarations.size(node)
            case tree.Const():
                return declarations.constant(node, scope, self._constants.get(name))
            case tree.Domain():
                serves_input = any(v.role == "input" and v.type.span.text == name for v in self._all(tree.Variable))
                meaning = declarations.domain(node, scope, serves_input)
                assert isinstance(meaning, DomainName) and meaning.axis.type and meaning.axis.type.domain
                self._declared[name] = meaning.axis.type.domain
            case tree.Variable() if spelled_as(node):
                meaning, self._declared[name], self._tags = spelled_output(node, scope)
            case tree.Variable() if constraint := constraint_of(node, scope):
                meaning, self._declared[name] = constrained_output(node, constraint, scope)
            case tree.Variable():
                meaning, self._declared[name] = declarations.variable(node, scope)
            case tree.Param():
                meaning, self._declared[name] = declarations.parameter(node, scope)
            case tree.Features():
                meaning, features, self._declared[name] = declarations.feature_set(node, scope)
                self._features.append(features)
            case tree.Net():
                meaning, self._nets[name] = declare_net(name, evaluate(node.body, scope))
                self._diagnostics += net_warnings(meaning)
            case tree.Let():
                return declarations.named_value(node, scope)
            case tree.Function():
                self._check_function(node, scope)
                return define_function(node, scope)
            case _:
                assert isinstance(node, tree.Rule)
                self._costs[f"cost {name}"] = tuple(self._split(self._rule(node)))
                return Mix({f"cost {name}": 1.0})
        return meaning

    def _check_function(self, node: tree.Function, scope: Scope) -> None:
        """Finds unknown names and recursion, even if nothing calls the function."""
        formals = frozenset(formal.name.text for formal in node.formals)
        names = [*free_names(node.body, formals), *(n for f in node.formals for n in free_names(f, frozenset()))]
        if unknown := [name for name in names if name.text not in scope]:
            raise ModelError([diagnostic for name in unknown for diagnostic in scope.unknown(name).diagnostics])
        for name in names:
            callee = scope.declaration(name.text)
            if isinstance(callee, tree.Function):
                if callee in self._under_way:
                    raise fault(f"'{name.text}' calls itself; functions cannot be recursive", name.span)
                scope.find(name)

    def _rule(self, node: tree.Rule) -> Rule:
        scope, loops = self.scope.with_loops(node.loops)
        condition = condition_of(node.condition, scope) if node.condition else ex.TRUE
        if node.kind == "forbid":
            body = ex.choose(condition_of(node.body, scope), ex.INF, ex.ZERO)
        else:
            body = evaluate(node.body, scope).scalar
        for expr, written in ((condition, node.condition or node), (body, node.body)):
            forbid_reading(expr, ["query"], f"a {node.kind}", written.span, "queries belong in the loss")
            if node.kind != "cost":
                forbid_reading(
                    expr, ["truth"], f"a {node.kind}", written.span, "only costs and the loss see the labels"
                )
        return Rule(node.kind, node.name.text, node.name.span, loops, condition, body)

    def _split(self, rule: Rule) -> list[Term]:
        terms, warnings = split_rule(rule)
        self._diagnostics += warnings
        return terms

    def _outputs(self) -> dict[str, tree.Variable]:
        return {node.name.text: node for node in self._all(tree.Variable) if node.role == "output"}

    def _real_outputs(self) -> list[str]:
        outputs = {name: self._resolve(node, self.scope, node.span) for name, node in self._outputs().items()}
        return [name for name, value in outputs.items() if isinstance(value, Value) and value.body.kind == "real"]

    def _given_label(self, name: str, span: Span) -> Value:
        outputs = self._outputs()
        if name not in outputs:
            raise fault(f"'{name}' is not an output, so it has no given label", span, did_you_mean(name, outputs))
        value = self._resolve(outputs[name], self.scope, span)
        if not isinstance(value, Value):
            raise fault(f"the given '{name}' cannot be read, since a lattice spells it", span, "use 'over truth'")
        return Value.of(self._truths.setdefault(name, dataclasses.replace(value.body.data, role="truth")), value.type)

    def _hamming(self, span: Span) -> tuple[Term, ...]:
        if real_outputs := self._real_outputs():
            name = real_outputs[0]
            hint = f"declare a cost, as in 'cost gap: l1norm({name} - truth.{name})', and pass it to the loss"
            raise fault(f"hamming counts labels that differ, and '{name}' is real", span, hint)
        terms: list[Term] = []
        for name, node in self._outputs().items():
            if isinstance(label := self.scope.find(node.name), Spelled):
                if label.tokens is None:
                    hint = "use a loss with one margin for all wrong answers, such as hinge()"
                    raise fault(f"hamming is not defined on the sequence '{name}', whose length varies", span, hint)
                continue  # the runtime counts tags
            given = self._given_label(name, node.span)
            assert isinstance(label, Value)
            differs = ex.apply(Op.NOT_EQUAL, label.body, given.body)
            if ex.ZERO not in (axis.extent for axis in label.axes):
                terms += split_rule(Rule("cost", HAMMING, node.name.span, label.axes, ex.TRUE, differs))[0]
        return tuple(terms)

    def _loss(self, node: tree.Node) -> Formula:
        body = evaluate(node, self.scope).scalar
        forbid_reading(body, ["variable"], "a loss", node.span, "it sees them through queries, such as min(E over all)")

        def given(part: Expr) -> Expr | None:
            """Checks a query's options, and makes each read of `truth` check that the label is given."""
            if part.op == Op.QUERY and part.data.over == "samples" and self._all(tree.Lattice):
                raise fault("a lattice has no chain of samples", node.span, "nll() is exact on it")
            if part.op == Op.QUERY and part.data.epsilon != 0 and not self._real_outputs():
                return ex.node(Op.QUERY, "real", data=dataclasses.replace(part.data, epsilon=0.0))
            if part.op == Op.QUERY and (part.data.epsilon is None or not 0 <= part.data.epsilon < math.inf):
                raise fault("with real outputs, epsilon is a constant, 0 or more", node.span)
            if part.op != Op.READ or part.data.role != "truth":
                return None
            problem = f"the loss reads truth.{part.data.name}, which this sample lacks"
            return ex.ensure(part, is_given(part), str(node.span), problem)

        formula = Formula(node.span, ex.cast(ex.rewrite(body, given), "real"), {})
        names = dict.fromkeys(name for query in formula.queries for name in query.names if name != ENERGY)
        costs = {name: self._hamming(node.span) if name == HAMMING else self._costs[name] for name in names}
        for name in (query.mean_of for query in formula.queries if query.mean_of in costs):
            if any(term.body.depends_on("continuous") for term in costs[name]):
                problem = f"the mean of the {name} cannot be found exactly, since that reads a real variable"
                raise fault(problem, node.span, "softmax_margin() and structured_hinge() take such a cost")
        return dataclasses.replace(formula, costs=costs)

    def _regularizer(self, node: tree.Node) -> Formula:
        body = evaluate(node, self.scope).scalar
        hint = "it is a function of the parameters alone"
        forbid_reading(body, ["variable", "truth", "query", "input", "size"], "the regularizer", node.span, hint)
        return Formula(node.span, ex.cast(body, "real"), {})

    def _other_loss(self, text: str) -> Formula:
        """Checks a loss that is given as text after the model is compiled."""
        source = Source("<loss>", text)
        with self._lock:
            with self._reporting(Span(source, 0, len(text))):
                formula = self._loss(parse_expression(source))
                self._require_known_parameters(formula)
            self._finish()
            return formula

    def _require_known_parameters(self, formula: Formula) -> None:
        for part in ex.parts(formula.body, into_lets=True):
            if part.op == Op.READ and part.data.role == "param" and part.data.name not in self._parameters:
                raise fault("this loss calls a net that the model itself never calls", formula.span)

    def _schema(self) -> Schema:
        declared: list[Any] = []
        for name in (node.name.text for node in self._named()):
            declared += self._nets[name]() if name in self._nets else [self._declared.get(name)]
        return Schema(
            tuple(node.name.text for node in self._all(tree.Size)),
            tuple(item for item in (*declared, self._tags) if isinstance(item, Domain)),
            tuple(item for item in declared if isinstance(item, Field)),
            tuple(item for item in declared if isinstance(item, Parameter)),
        )

    def _named(self) -> list[tree.Declaration]:
        return [node for node in self._all(tree.Declaration) if not isinstance(node, tree.Rule)]
