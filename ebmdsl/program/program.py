"""What the compiler hands to the runtime: generated functions, and what their results mean.

A *term* is the part of a rule that reads one tuple of variables, and it has an *instance* for each turn of its loops.
An *element* is one scalar of a variable. *Points* are values at which inference has a variable read. A *structure* is a
kind of model with algorithms of its own, such as a chain. A field `stage` holds a generated function, whose results
`fixed` and `values` are shown below.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from ebmdsl.backends.interface import Array, Over
from ebmdsl.errors import UsageError
from ebmdsl.program.schema import Extent, Schema

if TYPE_CHECKING:
    from ebmdsl.program.lattice import Lattice

ENERGY, HAMMING = "E", "hamming"
SLOPES = "dE/dy"  # among a loss's tables: the energy's gradient for the real outputs, with the others at their labels

# Generated code comes in three nested steps, each run more often than the one before:
#   fixed, evaluate = stage(batch)                 once a batch: all that no parameter affects
#   values, backward = evaluate(params, *queries)  once for each set of parameters
#   query_weights = backward(gradient, *cotangents)     adds to `gradient`, given a cotangent for each value
# Tables that read variables at points have one more step. Without a `gradient`, they return the points' own:
#   at = evaluate(params)
#   values, backward = at(count, *points)
Backward = Callable[..., list[Array]]
Evaluate = Callable[..., Any]
Stage = Callable[[Any], tuple[list[Array], Evaluate]]
# The discrete variables, each with the axis whose elements are consecutive in a `Layout`; None stands for the last.
VariableOrder = tuple[tuple[str, int | None], ...]


@dataclass(frozen=True)
class Sum:
    """A sum of whole numbers over too many variables for one table. Its term's table has an axis for the total:
    from the least that the instance can reach, or the remainder by `modulus` if that is not 0."""

    summands: tuple[tuple[str, ...], ...]  # the variables that each kind of summand reads
    modulus: int = 0


@dataclass(frozen=True)
class Term:
    """A table of energies for each of some instances: [instance, a label for each variable, each total]."""

    rule: str  # such as "factor 'link' (ocr.ebm:14)"
    variables: tuple[str, ...]  # one for each element that an instance reads, so a name may repeat
    shared: bool  # one table serves all instances, and has no instance axis
    weighted: bool = False  # each instance has its own multiple of the shared table
    sums: tuple[Sum, ...] = ()
    varies: bool = False  # it reads real variables, and its table has an axis of points after that of instances
    may_overflow: bool = False  # so an entry that is not finite in float32 may be in float64
    # In `Tables.reads`, the number of the term that it reads for; elsewhere, of its square, kink or constraint.
    # `fixed` then lists, after the elements, each entry's instance of that.
    part_of: int | None = None
    stencil_loops: int = 0  # if not 0, its instances are a box of so many loops, and `fixed` holds a stencil
    repeated: bool = False  # all samples have the same instances and summands, and `fixed` lists only the first's
    # If its variables are elements at fixed distances along one axis of an array, how far each lies before the last.
    lags: tuple[int, ...] = ()

    @functools.cached_property
    def reach(self) -> int:
        """How far before its last variable it reads, in a `Layout` that puts those without `lags` side by side."""
        return max(self.lags, default=max(len(self.variables) - 1, 0))


@dataclass(frozen=True)
class ArrayTerm:
    """A term of at most two variables as one array: [samples, each loop that picks elements, each variable's label]."""

    rule: str
    variables: tuple[str, ...]
    varies_by_sample: bool  # if not, the array has no axis of samples
    is_weighted: bool = False  # the array has no axes of labels, and multiplies a fixed table over those
    may_overflow: bool = False


@dataclass(frozen=True, eq=False)
class ArrayTerms:
    """The terms that follow the listed ones in the `values` of an energy's form `with_arrays`.

    `indices` reads no sample. For each term, its `fixed` has arrays over the loops that say whether an instance exists,
    and which element of each variable it reads; and then the table over the labels, if the term is weighted.
    """

    terms: tuple[ArrayTerm, ...]
    indices: Stage
    shapes: tuple[tuple[Extent, ...], ...] = ()  # of the arrays that are computed for each sample


@dataclass(frozen=True, eq=False)
class Tables:
    """The energy, or a cost.

    For each term, `fixed` lists its instances' samples; for each of its variables, their elements (row-major
    within the sample); and for each kind of summand its instances, its variables' elements and its table.
    For a term with `stencil_loops` it has instead, with a number for each sample: each loop's extent; and for each
    variable, its element in the first instance and then that element's step in each loop.
    `values` holds each term's table, followed by its weights if it has any; and then, for the energy, the tables of
    the lattice.
    """

    terms: tuple[Term, ...]
    stage: Stage
    unfit_for: tuple[str, ...] = ()  # the structures that cannot take these terms
    points: tuple[str, ...] = ()  # the variables that it reads at points: real ones, or those whose values are drawn
    closed_form: "ClosedForm | None" = None
    counts_tags: bool = False  # it is hamming on spans, so the runtime adds 1 for each given BIO tag that differs
    reads: "Tables | None" = None  # the real elements that each instance reads, if a sample can have several
    piecewise: "Piecewise | None" = None
    is_convex: bool = False  # and smooth, in the real variables, for each configuration of the discrete ones
    # The same energy with the real operands of the lattice's recurrence in place of the lattice's tables.
    for_recurrence: "Tables | None" = None
    differentiated: tuple[bool, ...] | None = None  # in that form, whether each operand's gradient is of any use
    with_arrays: "Tables | None" = None  # the same energy with whole arrays in place of most of its terms
    arrays: ArrayTerms | None = None  # in that form, those arrays
    merged: "Tables | None" = None  # the same with fewer instances, for a native call, which reports on none of them
    is_hamming: bool = False  # so the runtime adds 1 for each value outside a label that is a set
    reads_data: bool = True  # if not, samples of equal sizes have equal tables


@dataclass(frozen=True, eq=False)
class ClosedForm:
    """An energy that is quadratic in the real variables, or a norm for each; see compiler/semantics/closed_forms.py.

    Each term has a number for each of its instances: the coefficient of x[i] * x[j], or c[i] in a norm ||x - c||.
    Its real variables come first. Any discrete ones follow, and give its table their axes.
    """

    tables: Tables
    cones: tuple[tuple[float, int], ...] = ()  # for each slope * ||x - c||: the slope, and the length of x
    has_gradient: bool = False  # the numbers depend on a parameter, or on an input that gets a gradient
    jacobian: Tables | None = None  # the entries of a J whose J'J is the Hessian, if the energy is a sum of squares
    # The inputs that the numbers read. Samples that agree in these and in their sizes have the same numbers. None if
    # each sample must compute its own: they read features, or an input that gets a gradient.
    inputs: tuple[str, ...] | None = None
    residuals: Tables | None = None  # the entries of c, if the terms that vary are exactly ||J x + c||^2 / 2 and c != 0


@dataclass(frozen=True, eq=False)
class Piecewise:
    """An energy that is a quadratic with kinks or linear constraints; see compiler/semantics/piecewise.py."""

    products: Tables  # the quadratic's coefficient for each product of two real elements
    linear: Tables  # and for each element
    kink_slopes: Tables  # the coefficients within each absolute value, times its weight
    kink_constants: Tables
    constraint_slopes: Tables  # those of each affine function that must not be negative
    constraint_constants: Tables


@dataclass(frozen=True)
class Query:
    """A reduction in a loss, such as `softmin(E - hamming over all, beta = 2)`. It has one value for each sample."""

    over: Over | Literal["samples", "flips", "noisy"]
    beta: float  # inf for `min`
    summands: tuple[tuple[str, float], ...] = ((ENERGY, 1.0),)  # ENERGY or a cost, with its multiple
    # how far off a real answer must be to count as `wrong`; None if that is no constant, which only discrete outputs
    # allow
    epsilon: float | None = 0.0
    steps: int = 0  # of the Markov chain of `samples`, whose query is a mean
    persistent: bool = False  # that chain goes on from where it last stopped
    sign: int = 0  # of a soft minimum: 1 if the loss rises with it, -1 if it falls, and 0 if that is not known
    mean_of: str = ""  # ENERGY or a cost, if the value is its mean under the Gibbs distribution of the `summands`
    noise: float = 0.0  # the standard deviation that `noisy` adds to the real labels; its query is a score's error
    draws: int = 0  # of that noise

    @property
    def names(self) -> list[str]:
        """The energy and the costs that it reads."""
        return list(dict.fromkeys([*(name for name, _ in self.summands), *([self.mean_of] if self.mean_of else [])]))

    @property
    def configurations(self) -> Over:
        """`over`, for a caller that knows it to be all, truth or wrong."""
        assert self.over in ("all", "truth", "wrong")
        return self.over

    @property
    def needs_possible_labels(self) -> bool:
        """Whether it has no value for a sample whose labels are forbidden."""
        return self.over in ("truth", "flips")

    @property
    def side(self) -> Literal["lower", "upper"]:
        """The bound that can only raise the loss. Most losses rise with `truth`, and fall with `all`."""
        rises = self.sign > 0 if self.sign else self.over == "truth"
        return "upper" if rises else "lower"

    @property
    def sharpness(self) -> float:
        """How sharply it depends on the tables: beta, times the largest multiple that it takes."""
        return self.beta * max([1, *(abs(multiple) for _, multiple in self.summands)])

    @property
    def reduction(self) -> str:
        """Its name in the language: "min", "softmin", "mean" or "score_error"."""
        if self.over == "noisy":
            return "score_error"
        if self.over == "samples" or self.mean_of:
            return "mean"
        return "min" if self.beta == float("inf") else "softmin"

    @property
    def operand(self) -> tuple[tuple[str, float], ...]:
        """The weighted sum that the language writes before `over`."""
        return ((self.mean_of, 1.0),) if self.mean_of else self.summands

    @property
    def has_beta(self) -> bool:
        """Whether the language writes a beta for it."""
        return self.over not in ("samples", "noisy") and self.beta < float("inf")


@dataclass(frozen=True, eq=False)
class Loss:
    """`stage` has one value, the loss of each sample, and takes the values of `queries`."""

    text: str  # the formula, as it was written
    queries: tuple[Query, ...]
    stage: Stage
    tables: Mapping[str, Tables]  # the energy and costs that the queries name
    smooth: bool  # it has no kink, and no hard minimum except over `truth`
    drawn: tuple[str, ...] = ()  # the variables whose values importance sampling draws
    is_flat: bool = False  # its formula gives every parameter, and every input that was asked for, the gradient 0

    def require_gradient(self) -> None:
        """Raises a UsageError if the gradient is always 0."""
        if self.is_flat:
            raise UsageError(no_gradient(self.text))

    @property
    def takes_samples(self) -> bool:
        """Whether a query is a mean over Markov chain samples, as in contrastive divergence."""
        return any(query.over == "samples" for query in self.queries)

    @property
    def adds_noise(self) -> bool:
        """Whether a query is at noisy labels, as in score matching."""
        return any(query.over == "noisy" for query in self.queries)

    @functools.cached_property
    def takes_means(self) -> bool:
        """Whether a query is an exact mean over a set."""
        return any(query.mean_of for query in self.queries)

    @functools.cached_property
    def reads_labels(self) -> bool:
        """Whether a query is over a set that the given labels define, or is the mean of `hamming`."""
        return any(query.over != "all" or query.mean_of == HAMMING for query in self.queries)

    @functools.cached_property
    def shared_queries(self) -> tuple[Query, ...]:
        """Those that read neither inputs nor labels, and so have one value for all samples of equal sizes."""
        over_all = [query for query in self.queries if query.over == "all" and not self.drawn]
        return tuple(query for query in over_all if not any(self.tables[name].reads_data for name in query.names))

    @functools.cached_property
    def betas(self) -> frozenset[float]:
        """The `sharpness` of each query."""
        return frozenset(query.sharpness for query in self.queries)

    @property
    def is_random(self) -> bool:
        """Whether its value depends on random draws."""
        return self.takes_samples or bool(self.drawn) or self.adds_noise


def no_gradient(loss: str) -> str:
    """The message for a loss whose gradient is always 0."""
    return (
        f"the gradient of the loss {loss} is always 0, so it can train nothing: no gradient passes through a "
        "comparison, or through the choice of a best or a sampled answer. Train with a loss of the energy E, such as "
        "structured_hinge(), softmax_margin() or expected_cost(), which take a cost; `evaluate` can still report "
        "this one"
    )


@dataclass(frozen=True, eq=False)
class Templates:
    """A `features` statement. `fixed` lists the text of every part of every entry."""

    name: str
    entries: tuple[tuple[str, int], ...]  # each one's source and number of parts
    stage: Stage


@dataclass(frozen=True, eq=False)
class Program:
    """All that the runtime needs of a model. A generated module defines one, as `PROGRAM`."""

    name: str
    schema: Schema
    structures: tuple[str, ...]  # those that cover the energy, the most specific first; see inference/structures.py
    obstacles: tuple[tuple[str, str], ...]  # some others, each with why it does not
    order: VariableOrder
    energy: Tables
    # The shapes of the widest values that one instance needs; they bound the size of a block.
    widest: tuple[tuple[Extent, ...], ...]
    widest_fused: tuple[tuple[Extent, ...], ...] = ()  # the same where generated loops run, which store fewer
    widest_before_points: tuple[tuple[Extent, ...], ...] = ()  # those, left out above, that serve all points at once
    loops: tuple[tuple[Extent, ...], ...] = ()  # and so do these: for each term, the lengths of its nested loops
    # The shapes of the parameters that each block reads whole. It has to be large enough to repay that.
    parameter_shapes: tuple[tuple[Extent, ...], ...] = ()
    templates: tuple[Templates, ...] = ()
    # the sum of all reads of sparse parameters, whose gradient shows which entries exist
    sparse_reads: Tables | None = None
    regularizer: Stage | None = None
    loss: Loss | None = None
    lattice: "Lattice | None" = None
    needs_float64: bool = False  # whatever the data and the parameters are
    numeric_fields: tuple[str, ...] = ()  # the inputs and outputs whose values may call for float64
    operations: int = 0  # how many the energy's forward pass has; the time to build its loops grows with them

    @functools.cached_property
    def has_latents(self) -> bool:
        """Whether anything is hidden: a latent variable, or the path through a lattice."""
        return self.lattice is not None or bool(self.schema.with_role("latent"))
