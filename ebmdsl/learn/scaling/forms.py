"""Where a model's parameters meet its data.

The energy is a sum that is linear in some parameters, and so is each operand of a nonlinear function in it, such as a
layer's input to `tanh` or the residual in a square. In such a sum a parameter either multiplies data, as the weight
of a column does, or is added to data, as the mean of a target is. This module finds both cases in the expressions.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import unchecked
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored
from ebmdsl.compiler.semantics.graph import Formula, Graph, Loop, Step
from ebmdsl.learn.scaling.monomials import Expander, Monomial, is_let, is_parameter, written_out

_MOST_SUMS = 4000
_DATA = ("input", "truth")


@dataclass(frozen=True)
class Columns:
    """Data as a matrix: `value`, with a row for each instance of `steps` and a column for all values of `axes`."""

    value: Expr
    steps: tuple[Step, ...]
    axes: tuple[Loop, ...]

    @property
    def is_padded(self) -> bool:
        """Whether it is 0 at some positions whatever the data, as the taps of a convolution are at the border."""
        return any(p.op == "if" and p.args[0].is_structural and ex.is_const(p.args[2], 0) for p in ex.parts(self.value))


@dataclass(frozen=True)
class Weight:
    """A read of a parameter, times a `coefficient` that the data decides."""

    read: Expr
    coefficient: Expr
    columns: tuple[Loop, ...]  # the indices that the sum runs over, and that both of those depend on

    @property
    def rows(self) -> tuple[Expr, ...]:
        """The other indices of the read, such as the label or the unit of a layer."""
        return rows_of(self.read, self.columns)

    @property
    def is_bias(self) -> bool:
        return not self.coefficient.free and not self.coefficient.depends_on(*_DATA)


def rows_of(read: Expr, columns: Sequence[Loop] = ()) -> tuple[Expr, ...]:
    """The read's distinct indices, but for constants and those that the columns decide."""
    indices = {loop.index for loop in columns}
    return tuple(dict.fromkeys(a for a in read.args if a.op != "const" and not (a.free and a.free <= indices)))


@dataclass(frozen=True)
class LinearModel:
    """Weights that are added up and have the same rows. Each row is a linear model on the same design matrix."""

    weights: tuple[Weight, ...]
    design: tuple[Columns, ...]  # of each weight; its axes are `separate`, and then the weight's columns
    separate: tuple[Loop, ...]  # the rows that the data depends on too, which have design matrices of their own
    factors: frozenset[Expr]  # what else multiplies it: labels, guards on them, and learned values
    bias: Weight | None = None  # one with further rows, as `b[y, z]` beside `W[y]`; its design comes last


@dataclass(frozen=True)
class Multiplier:
    """A parameter that scales a residual. It belongs near spread ** power, or the logarithm of that."""

    read: Expr
    power: float
    is_logarithm: bool


@dataclass
class Residual:
    """A sum of some linear models, less a target. The target's axes are rows of the models."""

    target: Columns
    models: Sequence[LinearModel]
    multipliers: list[Multiplier] = field(default_factory=list)
    least_size: float = 0  # below which the models are not linear in the target
    stiffness: float | None = None  # c, if the energy holds c times its square
    compared_over: Index | None = None  # the discrete variable across whose values the loss compares that square

    @property
    def is_sensitive(self) -> bool:
        """Whether it has a learned width or several centres, as a mixture has. Its start then decides where it ends."""
        axes = {ex.index(axis.index) for axis in self.target.axes}
        has_centres = any(own.is_bias and {*own.rows} - axes for model in self.models for own in model.weights)
        return bool(self.multipliers) or (has_centres and not self.compared_over)


@dataclass(frozen=True)
class Gain:
    """A parameter that starts at a constant, and multiplies data on its way to a weight: s in `G(s * x)`."""

    read: Expr
    columns: Columns


@dataclass(frozen=True)
class FeatureWeight:
    parameter: str
    axis: int
    features: str


@dataclass(frozen=True)
class _Scope:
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
        return (*steps, *(own for own in self.conditions if own.is_fixed and own.free <= needed))


_Sum = Sequence[tuple[_Scope, Monomial]]


class Forms:
    """The linear models and residuals of a model and its loss, in the parameters that are not frozen."""

    def __init__(self, graph: Graph, loss: Formula, frozen: Collection[str], dense: Mapping[str, Array]) -> None:
        """`dense` lists, for some sets of features, those to treat as columns like any other."""
        self.models: list[LinearModel] = []  # those that meet data
        self.residuals: list[Residual] = []
        self.gains: list[Gain] = []
        starts = {own.name: own.arguments[0] for own in graph.schema.parameters if own.start == "constant"}
        self._constant_starts = {name: float(own) for name, own in starts.items() if np.ndim(own) == 0 and own}
        self.feature_weights: dict[FeatureWeight, None] = {}
        self._frozen, self._dense, self._expand = frozen, dense, Expander()
        self._outputs = {own.name for own in graph.schema.with_role("output")}
        self._compares = any(query.over != "truth" for query in loss.queries)
        self._indices: dict[Any, Index] = {}
        self._labels: set[Index] = set()
        self._truths: dict[Stored, Stored] = {}
        self._seen: dict[Expr | Stored, Residual | None] = {}
        self._waiting: collections.deque[tuple[_Scope, Expr]] = collections.deque()
        energy = [part for term in graph.terms for part in self._term(term.steps, term.body, may_sum=True)]
        self._add_sum(energy, is_energy=True)
        with_terms = {term.rule for term in graph.terms}
        for rule in (rule for rule in graph.rules if graph.lattice and rule not in with_terms):
            steps: list[Step] = [*(Loop(axis, axis.extent) for axis in rule.loops), rule.condition]
            self._add_sum(self._term(steps, rule.body, may_sum=False), is_energy=True)
        self._waiting.append((_Scope(), unchecked(loss.body)))
        while self._waiting and len(self._seen) < _MOST_SUMS:
            self._operand(*self._waiting.popleft())

    def _index(self, key: Any, name: str, extent: Expr) -> Index:
        """Equal keys share an index, so that the terms of different factors can be compared."""
        return self._indices.setdefault((key, extent), Index(name, extent))

    def _term(self, steps: Sequence[Step], body: Expr, may_sum: bool) -> _Sum:
        """Each discrete variable becomes a loop over its values."""
        if not body.depends_on("param"):
            return []
        conditions = [step for step in steps if not isinstance(step, Loop) and step is not ex.TRUE]
        variables = [part for part in ex.parts(body) if part.op == "variable"]
        extents = [step.extent for step in steps if isinstance(step, Loop)]
        tied = {index for own in (*variables, *conditions, *extents) for index in own.free}
        renamed: dict[Index, Expr] = {}
        loops: list[Loop] = []
        summed = []
        for loop in (step for step in steps if isinstance(step, Loop)):
            extent = unchecked(ex.substitute(loop.extent, renamed))
            if may_sum and loop.index not in tied and not body.depends_on("continuous"):
                summed.append(Loop(loop.index, extent))
            else:
                loops.append(Loop(self._index(len(loops), loop.index.name, extent), extent))
                renamed[loop.index] = ex.index(loops[-1].index)

        def as_index(part: Expr) -> Expr | None:
            if part.op != "variable" or part.data.bound is None:
                return None
            label = self._index(part, part.data.name, part.data.bound)
            self._labels.add(label)
            loops.append(Loop(label, label.extent))
            return ex.index(label)

        body = ex.rewrite(unchecked(ex.substitute(body, renamed)), as_index)
        scope = _Scope(tuple(loops), tuple(unchecked(ex.substitute(own, renamed)) for own in conditions))
        return [(scope, dataclasses.replace(own, summed=(*summed, *own.summed))) for own in self._expand(body)]

    def _operand(self, scope: _Scope, expr: Expr) -> Residual | None:
        """Takes the expression as a sum of its own."""
        if expr not in self._seen:
            self._seen[expr] = None
            monomials = self._expand(expr)
            learned = [factor for own in monomials for factor in own.factors if factor.depends_on("param")]
            # A rectifier passes its operand on wherever it can meet a target, so that operand has the target's scale.
            last = written_out(learned[0]) if len(learned) == 1 < len(monomials) else expr
            if is_rectified := last is not expr and last.op in ("relu", "softplus"):
                monomials = [
                    part for own in monomials for part in own.replacing(learned[0], self._expand(last.args[0]))
                ]
            residual = self._seen[expr] = self._add_sum([(scope, own) for own in monomials], is_energy=False)
            if residual and is_rectified and last.op == "softplus":
                residual.least_size = 1
        return self._seen[expr]

    def _look_into(self, scope: _Scope, factor: Expr) -> None:
        """For a factor that depends on parameters, and is not one."""
        if self._expand(factor) != [Monomial((factor,))]:
            self._waiting.append((scope, factor))
        elif is_let(factor):
            loops = tuple(Loop(axis, axis.extent) for axis in factor.data.axes)
            self._waiting.append((_Scope(loops), unchecked(factor.data.content)))
        else:
            scope = scope.within([Loop(factor.data, factor.args[0])] if factor.op in ex.BINDERS else [])
            self._waiting += [(scope, arg) for arg in factor.args if arg.depends_on("param")]

    def _observed(self, expr: Expr) -> Expr:
        """With the given values of real outputs in place of the variables."""

        def rule(part: Expr) -> Expr | None:
            if not part.depends_on("continuous"):
                return part
            if is_let(part):
                return self._observed(unchecked(ex.let_body(part)))
            if part.op == "read" and part.data.role == "continuous" and part.data.name in self._outputs:
                truth = self._truths.setdefault(part.data, dataclasses.replace(part.data, role="truth"))
                return ex.read(truth, *part.args)
            return None

        return ex.rewrite(expr, rule)

    def _add_sum(self, monomials: _Sum, is_energy: bool) -> Residual | None:
        groups: dict[Any, dict[Expr, Weight]] = collections.defaultdict(dict)
        scopes: dict[Any, _Scope] = {}
        target, target_scope = ex.const(0.0), _Scope()
        for outer, monomial in monomials:
            guards = [own for own in monomial.factors if own.kind == "bool"]
            scope = outer.within([*monomial.minimised, *monomial.summed])
            learned = [own for own in monomial.factors if own.depends_on("param")]
            for factor in (own for own in learned if not is_parameter(own)):
                self._look_into(scope.within((), guards), factor)
            self._note_residual(scope.within((), guards), monomial.factors, is_energy)
            # In the energy itself a real output multiplies weights and biases alike, as a label does.
            factors = [own if is_energy or own in learned else self._observed(own) for own in monomial.factors]
            data = [own for own in factors if own.is_fixed and (own.depends_on(*_DATA) or not own.free & self._labels)]
            if not learned and all(own.is_fixed for own in factors):
                target = ex.apply("subtract", target, _total(factors, monomial.summed))
                target_scope = outer.within([*target_scope.loops, *monomial.minimised])
            reads = [own for own in learned if is_parameter(own) and own.data.name not in self._frozen]
            if not reads:
                continue
            starts = {own: self._constant_starts.get(own.data.name) for own in learned if is_parameter(own)}
            read = max(reads, key=lambda own: (not starts[own], sum(len(own.free & other.free) for other in data)))
            gains = [own for own in starts if starts[own] and own is not read and _reads_columns(data)]
            others = frozenset(own for own in factors if own not in (*data, read, *gains))
            for gain in (own for own in gains if own in reads):
                value = _total(data, ())
                axes = tuple(loop for loop in scope.loops if _is_axis(loop, gain.args, value.free))
                self.gains.append(Gain(gain, Columns(value, scope.steps([value], axes), axes)))
            data += [ex.const(starts[own]) for own in gains]
            for weight, apart in self._weights(read, data, others, monomial.summed, is_energy):
                rows = frozenset((arg, read.data.axes[weight.read.args.index(arg)].extent) for arg in weight.rows)
                loops = frozenset(loop for loop in outer.loops if loop.index not in self._labels)
                key = (loops, frozenset(outer.conditions), others | apart), rows
                if known := groups[key].get(weight.read):
                    coefficient = ex.apply("add", known.coefficient, weight.coefficient)
                    weight = dataclasses.replace(known, coefficient=coefficient)
                groups[key][weight.read] = weight
                scopes[key] = scopes.get(key, scope).within(scope.loops)
        models = [self._model(key, groups, scopes[key]) for key in groups]
        if is_energy or not models or not target.depends_on(*_DATA):
            self.models += [own for own in models if any(w.coefficient.depends_on(*_DATA) for w in own.weights)]
            return None
        self.models += models
        all_rows = {arg for model in models for arg in model.weights[0].rows}
        axes = tuple(loop for loop in target_scope.loops if _is_axis(loop, all_rows, target.free))
        self.residuals.append(Residual(Columns(target, target_scope.steps([target], axes), axes), models))
        return self.residuals[-1]

    def _weights(
        self, read: Expr, data: Sequence[Expr], others: Collection[Expr], summed: Sequence[Loop], is_energy: bool
    ) -> list[tuple[Weight, frozenset[Expr]]]:
        """Each with the factors that set it apart from the weights of dense columns."""
        features = next((own for own in data if own.op == "read" and own.data.role == "features"), None)
        if features is not None:
            return self._feature_weights(read, features, [own for own in data if own is not features], summed)
        needed = {index for own in data for index in own.free}
        columns = [loop for loop in summed if _is_static(loop) and loop.index in needed and _is_column(read, loop)]
        kept = read.free.union(*(own.free for own in others))
        coefficient = _total(data, [loop for loop in summed if loop.index not in kept])
        if is_energy and self._compares and read.free.isdisjoint(self._labels):
            # What every label pays alike cancels in the loss.
            labels = dict.fromkeys(coefficient.free & self._labels, ex.ZERO)
            if labels and all(own.free.isdisjoint(self._labels) for own in others):
                coefficient = ex.apply("subtract", coefficient, ex.substitute(coefficient, labels))
        shared = [Loop(self._index((read.data, n), c.index.name, c.extent), c.extent) for n, c in enumerate(columns)]
        renamed = {old.index: ex.index(new.index) for old, new in zip(columns, shared, strict=True)}
        return [(Weight(ex.substitute(read, renamed), ex.substitute(coefficient, renamed), tuple(shared)), frozenset())]

    def _feature_weights(
        self, read: Expr, features: Expr, data: Sequence[Expr], summed: Sequence[Loop]
    ) -> list[tuple[Weight, frozenset[Expr]]]:
        feature, name = features.args[-1], features.data.name
        if feature not in read.args:
            return []
        self.feature_weights[FeatureWeight(read.data.name, read.args.index(feature), name)] = None
        found = [(Weight(read, ex.const(1.0), ()), frozenset([features]))]
        if name in self._dense:
            ids = np.asarray(self._dense[name], np.int64)
            column = self._index(name, "column", ex.const(len(ids)))
            chosen = ex.read(Stored("literal", "dense", (column,), "int", content=ids), ex.index(column))
            picked = ex.cast(ex.apply("equal", feature, chosen), "real")
            value = ex.reduce("sum", feature.data, ex.apply("multiply", features, picked))
            read = ex.substitute(read, {feature.data: chosen})
            value = _total([value, *data], [own for own in summed if own.index not in {*read.free, feature.data}])
            found.append((Weight(read, value, (Loop(column, column.extent),)), frozenset()))
        return found

    def _model(self, key: Any, groups: Mapping[Any, Mapping[Expr, Weight]], scope: _Scope) -> LinearModel:
        (context, rows), weights = key, tuple(groups[key].values())
        wider = (w for (c, r), group in groups.items() if c == context and r > rows for w in group.values())
        bias = None if any(own.is_bias for own in weights) else next((own for own in wider if own.is_bias), None)
        values = [own.coefficient for own in weights]
        needed = {index for value in values for index in value.free}
        separate = tuple(loop for loop in scope.loops if _is_axis(loop, weights[0].rows, needed))
        steps = scope.steps(values, [*separate, *(loop for own in weights for loop in own.columns)])
        design = [Columns(own.coefficient, steps, (*separate, *own.columns)) for own in (*weights, bias) if own]
        return LinearModel(weights, tuple(design), separate, context[2], bias)

    def _note_residual(self, scope: _Scope, factors: Sequence[Expr], is_energy: bool) -> None:
        """For a product that holds a power of one residual: what the other factors say of its scale."""
        powers = collections.Counter[Expr]()
        for factor in (own for own in factors if own.depends_on("param")):
            base, power = _as_power(factor)
            powers[base] += power  # type: ignore[assignment]
        sums = [base for base in powers if base.op != "exp" and not is_parameter(base)]
        if len(sums) != 1 or not sums[0].depends_on("input", "truth", "continuous") or len(self._seen) > _MOST_SUMS:
            return
        power = powers.pop(sums[0])
        is_square = is_energy and power == 2
        if not (powers or is_square) or (residual := self._operand(scope, sums[0])) is None:
            return
        if not powers:
            residual.stiffness, labels = abs(_constant(factors)), list(sums[0].free & self._labels)
            if self._compares and len(labels) == 1 and not residual.target.value.depends_on("truth"):
                residual.compared_over = labels[0]
        for base, own in powers.items():
            inside = self._expand(base.args[0]) if base.op == "exp" else [Monomial((base,))]
            reads = [factor for monomial in inside for factor in monomial.factors if factor.op != "const"]
            if len(inside) != 1 or len(reads) != 1 or not is_parameter(reads[0]) or reads[0].data.name in self._frozen:
                continue
            if times := own * _constant(inside[0].factors):
                residual.multipliers.append(Multiplier(reads[0], -power / times, base.op == "exp"))


def _as_power(factor: Expr) -> tuple[Expr, float]:
    """Up to its sign."""
    if factor.op == "power" and factor.args[1].op == "const":
        base, power = _as_power(factor.args[0])
        return base, power * factor.args[1].data
    return _as_power(factor.args[0]) if factor.op == "abs" else (factor, 1)


def _reads_columns(factors: Sequence[Expr]) -> bool:
    has_features = any(own.op == "read" and own.data.role == "features" for own in factors)
    return not has_features and any(own.depends_on(*_DATA) for own in factors)


def _constant(factors: Sequence[Expr]) -> float:
    return float(math.prod(factor.data for factor in factors if factor.op == "const"))


def _total(factors: Sequence[Expr], loops: Sequence[Loop]) -> Expr:
    """What a guard skips may be NaN, so it is not multiplied by 0."""
    value = ex.product([ex.const(1.0), *(ex.cast(own, "real") for own in factors if own.kind != "bool")])
    value = ex.choose(ex.all_of([own for own in factors if own.kind == "bool"]), value, ex.const(0.0))
    for loop in reversed(loops):
        value = ex.reduce("sum", loop.index, value, loop.extent)
    return value


def _is_static(loop: Loop) -> bool:
    return loop.extent.op in ("const", "extent", "label_count")


def _is_axis(loop: Loop, rows: Collection[Expr], needed: Collection[Index]) -> bool:
    return _is_static(loop) and ex.index(loop.index) in rows and loop.index in needed


def _is_column(read: Expr, loop: Loop) -> bool:
    """Whether the loop's index, by arithmetic on it alone, picks among the parameter's entries."""
    parts = [part for arg in read.args if loop.index in arg.free for part in ex.parts(arg)]
    is_arithmetic = all(part.op in ("index", "const", *ex.ELEMENTWISE) for part in parts)
    return bool(parts) and is_arithmetic and all(part.free <= {loop.index} for part in parts)
