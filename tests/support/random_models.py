"""Random well-typed models. Every piece is written twice: as .ebm for the compiler, and as plain Python for the judge
in judges.py. In the Python a label is its place in its domain.

These have discrete variables and short axes. random_nets.py adds long axes and nets, and random_reals.py real ones.
"""

import math
import random
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

MOST_CONFIGURATIONS = 150
WORDS = ["a", "The", "the", "cat", "Cat", "42"]
DOMAINS = [[0], [0, 1], [0, 1], [0, 1, 2], [0, 1, 2, 3, 4], ["lo", "hi"], ["O", "B", "I"], [-1, 1], [7, -2, 3]]
SHAPES = [(), (), ("T",), ("T",), ("T",), (2,), (3,), ("N",), ("T", "N"), ("T", 2)]
# In Python, `{0}` is a number. The first are bounded, so that nesting them keeps energies moderate.
UNARY = {
    "tanh({0})": "math.tanh({0})",
    "sin({0})": "math.sin({0})",
    "cos({0})": "math.cos({0})",
    "sigmoid({0})": "(1 + math.tanh({0} / 2)) / 2",
    "exp(-abs({0}))": "math.exp(-abs({0}))",
    "-{0}": "-{0}",
    "abs({0})": "abs({0})",
    "relu({0})": "max({0}, 0)",
    "softplus({0})": "np.logaddexp(0, {0})",
    "log(1 + {0} ** 2)": "math.log(1 + {0} ** 2)",
    "sqrt(1 + {0} ** 2)": "math.sqrt(1 + {0} ** 2)",
}
BINARY = ["{} + {}", "{} + {}", "{} - {}", "{} * {}", "{} * {}", "{} / (2 + {} ** 2)", "min({}, {})", "max({}, {})"]
WHOLE_BINARY = ["{} + {}", "{} - {}", "{} * {}", "abs({} - {})", "({} + {}) % 3", "({} - {}) // 2", "min({}, {})"]
# Each with the queries of `Judge`.
LOSSES = {
    "nll()": "soft(truth, 1) - soft(every, 1)",
    "nll(beta = 0.4)": "soft(truth, 0.4) - soft(every, 0.4)",
    "mee(beta = 2)": "1 - math.exp(-2 * (soft(truth, 2) - soft(every, 2)))",
    "free_energy_loss(1.5)": "soft(truth, 1.5)",
    "perceptron()": "soft(truth, inf) - soft(every, inf)",
    "structured_hinge()": "soft(truth, inf) - soft(every, inf, -hamming)",
    "softmax_margin()": "soft(truth, 1) - soft(every, 1, -hamming)",
    "softmax_margin(beta = 2, cost = price)": "soft(truth, 2) - soft(every, 2, -price)",
    "hinge(m = 3)": "max(0, 3 + soft(truth, inf) - soft(wrong, inf))",
    "log_loss()": "np.logaddexp(0, soft(truth, inf) - soft(wrong, inf))",
    "sigmoid(softmin(E over truth) - softmin(E over wrong, 0.7))": "(1 + math.tanh((soft(truth, 1) - soft(wrong, 0.7)) / 2)) / 2",  # noqa: E501
    "s * (min(E + 0.5 * price over all) - softmin(E - hamming over all))": "s * (soft(every, inf, price / 2) - soft(every, 1, -hamming))",  # noqa: E501
}


class Code(NamedTuple):
    ebm: str
    python: str


def same(text):
    return Code(text, text)


def joined(ebm, *parts, python=None):
    """In brackets, so that the result can stand anywhere."""
    python = python or ebm
    return Code(f"({ebm.format(*(p.ebm for p in parts))})", f"({python.format(*(p.python for p in parts))})")


class Variable(NamedTuple):
    name: str
    role: str
    shape: tuple
    type: str  # a domain, or the size T


class Rule(NamedTuple):
    loops: dict  # each index and its extent
    python: str


@dataclass
class Scope:
    """What an expression may read."""

    indices: dict = field(default_factory=dict)
    inner: frozenset = frozenset()  # of comprehensions, where leaving a variable is an error and not an edge
    labels: list = field(default_factory=list)  # the reads of variables, each with its type
    pure: bool = False  # no parameters

    def data_only(self):
        return Scope(self.indices, self.inner, [], True)


class RandomModel:
    def __init__(self, seed):
        self.random, self.normal = random.Random(seed), np.random.default_rng(seed).normal
        self.lines, self.params, self.lets, self.factors, self.nets = [], {}, {}, [], {}
        self.domains = {f"D{n}": self._domain() for n in range(self.random.randint(1, 2))}
        self.variables = self._variables()
        self._factors()
        if self.chance(0.3):
            self._long_sum()
        for variable in self.variables:
            self._unary_factor(variable)
        if self.chance(0.3):
            self._forbid()
        self.cost = self._cost()
        self.loss = self.choose(self._losses())
        self.penalised = self.choose(list(self.params))
        self.features = [name for name in "fg" if any(name in axes for axes in self.params.values())]
        self.random.shuffle(self.lines)
        self.source = "\n".join([*self._declarations(), *self.lines, ""])
        self.samples = [self.sample({"T": 3, "N": 1}), self.sample(self._sizes()), self.sample(self._sizes())]

    def choose(self, options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def values(self, type, sizes):
        return self.domains[type] if type in self.domains else list(range(sizes.get(type, type)))

    def shape(self, variable, sizes):
        return tuple(sizes.get(axis, axis) for axis in variable.shape)

    def _count(self, variables, sizes):
        return math.prod(len(self.values(v.type, sizes)) ** math.prod(self.shape(v, sizes)) for v in variables)

    def _domain(self):
        return self.choose(DOMAINS)

    def _losses(self):
        return list(LOSSES)

    def _variables(self):
        while True:
            found = [
                Variable(name, role, self.choose(SHAPES), self.choose(list(self.domains)))
                for name, role, share in [("y", "output", 1), ("u", "output", 0.25), ("z", "latent", 0.35)]
                if self.chance(share)
            ]
            found += [Variable("at", self.choose(["latent", "output"]), (), "T")] * self.chance(0.15)
            if self._count(found, {"T": 3, "N": 1}) <= MOST_CONFIGURATIONS:
                return found

    def _declarations(self):
        yield "size T, N\ninput x[T] : real[2]\ninput v[N] : real\ninput s : real\ninput k[T] : int\ninput p[T] : T"
        yield "input w[T] : text\nconst c = [0.5, -1.5, 2]"
        yield "fn blend(a, b, r = 0.25) = r * a + (1 - r) * tanh(b)"
        for name, values in self.domains.items():
            is_count = values == list(range(len(values)))
            yield f"domain {name} = " + (str(len(values)) if is_count else f"{{{', '.join(map(str, values))}}}")
        for name, role, shape, type in self.variables:
            yield f"{role} {name}{_brackets(shape)} : {type}"
        for name, axes in self.params.items():
            yield f"{'sparse ' * name.startswith('S')}param {name}{_brackets(axes)}"
        if "g" in self.features:
            yield "input g[T] : features"
        if "f" in self.features:
            yield "features f[t in T] = {1, lower(w[t]), (w[t-1], w[t])}"
        yield f"loss {self.loss}\nregularizer 0.1 * sqnorm({self.penalised})"

    def _sizes(self):
        least = int(any(variable.type == "T" for variable in self.variables))
        while True:
            sizes = {"T": self.choose([least, 1, 2, 3, 3, 4, 5]), "N": self.choose([0, 1, 2, 2, 3])}
            if self._count(self.variables, sizes) <= MOST_CONFIGURATIONS:
                return sizes

    def sample(self, sizes):
        steps = range(sizes["T"])
        return {
            "x": self.normal(size=(sizes["T"], 2)),
            "v": self.normal(size=sizes["N"]),
            "s": self.random.uniform(0.5, 1.5),
            "k": [self.random.randrange(3) for _ in steps],
            "p": [self.choose(steps) for _ in steps],
            "w": [self.choose(WORDS) for _ in steps],
            "g": [{word: self.normal() for word in self.random.sample(WORDS, self.choose([0, 1, 3]))} for _ in steps],
        }

    # Statements

    def _add(self, keyword, loops, guard, body):
        head = f" for {', '.join(f'{index} in {extent}' for index, extent in loops.items())}" * bool(loops)
        where = f" where {guard.ebm}" if guard else ""
        self.lines.append(f"{keyword} r{len(self.lines)}{head}{where}: {body.ebm}")
        energy = f"(inf if {body.python} else 0)" if keyword == "forbid" else body.python
        self.factors.append(Rule(loops, f"{energy} if {guard.python} else 0" if guard else energy))

    def _rule_scope(self):
        variables = [self.choose(self.variables) for _ in range(self.choose([1, 2, 2, 2, 3]))]
        extents = {axis for variable in variables for axis in variable.shape if self.chance(0.9)}
        extents |= {self.choose(["T", "T", "N", 2])} if self.chance(0.3) else set()
        scope = Scope({f"i{extent}": extent for extent in sorted(extents, key=str)})
        if self.chance(0.1) and "iT" in scope.indices:
            scope.indices["j"] = "T"
        # All shifts of one rule go the same way, or a short array could have no instance, which is an error.
        step = self.choose([-1, -1, 1])
        for variable in variables:
            indices = [self._variable_index(axis, scope, step) for axis in variable.shape]
            scope.labels.append((_read(variable.name, indices), variable.type))
        return scope

    def _variable_index(self, axis, scope, step):
        own = [index for index, extent in scope.indices.items() if extent == axis]
        if axis == "T" and self.variables[-1].name == "at" and self.chance(0.2):
            return same("at")
        if not own:
            return same(self.choose(["0", f"{axis} - 1"]))
        index = self.choose(own)
        options = [index, index, index, f"{index} + {step}", f"{index} + {step}", f"({index} + 1) % {axis}", "0"]
        return same(self.choose(options + [f"p[{index}]", f"{index} + {2 * step}"] * (axis == "T")))

    def _factors(self):
        for _ in range(self.random.randint(1, 4)):
            self._factor()

    def _factor(self):
        scope = self._rule_scope()
        # A guard that can never hold is an error.
        guard = joined("{} or s > 1.4", self.condition(scope.data_only(), 1)) if self.chance(0.25) else None
        self._add("factor", scope.indices, guard, joined("{} + {}", self.real(scope, 3), self._table(scope)))

    def _unary_factor(self, variable):
        """Breaks ties between configurations, at which a minimum has no gradient."""
        loops = {f"i{axis}": axis for axis in variable.shape}
        label = _read(variable.name, [same(index) for index in loops])
        place = same(" + ".join(["s", *(f"{n + 1.3} * {index}" for n, index in enumerate(loops))]))
        if variable.type == "T":
            body = joined("x[{}, 0] * {}", label, self._param([]))
        else:
            body = joined("{} * sin({})", self._param([(label, variable.type)]), place, python="{} * math.sin({})")
        self._add("factor", loops, None, body)

    def _forbid(self):
        """A sample with s = 0 is free of it, and so can always be trained on."""
        scope = self._rule_scope()
        tests = joined("{} and {}", self._label_test(scope), self._label_test(scope), python="both({}, {})")
        self._add("forbid", scope.indices, same("s > 0"), tests)

    def _long_sum(self):
        variable = self.choose(self.variables)
        loops = {f"i{axis}": axis for axis in variable.shape}
        if not loops:
            return
        scope = Scope(loops, frozenset(loops), [(_read(variable.name, [same(i) for i in loops]), variable.type)])
        ranges = " ".join(f"for {index} in range({extent})" for index, extent in loops.items())
        head = "for " + ", ".join(f"{index} in {extent}" for index, extent in loops.items())
        is_square = self.chance(0.3)
        term = self._table(scope) if is_square else self._label_test(scope)
        total = joined(f"sum({{}} {head})", term, python=f"sum({{}} {ranges})")
        outer = "({} - s) ** 2" if is_square else self.choose(["{} % 2", "abs({} - 2)", "{} == 1", "min({}, 2)"])
        self._add("factor", {}, None, joined("{} * {}", self._param([]), joined(outer, total)))

    def _cost(self):
        name, _, shape, _ = self.variables[0]
        loops = {f"i{axis}": axis for axis in shape}
        indices = [same(index) for index in loops]
        weight = self.real(Scope(loops, pure=True), 1)
        body = joined("({} != {}) * {}", _read(name, indices), _read(f"truth.{name}", indices), weight)
        head = f" for {', '.join(f'{index} in {extent}' for index, extent in loops.items())}" * bool(loops)
        self.lines.append(f"cost price{head}: {body.ebm}")
        return Rule(loops, body.python)

    # Expressions

    def _param(self, indices, prefix="P"):
        """Reads a parameter with these typed indices: an earlier one if its axes fit, now and then."""
        axes = tuple(type for _, type in indices)
        fitting = [name for name, own in self.params.items() if own == axes and name.startswith(prefix)]
        name = self.choose(fitting) if fitting and self.chance(0.4) else f"{prefix}{len(self.params)}"
        self.params[name] = axes
        return Code(name + _brackets([i.ebm for i, _ in indices]), name + _brackets([i.python for i, _ in indices]))

    def _typed_labels(self, scope):
        return [(read, type) for read, type in scope.labels if type != "T"]

    def _table(self, scope):
        return self._param(self.random.sample(labels := self._typed_labels(scope), len(labels)))

    def _step(self, scope):
        """An index of T that is in range, if there is one."""
        own = [index for index, extent in scope.indices.items() if extent == "T"]
        options = [form.format(index) for index in own for form in ("{}", "{}", "p[{}]", "({} + 1) % T", "T - 1 - {}")]
        options += [read.ebm for read, type in scope.labels if type == "T"]
        return self.choose(options) if options else None

    def _label_test(self, scope):
        read, type = self.choose(scope.labels)
        operator = self.choose(["==", "!="])
        others = [other for other, own in scope.labels if own == type and other != read]
        if others and self.chance(0.6):
            return joined(f"{{}} {operator} {{}}", read, self.choose(others))
        values = self.domains.get(type, [0])
        place = self.random.randrange(len(values))
        return joined(f"{{}} {operator} {{}}", read, Code(repr(values[place]), str(place)))

    def whole(self, scope, depth):
        if depth and self.chance(0.5):
            return joined(self.choose(WHOLE_BINARY), self.whole(scope, depth - 1), self.whole(scope, depth - 1))
        options = [same(text) for text in ("2", "3", "T", *(f"int({index})" for index in scope.indices))]
        if step := self._step(scope):
            options += [same(f"k[{step}]"), same(f"len(w[{step}])")]
        for read, type in scope.labels:
            if type != "T" and isinstance(self.domains[type][0], int):
                options += [Code(f"int({read.ebm})", f"{self.domains[type]}[{read.python}]")] * 3
        return self.choose(options)

    def condition(self, scope, depth):
        """Where variables or parameters decide, a skipped read still removes the instance, so Python skips none."""
        if depth and self.chance(0.3):
            first, second = (self.condition(scope, depth - 1) for _ in "ab")
            form = self.choose([("{} and {}", "both({}, {})"), ("{} or not {}", "not both(not {}, {})")])
            return joined(form[0], first, second, python=form[1])
        if scope.labels and self.chance(0.6):
            return self._label_test(scope)
        if (step := self._step(scope)) and self.chance(0.6):
            tests = [same(f"(x[{step}, 1] > 0)"), same(f"(k[{step}] in [0, 2])"), same(f"({step} > 0)")]
            return self.choose([*tests, Code(f"istitle(w[{step}])", f"w[{step}].istitle()")])
        return joined(self.choose(["{} < {}", "{} >= {}", "{} != {}"]), self.whole(scope, 1), self.whole(scope, 1))

    def real(self, scope, depth):
        if not depth or self.chance(0.15):
            return self._leaf(scope)
        kind = self.choose(["unary", "unary", "binary", "binary", "binary", "if", "guard", "reduce", "call", "let"])
        if kind == "reduce":
            return self._reduction(scope, depth - 1)
        if kind == "let" and not scope.pure and (step := self._step(scope)):
            body = self.real(Scope({"t": "T"}, frozenset("t")), depth - 1)
            self.lets[name := f"h{len(self.lets)}"] = body.python
            self.lines.append(f"let {name}[t in T] = {body.ebm}")
            return Code(f"{name}[{step}]", f"{name}({step})")
        first = self.real(scope, depth - 1)
        if kind == "guard" and "iT" in scope.indices:
            return joined("{} * x[iT - 1, 0] if iT > 0 else s", first)
        if kind in ("unary", "guard", "let"):
            form = self.choose(list(UNARY))
            return joined(form, first, python=UNARY[form])
        second = self.real(scope, depth - 1)
        if kind == "if":
            return joined("{1} if {0} else {2}", self.condition(scope, 1), first, second, python="pick({}, {}, {})")
        if kind == "call":
            return joined("blend({}, b = {})", first, second, python="0.25 * {} + 0.75 * math.tanh({})")
        return joined(self.choose(BINARY), first, second)

    def _reduction(self, scope, depth):
        index, extent = f"m{len(scope.indices)}", self.choose(["T", "N", 2, 3])
        name = "sum" if extent in ("T", "N") else self.choose(["sum", "mean", "max", "min", "softmin", "logsumexp"])
        inner = Scope(scope.indices | {index: extent}, scope.inner | {index}, scope.labels, scope.pure)
        guard = self.condition(inner.data_only(), 0) if name == "sum" and self.chance(0.4) else None
        ebm, python = (f" if {guard.ebm}", f" if {guard.python}") if guard else ("", "")
        body = self.real(inner, depth)
        return Code(
            f"{name}({body.ebm} for {index} in {extent}{ebm})",
            f"{name}([{body.python} for {index} in range({extent}){python}])",
        )

    def _leaf(self, scope):
        step, labels = self._step(scope), self._typed_labels(scope)
        kind = self.choose(["data", "whole"] + ["table", "table", "dot", "features", "lookup"] * (not scope.pure))
        some = self.random.sample(labels, self.random.randint(min(1, len(labels)), len(labels)))
        if kind == "table":
            return self._param(some)
        if kind == "lookup":
            return self._param([*some[:1], (joined("{} % 3", self.whole(scope, 1)), 3)])
        if kind == "dot" and step:
            weights = self._param([*some, (same(":"), 2)])
            return joined(self.choose(["dot({}, {})", "{} @ {}", "sqnorm({} - {})"]), weights, same(f"x[{step}]"))
        if kind == "features" and step:
            name = self.choose("fg")
            weights = self._param([(same(":"), name), *some[:1]], self.choose("PS"))
            return joined("dot({}, {})", same(f"{name}[{step}]"), weights)
        if kind == "whole":
            return joined("0.3 * {}", self.whole(scope, 2))
        options = ["s", "0.7", "c[1]", *(f"v[{i}]" for i, extent in scope.indices.items() if extent == "N")]
        return same(self.choose(options + [f"x[{step}, 0]", f"c[k[{step}]]", f"max(x[{step}])"] * bool(step)))


def _brackets(items):
    return f"[{', '.join(map(str, items))}]" if items else ""


def _read(name, indices):
    return same(name + _brackets([index.ebm for index in indices]))
