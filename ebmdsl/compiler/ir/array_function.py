"""A function of the IR, which is what each pass after lowering takes and gives."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ebmdsl.compiler.ir.builder import Builder
from ebmdsl.compiler.ir.tensor import Tensor


@dataclass(frozen=True)
class ArrayFunction:
    """The arguments and results of one generated function.

    It is called in stages: with a batch, for `fixed`; with parameters, for `values`; and with a cotangent for each
    value, for the gradients. *Points* are values at which the caller has a real or a sampled variable read.
    """

    builder: Builder  # made the tensors that lowering gave; the passes that add operations go on with it
    fixed: Sequence[Tensor]  # results that the batch alone decides
    checks: Sequence[Tensor] = ()  # calls that raise on bad data
    values: Sequence[Tensor] = ()  # results that have a derivative
    value_names: Sequence[str] = ()  # one for each value, from which its cotangent is named
    queries: Sequence[Tensor] = ()  # arguments: the values of a loss's queries
    points: Sequence[Tensor] = ()  # arguments: the number of points, and then each variable's; or nothing
    inputs: Sequence[str] = ()  # those that get a gradient, as parameters do
    is_formula: bool = False  # whether its one value is a loss for each sample, not a table
    differentiates_points: bool = True  # whether the backward pass can also give the real points' gradients
    unrounded: int = 0  # so many of the last values stay in float64 if the data is
    # Autodiff fills in the rest.
    cotangents: Sequence[Tensor] = ()  # arguments: one for each value
    leaf_gradients: Mapping[Tensor, Tensor] = field(default_factory=dict)  # of parameters and inputs
    query_gradients: Sequence[Tensor] = ()
    point_gradients: Sequence[Tensor] = ()

    @property
    def arguments(self) -> list[Tensor]:
        """The tensors that the caller supplies."""
        return [*self.queries, *self.points, *self.cotangents]

    @property
    def gradients(self) -> list[Tensor]:
        """The results of the backward pass."""
        return [*self.leaf_gradients.values(), *self.query_gradients, *self.point_gradients]

    @property
    def roots(self) -> list[Tensor]:
        """The arguments, checks and results, from which every tensor of the function can be reached."""
        return [*self.arguments, *self.checks, *self.fixed, *self.values, *self.gradients]

    def mapped(self, copy: Callable[[Tensor], Tensor]) -> "ArrayFunction":
        """The function with each root replaced by its `copy`."""
        return dataclasses.replace(
            self,
            fixed=list(map(copy, self.fixed)),
            checks=list(map(copy, self.checks)),
            values=list(map(copy, self.values)),
            queries=list(map(copy, self.queries)),
            points=list(map(copy, self.points)),
            cotangents=list(map(copy, self.cotangents)),
            leaf_gradients={copy(leaf): copy(gradient) for leaf, gradient in self.leaf_gradients.items()},
            query_gradients=list(map(copy, self.query_gradients)),
            point_gradients=list(map(copy, self.point_gradients)),
        )
