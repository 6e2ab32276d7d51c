"""Random models with a real variable `r` beside the discrete ones.

In the Python half, an element of `r` is an array of points, so only NumPy's functions may be applied to it.
"""

from tests.support.random_models import Code, RandomModel, Variable, joined, same
from tests.support.random_nets import WIDTHS, Net

BOUNDS = (-1, 2)
_SOFT_LOSSES = ["nll()", "nll(beta = 0.4)", "mee(beta = 2)", "free_energy_loss(1.5)"]
_SMOOTH = {"tanh({0})": "np.tanh({0})", "sin({0})": "np.sin({0})", "softplus({0})": "np.logaddexp(0, {0})"}


class RandomRealModel(RandomModel):
    """If it `is_quadratic`, `r` is an array without bounds. Otherwise it is one bounded number, in a smooth energy."""

    def _factors(self):
        self.is_quadratic = self.chance(0.5)
        shape = self.choose([(), (2,), ("T",), ("T",), ("N",)]) if self.is_quadratic else ()
        self.real_variable = Variable("r", self.choose(["output", "latent"]), shape, "real")
        loops = {f"i{axis}": axis for axis in shape}
        self._add("factor", loops, None, same(f"0.5 * r{f'[i{shape[0]}]' if shape else ''} ** 2"))
        for _ in range(self.random.randint(1, 2)):
            scope = self._rule_scope()
            scope.indices |= loops
            body = self._square(scope) if self.is_quadratic else self._smooth(scope)
            self._add("factor", scope.indices, None, joined("{} + {}", body, self._table(scope)))
        if self.chance(0.5):
            self._factor()

    def _moderate(self, scope):
        return joined("tanh({} + {})", self.real(scope, 2), self._table(scope), python="math.tanh({} + {})")

    def _square(self, scope):
        """Of an affine function of one or two elements."""
        places = [f"[{self.choose([f'i{axis}', f'(i{axis} + 1) % {axis}'])}]" for axis in self.real_variable.shape * 2]
        first, second = places or ("", "")
        other = f"{{}} * r{second}" if self.chance(0.5) else "{}"
        return joined(f"(1.1 + {{}}) * (r{first} - {other} - {{}}) ** 2", *(self._moderate(scope) for _ in range(3)))

    def _smooth(self, scope):
        if self.chance(0.5):
            form = self.choose(list(_SMOOTH))
            line = joined("{} * r + {}", self._moderate(scope), self._moderate(scope))
            return joined(form, line, python=_SMOOTH[form])
        net = self.nets[f"G{len(self.nets)}"] = Net(f"G{len(self.nets)}", 2)
        net.dense(self.choose(WIDTHS))
        net.activation(self.choose(["tanh", "sigmoid", "softplus"]))
        net.dense(1)
        other = self._moderate(scope)
        return Code(f"{net.name}([r, {other.ebm}])[0]", f"{net.name}(np.stack([r, 0 * r + {other.python}], -1))[:, 0]")

    def _losses(self):
        """Those with no cost, which would rule out closed forms. A search could miss a minimum."""
        return _SOFT_LOSSES + ["perceptron()"] * self.is_quadratic

    def _declarations(self):
        yield from super()._declarations()
        _, role, shape, _ = self.real_variable
        yield f"{role} r{f'[{shape[0]}]' if shape else ''} : real{'' if self.is_quadratic else f' in {list(BOUNDS)}'}"
        yield from map(str, self.nets.values())
