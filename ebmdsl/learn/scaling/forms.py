"""Finds the linear models inside a model's expressions: which parameters multiply which data.

Take the factor `(dot(W[y], x) + b[y] - t) ** 2`, with the inputs x and t and the label y. The sum inside the square is
linear in the parameters, and is described by:

- two `Weight`s: `W[y, i]` with the coefficient `x[i]`, and the bias `b[y]` with the coefficient 1;
- one `LinearModel` of those weights. Its design matrix has the columns x[0], x[1], ... and 1. It has an *output* for
  each y, as a multi-output regression does, and they all share that matrix;
- one `Residual`, which is that model less the target t.

The search starts from the energy, which `monomials.py` multiplies out. It goes on into each operand of a nonlinear
function, such as the square here or a layer's input to `tanh`. All of this is symbolic; `measure.py` evaluates the
columns afterwards.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import unchecked
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored
from ebmdsl.compiler.semantics.graph import Formula, Graph, Loop, Step, loops_over
from ebmdsl.learn.scaling.monomials import Expander, Monomial, inline_lets, is_let, is_parameter

_MAX_SUMS = 4000  # the search stops after this many operands
_DATA = ("input", "truth")  # the roles of the values that a sample gives


@dataclass(frozen=True)
class Columns:
    """A matrix of data, as an expression for its entries.

    It has a row for each sample and each iteration of `steps`, which are loops and conditions, and a column for each
    combination of `axes`. For `x[t, i]` in a factor over t, the steps are the loop over t, and the axes the loop over
    i.
    """

    value: Expr
    steps: tuple[Step, ...]
    axes: tuple[Loop, ...]

    @property
    def is_padded(self) -> bool:
        """Whether it is 0 at some positions whatever the data, as the taps of a convolution are at the border."""
        return any(
            p.op == Op.IF and p.args[0].is_structural and ex.is_const(p.args[2], 0) for p in ex.parts(self.value)
        )


@dataclass(frozen=True)
class Weight:
    """A `read` of a parameter, such as `W[y, i]`, times a `coefficient` that the data decides, such as `x[i]`."""

    read: Expr
    coefficient: Expr
    columns: tuple[Loop, ...]  # the summed loops that both `read` and `coefficient` depend on

    @property
    def outputs(self) -> tuple[Expr, ...]:
        """The subscripts of the read that choose no column, such as the label or the unit of a layer."""
        return outputs_of(self.read, self.columns)

    @property
    def is_bias(self) -> bool:
        """Whether its coefficient is a constant."""
        return not self.coefficient.free and not self.coefficient.depends_on(*_DATA)


def outputs_of(read: Expr, columns: Sequence[Loop] = ()) -> tuple[Expr, ...]:
    """The read's distinct subscripts, except for constants and those that depend on the `columns` loops alone."""
    indices = {loop.index for loop in columns}
    return tuple(dict.fromkeys(a for a in read.args if a.op != Op.CONST and not (a.free and a.free <= indices)))


@dataclass(frozen=True)
class LinearModel:
    """Weights that are added up and have the same outputs, with the design matrix that they multiply."""

    weights: tuple[Weight, ...]
    # The columns of each weight. Their axes are `output_loops`, and then the weight's `columns`.
    design: tuple[Columns, ...]
    # The outputs that the data depends on too, as y in `w[y] * x[y]`. Each has a design matrix of its own.
    output_loops: tuple[Loop, ...]
    factors: frozenset[Expr]  # what else multiplies it: labels, guards on them, and learned values
    # A bias with further outputs, as `b[y, z]` is to `W[y]`. Its column comes last in `design`.
    bias: Weight | None = None


@dataclass(frozen=True)
class ResidualScale:
    """A parameter that scales a residual, as s does in `(m - y) / s`, or r in `(m - y) * exp(-r)`.

    Its natural value is the target's deviation to the `power`, or the logarithm of that if `is_logarithm`.
    """

    read: Expr
    power: float
    is_logarithm: bool


@dataclass
class Residual:
    """A sum of linear models less a target, as in `dot(w, x) + b - y`. The target's axes are outputs of the models."""

    target: Columns
    models: Sequence[LinearModel]
    scales: list[ResidualScale] = field(default_factory=list)
    min_size: float = 0  # the least size to give the target; softplus is linear only above 1
    square_coefficient: float | None = None  # c, if the energy holds c times its square
    # The discrete variable across whose values the loss compares that square, as y in `(x - mu[y]) ** 2`.
    compared_over: Index | None = None

    @property
    def depends_on_start(self) -> bool:
        """Whether it has a learned width or several centres, as a mixture has, so that the start decides the result."""
        axes = {ex.index(axis.index) for axis in self.target.axes}
        has_centres = any(
            weight.is_bias and {*weight.outputs} - axes for model in self.models for weight in model.weights
        )
        return bool(self.scales) or (has_centres and not self.compared_over)


@dataclass(frozen=True)
class InputGain:
    """A parameter that starts at a constant, and multiplies data before a weight does: s in `G(s * x)`."""

    read: Expr
    columns: Columns


@dataclass(frozen=True)
class FeatureWeight:
    """Says that this axis of the parameter runs over the sparse features of this name."""

    parameter: str
    axis: int
    features: str


@dataclass(frozen=True)
class _Scope:
    """The loops and conditions that enclose an expression."""

    loops: tuple[Loop, ...] = ()
    conditions: tuple[Expr, ...] = ()

    def within(self, loops: Iterable[Loop], conditions: Iterable[Expr] = ()) -> "_Scope":
        return _Scope(tuple(dict.fromkeys([*self.loops, *loops])), (*self.conditions, *conditions))

    def steps(self, values: Iterable[Expr], axes: Collection[Loop]) -> tuple[Step, ...]:
        """The loops that these values need besides `axes`, and the conditions on those."""
        needed = {index for value in values for index in value.free} - {loop.index for loop in axes}
        for loop in reversed(self.loops):
            needed |= loop.extent.free if loop.index in needed else set()
        steps: list[Step] = [loop for loop in self.loops if loop.index in needed]
        steps += [condition for condition in self.conditions if condition.is_fixed and condition.free <= needed]
        return tuple(steps)


_Sum = Sequence[tuple[_Scope, Monomial]]  # a sum of monomials, each with the loops and conditions around it


class LinearForms:
    """The linear models of a model and its loss, in the parameters that are not frozen.

    `dense` lists, for some sets of sparse features, the ids of those to treat as ordinary columns.

    Attributes:
        models: The linear models that multiply data, or are fitted to a target.
        residuals: The sums of linear models from which a target is subtracted.
        gains: The parameters that scale an input before a weight does.
        feature_weights: The weights of sparse features, as an ordered set.
    """

    def __init__(self, graph: Graph, loss: Formula, frozen: Collection[str], dense: Mapping[str, Array]) -> None:
        self.models: list[LinearModel] = []
        self.residuals: list[Residual] = []
        self.gains: list[InputGain] = []
        starts = {
            parameter.name: parameter.arguments[0]
            for parameter in graph.schema.parameters
            if parameter.start == "constant"
        }
        self._constant_starts = {name: float(start) for name, start in starts.items() if np.ndim(start) == 0 and start}
        self.feature_weights: dict[FeatureWeight, None] = {}
        self._frozen, self._dense, self._expand = frozen, dense, Expander()
        self._outputs = {field.name for field in graph.schema.with_role("output")}
        # Whether the loss also reads the energies of other answers than the labels.
        self._is_contrastive = any(query.over != "truth" for query in loss.queries)
        self._indices: dict[Any, Index] = {}
        self._label_indices: set[Index] = set()  # the indices that stand for the values of discrete variables
        self._truths: dict[Stored, Stored] = {}  # for each real output, the array of its values in the data
        self._seen: dict[Expr | Stored, Residual | None] = {}  # the operands analysed so far, each with its residual
        self._queue: collections.deque[tuple[_Scope, Expr]] = collections.deque()
        energy = [part for term in graph.terms for part in self._expand_term(term.steps, term.body, may_sum=True)]
        self._add_sum(energy, is_energy=True)
        for rule in graph.path_rules:
            steps: list[Step] = [*loops_over(rule.loops), rule.condition]
            self._add_sum(self._expand_term(steps, rule.body, may_sum=False), is_energy=True)
        self._queue.append((_Scope(), unchecked(loss.body)))
        while self._queue and len(self._seen) < _MAX_SUMS:
            self._analyse_operand(*self._queue.popleft())

    def _shared_index(self, key: Any, name: str, extent: Expr) -> Index:
        """Equal keys share an index, so that the terms of different factors can be compared."""
        return self._indices.setdefault((key, extent), Index(name, extent))

    def _expand_term(self, steps: Sequence[Step], body: Expr, may_sum: bool) -> _Sum:
        """The monomials of one term of the energy, in which each discrete variable becomes a loop over its values.

        With `may_sum`, a loop of the term that no variable or condition depends on counts as a sum inside it. So
        `factor f for i in 2: W[y, i] * x[i]` gives the same as `dot(W[y], x)`.
        """
        if not body.depends_on("param"):
            return []
        conditions = [step for step in steps if not isinstance(step, Loop) and step is not ex.TRUE]
        variables = [part for part in ex.parts(body) if part.op == Op.VARIABLE]
        extents = [step.extent for step in steps if isinstance(step, Loop)]
        tied = {index for expr in (*variables, *conditions, *extents) for index in expr.free}
        renamed: dict[Index, Expr] = {}
        loops: list[Loop] = []
        summed = []
        for loop in (step for step in steps if isinstance(step, Loop)):
            extent = unchecked(ex.substitute(loop.extent, renamed))
            if may_sum and loop.index not in tied and not body.depends_on("continuous"):
                summed.append(Loop(loop.index, extent))
            else:
                loops.append(Loop(self._shared_index(len(loops), loop.index.name, extent), extent))
                renamed[loop.index] = ex.index(loops[-1].index)

        def as_index(part: Expr) -> Expr | None:
            if part.op != Op.VARIABLE or part.data.bound is None:
                return None
            label = self._shared_index(part, part.data.name, part.data.bound)
            self._label_indices.add(label)
            loops.append(Loop(label, label.extent))
            return ex.index(label)

        body = ex.rewrite(unchecked(ex.substitute(body, renamed)), as_index)
        scope = _Scope(tuple(loops), tuple(unchecked(ex.substitute(condition, renamed)) for condition in conditions))
        return [
            (scope, dataclasses.replace(monomial, summed=(*summed, *monomial.summed)))
            for monomial in self._expand(body)
        ]

    def _analyse_operand(self, scope: _Scope, expr: Expr) -> Residual | None:
        """Records the linear models in a nonlinear function's operand, once. Returns its residual, if it is one."""
        if expr not in self._seen:
            self._seen[expr] = None
            monomials = self._expand(expr)
            learned = [factor for monomial in monomials for factor in monomial.factors if factor.depends_on("param")]
            # A rectifier passes its operand on wherever it can meet a target, so that operand has the target's scale.
            last = inline_lets(learned[0]) if len(learned) == 1 < len(monomials) else expr
            if is_rectified := last is not expr and last.op in (Op.RELU, Op.SOFTPLUS):
                monomials = [
                    part
                    for monomial in monomials
                    for part in monomial.replacing(learned[0], self._expand(last.args[0]))
                ]
            residual = self._seen[expr] = self._add_sum([(scope, monomial) for monomial in monomials], is_energy=False)
            if residual and is_rectified and last.op == Op.SOFTPLUS:
                residual.min_size = 1
        return self._seen[expr]

    def _enqueue_operands(self, scope: _Scope, factor: Expr) -> None:
        """Queues the operands of a factor that is nonlinear in the parameters."""
        if self._expand(factor) != [Monomial((factor,))]:
            self._queue.append((scope, factor))
        elif is_let(factor):
            self._queue.append((_Scope(loops_over(factor.data.axes)), unchecked(factor.data.content)))
        else:
            scope = scope.within([Loop(factor.data, factor.args[0])] if factor.op in ex.BINDERS else [])
            self._queue += [(scope, arg) for arg in factor.args if arg.depends_on("param")]

    def _with_true_outputs(self, expr: Expr) -> Expr:
        """The expression with each real output replaced by its value in the data."""

        def rule(part: Expr) -> Expr | None:
            if not part.depends_on("continuous"):
                return part
            if is_let(part):
                return self._with_true_outputs(unchecked(ex.let_body(part)))
            if part.op == Op.READ and part.data.role == "continuous" and part.data.name in self._outputs:
                truth = self._truths.setdefault(part.data, dataclasses.replace(part.data, role="truth"))
                return ex.read(truth, *part.args)
            return None

        return ex.rewrite(expr, rule)

    def _add_sum(self, monomials: _Sum, is_energy: bool) -> Residual | None:
        """Sorts the monomials of one sum into linear models and a target, and records them.

        Returns the residual, if the sum has a target that depends on the data and is not the energy itself.
        """
        # Weights form one linear model if they have the same loops, conditions, other factors and outputs.
        groups: dict[Any, dict[Expr, Weight]] = collections.defaultdict(dict)
        scopes: dict[Any, _Scope] = {}
        target, target_scope = ex.const(0.0), _Scope()
        for outer, monomial in monomials:
            guards = [factor for factor in monomial.factors if factor.kind == "bool"]
            scope = outer.within([*monomial.minimised, *monomial.summed])
            learned = [factor for factor in monomial.factors if factor.depends_on("param")]
            for factor in (factor for factor in learned if not is_parameter(factor)):
                self._enqueue_operands(scope.within((), guards), factor)
            self._note_residual_power(scope.within((), guards), monomial.factors, is_energy)
            # In the energy itself a real output multiplies weights and biases alike, as a label does.
            factors = [
                factor if is_energy or factor in learned else self._with_true_outputs(factor)
                for factor in monomial.factors
            ]
            # A monomial without parameters belongs to the target.
            if not learned and all(factor.is_fixed for factor in factors):
                target = ex.apply(Op.SUBTRACT, target, _sum_of_product(factors, monomial.summed))
                target_scope = outer.within([*target_scope.loops, *monomial.minimised])
            for weight, multipliers in self._weights_of_product(scope, factors, learned, monomial.summed, is_energy):
                read = weight.read
                outputs = frozenset((arg, read.data.axes[read.args.index(arg)].extent) for arg in weight.outputs)
                loops = frozenset(loop for loop in outer.loops if loop.index not in self._label_indices)
                key = (loops, frozenset(outer.conditions), multipliers), outputs
                if known := groups[key].get(weight.read):
                    coefficient = ex.apply(Op.ADD, known.coefficient, weight.coefficient)
                    weight = dataclasses.replace(known, coefficient=coefficient)
                groups[key][weight.read] = weight
                scopes[key] = scopes.get(key, scope).within(scope.loops)
        models = [self._linear_model(key, groups, scopes[key]) for key in groups]
        if is_energy or not models or not target.depends_on(*_DATA):
            self.models += [model for model in models if any(w.coefficient.depends_on(*_DATA) for w in model.weights)]
            return None
        self.models += models
        all_outputs = {arg for model in models for arg in model.weights[0].outputs}
        axes = tuple(loop for loop in target_scope.loops if _is_axis(loop, all_outputs, target.free))
        self.residuals.append(Residual(Columns(target, target_scope.steps([target], axes), axes), models))
        return self.residuals[-1]

    def _weights_of_product(
        self, scope: _Scope, factors: Sequence[Expr], learned: Sequence[Expr], summed: Sequence[Loop], is_energy: bool
    ) -> list[tuple[Weight, frozenset[Expr]]]:
        """The weights in one monomial, each with the factors that multiply it besides its coefficient.

        `learned` are the factors that depend on parameters. Any gains among them are recorded, and are replaced by
        their starting values in the coefficient.
        """
        reads = [factor for factor in learned if is_parameter(factor) and factor.data.name not in self._frozen]
        if not reads:
            return []
        fixed = [factor for factor in factors if factor.is_fixed]
        data = [factor for factor in fixed if factor.depends_on(*_DATA) or not factor.free & self._label_indices]
        starts = {factor: self._constant_starts.get(factor.data.name) for factor in learned if is_parameter(factor)}
        # In a product of parameters, the weight is one that is no gain and shares most indices with the data.
        read = max(reads, key=lambda read: (not starts[read], sum(len(read.free & other.free) for other in data)))
        gains = [factor for factor in starts if starts[factor] and factor is not read and _reads_columns(data)]
        others = frozenset(factor for factor in factors if factor not in (*data, read, *gains))
        for gain in gains:
            if gain in reads:
                value = _sum_of_product(data, ())
                axes = tuple(loop for loop in scope.loops if _is_axis(loop, gain.args, value.free))
                self.gains.append(InputGain(gain, Columns(value, scope.steps([value], axes), axes)))
        data += [ex.const(starts[gain]) for gain in gains]
        return [(weight, others | more) for weight, more in self._weights(read, data, others, summed, is_energy)]

    def _weights(
        self, read: Expr, data: Sequence[Expr], others: Collection[Expr], summed: Sequence[Loop], is_energy: bool
    ) -> list[tuple[Weight, frozenset[Expr]]]:
        """The weights for the parameter `read` times the `data` factors and the `others`, over the `summed` loops.

        Each comes with any factors that keep it out of the linear model of dense columns.
        """
        features = next((factor for factor in data if factor.op == Op.READ and factor.data.role == "features"), None)
        if features is not None:
            return self._feature_weights(read, features, [factor for factor in data if factor is not features], summed)
        needed = {index for factor in data for index in factor.free}
        columns = [loop for loop in summed if _is_static(loop) and loop.index in needed and _is_column(read, loop)]
        kept = read.free.union(*(factor.free for factor in others))
        coefficient = _sum_of_product(data, [loop for loop in summed if loop.index not in kept])
        if is_energy and self._is_contrastive and read.free.isdisjoint(self._label_indices):
            # A contrastive loss cancels whatever all labels have in common, so subtract the first label's.
            labels = dict.fromkeys(coefficient.free & self._label_indices, ex.ZERO)
            if labels and all(factor.free.isdisjoint(self._label_indices) for factor in others):
                coefficient = ex.apply(Op.SUBTRACT, coefficient, ex.substitute(coefficient, labels))
        # All reads of a parameter get the same column indices, so that their coefficients can be added.
        shared = [
            Loop(self._shared_index((read.data, n), c.index.name, c.extent), c.extent) for n, c in enumerate(columns)
        ]
        renamed = {old.index: ex.index(new.index) for old, new in zip(columns, shared, strict=True)}
        return [(Weight(ex.substitute(read, renamed), ex.substitute(coefficient, renamed), tuple(shared)), frozenset())]

    def _feature_weights(
        self, read: Expr, features: Expr, data: Sequence[Expr], summed: Sequence[Loop]
    ) -> list[tuple[Weight, frozenset[Expr]]]:
        """`_weights` for sparse features. Those that count as dense also give a weight with ordinary columns."""
        feature, name = features.args[-1], features.data.name
        if feature not in read.args:
            return []
        self.feature_weights[FeatureWeight(read.data.name, read.args.index(feature), name)] = None
        found = [(Weight(read, ex.const(1.0), ()), frozenset([features]))]
        if name in self._dense:
            ids = np.asarray(self._dense[name], np.int64)
            column = self._shared_index(name, "column", ex.const(len(ids)))
            chosen = ex.read(Stored("literal", "dense", (column,), "int", content=ids), ex.index(column))
            is_chosen = ex.cast(ex.apply(Op.EQUAL, feature, chosen), "real")
            value = ex.reduce(Op.SUM, feature.data, ex.apply(Op.MULTIPLY, features, is_chosen))
            read = ex.substitute(read, {feature.data: chosen})
            other_loops = [loop for loop in summed if loop.index not in {*read.free, feature.data}]
            value = _sum_of_product([value, *data], other_loops)
            found.append((Weight(read, value, (Loop(column, column.extent),)), frozenset()))
        return found

    def _linear_model(self, key: Any, groups: Mapping[Any, Mapping[Expr, Weight]], scope: _Scope) -> LinearModel:
        """The model of one group of weights. If it has no bias, it borrows one from a group with further outputs."""
        (context, outputs), weights = key, tuple(groups[key].values())
        wider = (w for (c, r), group in groups.items() if c == context and r > outputs for w in group.values())
        has_bias = any(weight.is_bias for weight in weights)
        bias = None if has_bias else next((weight for weight in wider if weight.is_bias), None)
        values = [weight.coefficient for weight in weights]
        needed = {index for value in values for index in value.free}
        output_loops = tuple(loop for loop in scope.loops if _is_axis(loop, weights[0].outputs, needed))
        steps = scope.steps(values, [*output_loops, *(loop for weight in weights for loop in weight.columns)])
        design = [
            Columns(weight.coefficient, steps, (*output_loops, *weight.columns))
            for weight in (*weights, bias)
            if weight
        ]
        return LinearModel(weights, tuple(design), output_loops, context[2], bias)

    def _note_residual_power(self, scope: _Scope, factors: Sequence[Expr], is_energy: bool) -> None:
        """If the product holds a power of one residual, records its coefficient or the parameters that scale it."""
        powers = collections.Counter[Expr]()
        for factor in (part for part in factors if part.depends_on("param")):
            base, power = _as_power(factor)
            powers[base] += power  # type: ignore[assignment]
        sums = [base for base in powers if base.op != Op.EXP and not is_parameter(base)]
        if len(sums) != 1 or not sums[0].depends_on("input", "truth", "continuous") or len(self._seen) > _MAX_SUMS:
            return
        power = powers.pop(sums[0])
        is_square = is_energy and power == 2
        if not (powers or is_square) or (residual := self._analyse_operand(scope, sums[0])) is None:
            return
        if not powers:
            residual.square_coefficient, labels = abs(_constant(factors)), list(sums[0].free & self._label_indices)
            if self._is_contrastive and len(labels) == 1 and not residual.target.value.depends_on("truth"):
                residual.compared_over = labels[0]
        for base, exponent in powers.items():
            inside = self._expand(base.args[0]) if base.op == Op.EXP else [Monomial((base,))]
            reads = [factor for monomial in inside for factor in monomial.factors if factor.op != Op.CONST]
            if len(inside) != 1 or len(reads) != 1 or not is_parameter(reads[0]) or reads[0].data.name in self._frozen:
                continue
            if total_exponent := exponent * _constant(inside[0].factors):
                residual.scales.append(ResidualScale(reads[0], -power / total_exponent, base.op == Op.EXP))


def _as_power(factor: Expr) -> tuple[Expr, float]:
    """The base and the exponent of a factor, ignoring `abs`."""
    if factor.op == Op.POWER and factor.args[1].op == Op.CONST:
        base, power = _as_power(factor.args[0])
        return base, power * factor.args[1].data
    return _as_power(factor.args[0]) if factor.op == Op.ABS else (factor, 1)


def _reads_columns(factors: Sequence[Expr]) -> bool:
    """Whether the product depends on dense data, and on no sparse features."""
    has_features = any(factor.op == Op.READ and factor.data.role == "features" for factor in factors)
    return not has_features and any(factor.depends_on(*_DATA) for factor in factors)


def _constant(factors: Sequence[Expr]) -> float:
    return float(math.prod(factor.data for factor in factors if factor.op == Op.CONST))


def _sum_of_product(factors: Sequence[Expr], loops: Sequence[Loop]) -> Expr:
    """The product, summed over the loops. Guards become an `if`, since what they skip may be NaN."""
    value = ex.product([ex.const(1.0), *(ex.cast(factor, "real") for factor in factors if factor.kind != "bool")])
    value = ex.choose(ex.all_of([factor for factor in factors if factor.kind == "bool"]), value, ex.const(0.0))
    for loop in reversed(loops):
        value = ex.reduce(Op.SUM, loop.index, value, loop.extent)
    return value


def _is_static(loop: Loop) -> bool:
    """Whether the loop has the same extent in every sample."""
    return loop.extent.op in (Op.CONST, Op.EXTENT, Op.LABEL_COUNT)


def _is_axis(loop: Loop, outputs: Collection[Expr], needed: Collection[Index]) -> bool:
    """Whether the loop has a fixed extent, is one of the outputs, and is among the indices that the data needs."""
    return _is_static(loop) and ex.index(loop.index) in outputs and loop.index in needed


def _is_column(read: Expr, loop: Loop) -> bool:
    """Whether the loop's index, by arithmetic on it alone, picks among the parameter's entries."""
    parts = [part for arg in read.args if loop.index in arg.free for part in ex.parts(arg)]
    is_arithmetic = all(part.op in (Op.INDEX, Op.CONST, *ex.ELEMENTWISE) for part in parts)
    return bool(parts) and is_arithmetic and all(part.free <= {loop.index} for part in parts)
