"""Random models with nets, and with axes whose lengths lie on both sides of the widths of SIMD vectors."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.support.random_models import BINARY, Code, RandomModel, Scope, joined, same

WIDTHS = [1, 7, 8, 9, 17, 33]
IMAGE = (5, 6, 2)
ACTIVATIONS = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "softplus": lambda x: np.logaddexp(0, x),
}
# In Python, `{0}` is an array.
UNARY = {
    "tanh({0})": "np.tanh({0})",
    "sin({0})": "np.sin({0})",
    "sigmoid({0})": "(1 + np.tanh({0} / 2)) / 2",
    "exp(-abs({0}))": "np.exp(-abs({0}))",
    "relu({0})": "np.maximum({0}, 0)",
    "softplus({0})": "np.logaddexp(0, {0})",
    "log(1 + {0} ** 2)": "np.log(1 + {0} ** 2)",
    "(1 + {0} ** 2) ** -0.3": "(1 + {0} ** 2) ** -0.3",
    "{0} - logsumexp({0})": "{0} - logsumexp({0})",
    "{0} - max({0})": "{0} - max({0})",
}
REDUCTIONS = ["mean({})", "0.3 * sum({})", "min({})", "max({})", "softmin({})", "logsumexp({})", "0.1 * sqnorm({})"]


class Net:
    """A chain of layers, as .ebm and in NumPy. `length` is that of the last axis so far."""

    def __init__(self, name, length):
        self.name, self.length, self.texts, self.functions, self.shapes = name, length, [], [], {}

    def __str__(self):
        return f"net {self.name} = {' >> '.join(self.texts)}"

    def draw(self, normal):
        return {name: normal(size=shape) / math.sqrt(math.prod(shape[1:])) for name, shape in self.shapes.items()}

    def apply(self, params, x):
        for function in self.functions:
            x = function(params, x)
        return x

    def _add(self, text, function):
        self.texts.append(text)
        self.functions.append(function)

    def _weighted(self, kind, text, shape, patches):
        """`patches` gives the input with the axes that the weights sum over last."""
        stem = f"{self.name}.{kind}{1 + sum(text.startswith(kind) for text in self.texts)}"
        self.shapes |= {f"{stem}.weight": shape, f"{stem}.bias": shape[:1]}
        self.length, summed = shape[0], (range(1 - len(shape), 0), range(1, len(shape)))
        self._add(text, lambda p, x: np.tensordot(patches(x), p[f"{stem}.weight"], summed) + p[f"{stem}.bias"])

    def dense(self, count, flattened=()):
        self._weighted("dense", f"dense({count})", (count, *flattened, self.length), lambda x: x)

    def embedding(self, count, values, is_typed):
        name, self.length = f"{self.name}.embedding1.weight", count
        self.shapes[name] = (values, count)
        self._add(f"embedding({count})" if is_typed else f"embedding({count}, {values})", lambda p, x: p[name][x])

    def convolution(self, dimensions, count, width, stride):
        """It keeps the lengths at stride 1, and otherwise pads nothing."""
        options = f', stride = {stride}, padding = "valid"' if stride > 1 else ""
        padding = [((width - 1) // 2, width // 2) if stride == 1 else (0, 0)] * dimensions + [(0, 0)]
        shape, text = (count, *[width] * dimensions, self.length), f"conv{dimensions}d({count}, {width}{options})"
        self._weighted("conv", text, shape, lambda x: _windows(np.pad(x, padding), dimensions, width, stride))

    def pool(self, dimensions, name):
        reduce, axes = np.max if name == "pool" else np.mean, tuple(range(dimensions, 2 * dimensions))
        self._add(f"{name}(2)", lambda _, x: reduce(_windows(x, dimensions, 2, 2), axes))

    def activation(self, name):
        self._add(name, lambda _, x: ACTIVATIONS[name](x))


def _windows(x, dimensions, width, stride):
    """[places..., offsets..., channels]"""
    if len(x) < width:
        return np.zeros((0, width, x.shape[-1]))
    windows = sliding_window_view(x, [width] * dimensions, tuple(range(dimensions)))
    return np.moveaxis(windows[(slice(None, None, stride),) * dimensions], dimensions, -1)


class RandomNetModel(RandomModel):
    """Its *vectors* are array expressions of the length `width`."""

    def __init__(self, seed):
        self.width = WIDTHS[seed // 2 % len(WIDTHS)]
        self._is_exact = seed % 3 == 0  # whether float32 holds the further inputs exactly
        super().__init__(seed)

    def _domain(self):
        return list(range(self.choose(WIDTHS))) if self.chance(0.3) else super()._domain()

    def _factors(self):
        for _ in range(self.random.randint(1, 2)):
            scope = self._rule_scope()
            self._add("factor", scope.indices, None, joined("{} + {}", self._reduced(scope, 2), self._table(scope)))
        if self.chance(0.5):
            self._factor()

    def _declarations(self):
        yield from super()._declarations()
        yield f"input e[T] : real[{self.width}]\ninput q : real[{self.width + 2}]\ninput im : real{list(IMAGE)}"
        yield from map(str, self.nets.values())

    def sample(self, sizes):
        shapes = {"e": (sizes["T"], self.width), "q": self.width + 2, "im": IMAGE}
        more = {name: self.normal(size=shape) for name, shape in shapes.items()}
        return super().sample(sizes) | {name: x.round(0) / 2 if self._is_exact else x for name, x in more.items()}

    def _leaf(self, scope):
        return self._reduced(scope, 1) if self.chance(0.15) else super()._leaf(scope)

    def _reduced(self, scope, depth):
        """A number that is made from vectors."""
        kind, first = self.choose(["reduce"] * 4 + ["dot", "entry", "pooled"]), self.vector(scope, depth)
        if kind == "dot":
            return joined("0.3 * dot({}, {})", first, self.vector(scope, depth - 1))
        if kind == "entry":
            return joined(f"{{}}[int({{}}) % {self.width}]", first, self.whole(scope, 1))
        reduced = joined(self.choose(REDUCTIONS), first)
        if kind == "pooled" and not scope.pure:
            net = self._sequence_net(self.choose([1, 2]))
            net.pool(1, self.choose(["pool", "mean_pool"]))
            pooled = same(f"{net.name}(e)")
            return joined("{} * tanh(0.1 * sum({}))", reduced, pooled, python="{} * np.tanh(0.1 * {}.sum())")
        return reduced

    def vector(self, scope, depth):
        if depth <= 0:
            return self._vector_leaf(scope)
        kind = self.choose(["unary", "binary", "binary", "scaled", "list", "let"] + ["net", "net"] * (not scope.pure))
        if kind == "let" and not scope.pure and (step := self._step(scope)):
            body = self.vector(Scope({"t": "T"}, frozenset("t")), depth - 1)
            self.lets[name := f"h{len(self.lets)}"] = body.python
            self.lines.append(f"let {name}[t in T] = {body.ebm}")
            return Code(f"{name}[{step}]", f"{name}({step})")
        if kind == "list":
            return self._comprehension(scope, depth - 1)
        first = self.vector(scope, depth - 1)
        if kind == "net":
            net = self._net(self.width)
            if self.chance(0.5):
                net.dense(self.choose(WIDTHS))
                self._activate(net)
            net.dense(self.width)
            return joined(f"{net.name}({{}})", first)
        if kind in ("unary", "let"):
            form = self.choose(list(UNARY))
            return joined(form, first, python=UNARY[form])
        second = self.real(scope, 0) if kind == "scaled" else self.vector(scope, depth - 1)
        form = self.choose(BINARY)
        return joined(form, first, second, python=form.replace("min", "np.minimum").replace("max", "np.maximum"))

    def _comprehension(self, scope, depth):
        """A vector whose entries compare, shift or permute its own index."""
        j, width, inner = f"j{self.random.randrange(10**4)}", self.width, self.vector(scope, depth)
        comparison = self.choose(["<", "<=", ">", ">=", "==", "!="])
        entry = self.choose(
            [
                f"{{0}}[{j} - 1] if {j} > 0 else 0.7",
                f"{{0}}[{j} + 2] if {j} + 2 < {width} else s",
                f"{{0}}[{j}] * ({j} {comparison} int({{1}}))",
                f"{{0}}[(3 * {j} + int({{1}})) % {width}]",
                f"{{0}}[{width - 1} - {j}] + 0.1 * {j}",
                f"{{0}}[{j}] if q[{j}] > 0.1 else s",
                f"0.3 * sum({{0}}[{j}_] for {j}_ in {j})",
            ]
        )
        code = joined(entry.replace("{0}", "(VECTOR)"), inner, self.whole(scope, 1))
        python = code.python.replace("VECTOR", "a").replace(f" in {j})", f" in range({j}))")
        return Code(
            f"[{code.ebm.replace('VECTOR', inner.ebm)} for {j} in {width}]",
            f"np.array([{python} for a in [{inner.python}] for {j} in range({width})])",
        )

    def _vector_leaf(self, scope):
        step, labels = self._step(scope), self._typed_labels(scope)
        kind = self.choose(["data"] + ["param", "param", "embedding", "sequence", "image"] * (not scope.pure))
        if kind == "param":
            some = self.random.sample(labels, self.random.randint(0, min(2, len(labels))))
            return self._param([*some, (same(":"), self.width)])
        if kind == "embedding" and (labels or step):
            read, type = self.choose(labels) if labels else (same(f"k[{step}]"), None)
            net = self._net(None)
            net.embedding(self.width, len(self.domains[type]) if type else 3, bool(type))
            return joined(f"{net.name}({{}})", read)
        if kind == "sequence" and step:
            return same(f"{self._sequence_net(1).name}(e)[{step}]")
        if kind == "image":
            return same(f"{self._image_net().name}(im)")
        start = self.random.randrange(3)
        return same(self.choose([f"q[{start}:{start + self.width}]"] + [f"e[{step}]"] * 2 * bool(step)))

    def _net(self, length):
        net = self.nets[f"G{len(self.nets)}"] = Net(f"G{len(self.nets)}", length)
        return net

    def _activate(self, net):
        net.activation(self.choose(list(ACTIVATIONS)))

    def _sequence_net(self, stride):
        net = self._net(self.width)
        net.convolution(1, self.width, self.choose([1, 2, 3]), stride)
        self._activate(net)
        return net

    def _image_net(self):
        net, stride = self._net(IMAGE[-1]), self.choose([1, 2])
        net.convolution(2, self.choose(WIDTHS), self.choose([2, 3]), stride)
        self._activate(net)
        net.pool(2, self.choose(["pool", "mean_pool"]))
        zeros = {name: np.zeros(shape) for name, shape in net.shapes.items()}
        net.dense(self.width, net.apply(zeros, np.zeros(IMAGE)).shape[:2])
        return net
