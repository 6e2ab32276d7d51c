"""A quadratic energy: its minimum, and its Gaussian's free energy and covariance, through one sparse factorisation for
the whole batch.

The *surface* is the energy as a function of the real *elements*, the single numbers of the real variables. Its `form`
lists the multiple of each *product* of two elements, and for a sum of squares also a Jacobian J whose J'J is the
Hessian. `chosen` and `served` are masks of samples, `segment_ids` has each element's sample, and *slopes* are
gradients.
"""

import contextlib
import functools
import math
from collections.abc import Iterator

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.errors import PlanError
from ebmdsl.inference.continuous.estimate import Divergence, Spread
from ebmdsl.inference.continuous.extent import probe_signs
from ebmdsl.inference.continuous.factorisation import BandedQR, Cholesky, Entries, Factorisation
from ebmdsl.inference.continuous.space import Streams, by_element, rounding
from ebmdsl.inference.continuous.surface import Coefficients, Surface
from ebmdsl.inference.tables import Cotangents
from ebmdsl.program.program import ClosedForm

ILL_CONDITIONED = "an ill-conditioned factorisation"
_LARGEST_ERROR = 0.01  # of a factorisation from which iterative refinement still converges


def gaussians(surface: Surface, form: ClosedForm, chosen: Array, is_soft: bool) -> Iterator["Gaussian"]:
    """Between them they serve the chosen samples whose Hessian is positive definite, each by the cheapest
    factorisation that is accurate for it."""
    products, eps = surface.coefficients(form.tables), rounding(surface.space)
    # Refinement repairs a mean, but not a determinant or a covariance.
    gaussian = Gaussian(surface, products, None, chosen, eps**0.4 if is_soft else _LARGEST_ERROR)
    yield gaussian
    if (chosen := chosen & ~gaussian.served).any() and form.jacobian:
        with contextlib.suppress(PlanError):  # its band does not fit in memory
            gaussian = Gaussian(surface, products, surface.coefficients(form.jacobian), chosen, eps**0.25)
            yield gaussian
    if (chosen := chosen & ~gaussian.served).any() and is_soft:
        yield Gaussian(surface, products, None, chosen, 10 * _LARGEST_ERROR, is_exact=False)


def refuse_stiff(surface: Surface, form: ClosedForm, unsolved: Array) -> None:
    """Raises a Divergence that blames the factors' weights, if those of an unsolved sample differ too much.

    Where heavy factors round light ones away, a failed factorisation does not show that the integral diverges.
    """
    space, products = surface.space, surface.coefficients(form.tables)
    is_free = np.append(surface.region.is_free, False)
    used = np.isfinite(products.values) & (products.values != 0)
    for elements in products.elements:
        used &= is_free[elements]
    if not used.any():
        return
    # Only weights that add up on one element round each other.
    elements, sizes = products.elements[0][used], np.abs(products.values[used])
    heaviest = np.zeros(len(space.segment_ids))
    np.maximum.at(heaviest, elements, sizes)
    ratios = np.zeros(len(unsolved))
    np.maximum.at(ratios, space.segment_ids[elements], heaviest[elements] / sizes)
    if (is_stiff := unsolved & (ratios > rounding(space) ** -0.75)).any():
        sample = int(is_stiff.argmax())
        raise Divergence(
            f"{space.where(sample)}: this quadratic energy is too stiff to integrate, since the weights of its factors "
            f"are about {ratios[sample]:.0e} apart; lower the largest, or write what it enforces with fewer variables"
        )


class Gaussian(Spread):
    """The Gaussian distribution of a quadratic energy, over the free elements of the samples that it has `served`.

    Those are the chosen ones whose factorisation has a relative error of at most `largest_error`. It factorises the
    `jacobian` if there is one, and otherwise the Hessian, from the multiples of the `products` of two elements. `mean`
    [elements, 1] is the minimum, and `least` [samples] its energy. `is_exact` marks the samples whose results have kept
    their digits.
    """

    def __init__(
        self,
        surface: Surface,
        products: Coefficients,
        jacobian: Coefficients | None,
        chosen: Array,
        largest_error: float,
        is_exact: bool = True,  # whether that error is small enough for an exact answer
    ) -> None:
        self._surface, self._space, self._products, self._jacobian = surface, surface.space, products, jacobian
        self._scale, self.served, self.is_exact = surface.parts[0][1], chosen, np.full(len(chosen), is_exact)
        self._factors: Factorisation
        while (is_refused := (errors := self._factorise()) > largest_error).any():
            check_cancelled()
            self.served = self.served & ~is_refused
        self.mean, self.least = surface.region.origin.copy(), np.zeros(len(chosen))
        if len(self._free):
            self._descend(errors.max())

    def _factorise(self) -> Array:
        """Returns each sample's relative error: inf where the Hessian is not positive definite."""
        space = self._space
        self._free = np.flatnonzero(self._surface.region.is_free & self.served[space.segment_ids])
        # Each element's row in the matrix, or -1; the last entry serves the element -1, which the surface lacks.
        self._number = np.full(len(space.segment_ids) + 1, -1)
        self._number[self._free] = np.arange(len(self._free))
        if not len(self._free):
            return np.zeros(len(self.served))
        segment_ids, entries = space.segment_ids[self._free], self._entries()
        if (is_odd := ~np.isfinite(entries[2])).any():
            return np.where(np.bincount(segment_ids[entries[1][is_odd]], minlength=len(self.served)), np.inf, 0)
        self._factors = (BandedQR if self._jacobian else Cholesky)(
            entries, segment_ids, space.batch.inference.megabytes
        )
        return self._factors.conditions(len(self.served)) * rounding(space)

    def _entries(self) -> Entries:
        """Those of the matrix to factorise that belong to free elements."""
        if self._jacobian:
            rows, columns = self._jacobian.rows, self._number[self._jacobian.elements[0]]
            values = np.sqrt(self._scale) * self._jacobian.values
        else:
            rows, columns = (self._number[elements] for elements in self._products.elements)
            values = self._scale * self._products.values
        used = (rows >= 0) & (columns >= 0)
        return rows[used], columns[used], values[used]

    def _descend(self, error: float) -> None:
        """Newton's steps, of which the first would be exact but for the factorisation's error. The slopes come from
        the energy as it is written, so they have none of that error, and the later steps remove it."""
        space, eps = self._space, rounding(self._space)
        count = math.ceil(math.log(eps) / math.log(min(10 * error, 0.1))) + (2 if self._jacobian else 0)
        step = np.zeros(len(space.segment_ids))
        for _ in range(max(count, 2)):
            check_cancelled()
            values, slopes = self._surface.values_and_slopes(self.mean)
            step[self._free] = self._factors.solve(slopes[self._free, 0])
            self.mean[:, 0] -= step
        gains = space.dot(slopes[:, 0], step) / 2
        self.least = values[:, 0] - gains
        lengths, sizes = space.dot(step, step), space.dot(self.mean, self.mean)[:, 0]
        self.served = self.served & ((lengths <= eps**0.75 * sizes) | (np.abs(gains) <= eps))
        if self._jacobian:
            # Far from 0, heavy factors have steep slopes even at the rounded minimum. The rounding errors of those
            # slopes push the answer along the directions that only light factors hold.
            noise, shifts = eps * slopes * probe_signs(space), np.zeros((len(step), 4))
            shifts[self._free] = self._factors.solve(noise[self._free])
            self.is_exact &= space.dot(noise, shifts).max(1) <= eps**0.4 * (1 + np.abs(self.least))

    def free_energies(self) -> Array:
        """For each sample, the minimum plus the Gaussian integral's log-determinant term."""
        beta, logarithms = self._surface.beta, np.zeros(len(self._space.segment_ids))
        logarithms[self._free] = np.log(beta * self._factors.pivots / (2 * math.pi))
        return self.least + self._space.total(logarithms) / (2 * beta)

    def variances(self) -> Array:
        elements = np.arange(len(self._space.segment_ids))
        return self._covariances(elements, elements)

    def covariance(self, sample: int) -> Array:
        return self._dense_rows[slice(*self._space.starts[sample : sample + 2]), : self._space.sizes[sample]]

    @functools.cached_property
    def _dense_rows(self) -> Array:
        """Each element's covariances with those of its sample; one solve serves a column of every sample."""
        sizes = self._space.sizes
        rows = np.zeros((len(self._space.segment_ids), sizes[self.served].max(initial=0)))
        units = ops.ordinals(sizes)[self._free, None] == np.arange(rows.shape[1])
        rows[self._free] = self._factors.solve(units / self._surface.beta)
        return rows

    def offsets(self, streams: Streams, count: int) -> Array:
        noise = by_element(self._space, streams, "standard_normal", count)
        offsets = np.zeros(noise.shape)
        offsets[self._free] = self._factors.correlated(noise[self._free]) / math.sqrt(self._surface.beta)
        return offsets

    def cotangents(self, weights: Array) -> Cotangents:
        """The gradient of the free energy for a product's multiple is the covariance of its two elements."""
        first, second = self._products.elements
        by_product = ops.gather(weights[self._space.segment_ids], first)
        return self._products.cotangents(self._scale * by_product * self._covariances(first, second))

    def _covariances(self, first: Array, second: Array) -> Array:
        """Of pairs of elements that are equal or that a product joins."""
        rows, columns, found = self._number[first], self._number[second], np.zeros(len(first))
        wanted = (rows >= 0) & (columns >= 0)
        found[wanted] = self._factors.inverse_at(rows[wanted], columns[wanted]) / self._surface.beta
        return found
