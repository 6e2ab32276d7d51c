"""A quadratic energy: its minimum, and its Gaussian's free energy and covariance, from its factorised Hessian.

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
from ebmdsl.inference.continuous.banded import BandedHessian, TriangularHessian, banded
from ebmdsl.inference.continuous.estimate import Divergence, Spread
from ebmdsl.inference.continuous.extent import probe_signs
from ebmdsl.inference.continuous.hessian import Hessian
from ebmdsl.inference.continuous.space import Streams, by_element, rounding
from ebmdsl.inference.continuous.surface import Surface
from ebmdsl.inference.tables import Cotangents
from ebmdsl.program.program import ClosedForm, Tables

ILL_CONDITIONED = "an ill-conditioned factorisation"
_LARGEST_ERROR = 0.01  # of a factorisation from which iterative refinement still converges
_ERROR_MARGIN = 10  # by which the estimate of that error may be too low


def largest_error_for_two_steps(eps: float) -> float:
    """The relative error of a factorisation up to which `Gaussian` takes two Newton steps; `eps` is rounding's."""
    return math.sqrt(eps) / _ERROR_MARGIN


def gaussians(surface: Surface, form: ClosedForm, chosen: Array, is_soft: bool) -> Iterator["Gaussian"]:
    """Between them they serve the chosen samples whose Hessian is positive definite, each by the cheapest
    factorisation that is accurate for it: Cholesky, then a Jacobian that is triangular already, and then QR."""
    band, eps = banded(surface, form), rounding(surface.space)

    def sparse(jacobian: Tables | None, largest_error: float) -> Hessian:
        from ebmdsl.inference.continuous.sparse import SparseHessian  # SciPy loads slowly

        entries = surface.coefficients(jacobian) if jacobian else None
        return SparseHessian(surface, surface.coefficients(form.tables), entries, chosen, largest_error)

    def cholesky(largest_error: float) -> Hessian:
        return BandedHessian(surface, *band, chosen, largest_error) if band else sparse(None, largest_error)

    # Refinement repairs a mean, but not a determinant or a covariance.
    gaussian = Gaussian(surface, cholesky(eps**0.4 if is_soft else _LARGEST_ERROR))
    yield gaussian
    if (chosen := chosen & ~gaussian.served).any() and form.jacobian and band:
        jacobian = surface.coefficients(form.jacobian, band[0].listed)
        if form.residuals and (is_unclamped := chosen & _is_unclamped(surface)).any():
            hessian = TriangularHessian(surface, band[0], jacobian, is_unclamped)
            if hessian.served.any():
                root = hessian.root(surface.coefficients(form.jacobian), surface.coefficients(form.residuals))
                if root is not None:
                    yield (gaussian := Gaussian(surface, hessian, root=root))
                    chosen = chosen & ~gaussian.served
        gaussian = Gaussian(surface, TriangularHessian(surface, band[0], jacobian, chosen), is_stiff=True)
        gaussian.served = gaussian.served & gaussian.is_exact & np.isfinite(gaussian.least)  # the steps may overflow
        yield gaussian
    if (chosen := chosen & ~gaussian.served).any() and form.jacobian:
        with contextlib.suppress(PlanError):  # its band does not fit in memory
            gaussian = Gaussian(surface, sparse(form.jacobian, eps**0.25), is_stiff=True)
            yield gaussian
    if (chosen := chosen & ~gaussian.served).any() and is_soft:
        yield Gaussian(surface, cholesky(10 * _LARGEST_ERROR), is_exact=False)


def _is_unclamped(surface: Surface) -> Array:
    """Marks the samples whose variables are all real and all free, and whose energy is finite."""
    if surface.space.batch.vocabulary.schema.discrete or surface is not surface.whole:
        return np.zeros(len(surface.space.sizes), bool)
    is_finite = surface.values(surface.region.origin)[:, 0] < np.inf
    return np.asarray(is_finite & (surface.region.dimensions == surface.space.sizes))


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

    `mean` [elements, 1] is the minimum, and `least` [samples] its energy. `is_exact` marks the samples whose results
    have kept their digits. The argument of that name says whether the factorisation is accurate enough for that, and
    `is_stiff` that the weights of the factors are too far apart for Cholesky's method.

    A `root` is a point at which every square is 0. It is the mean, and the energy is then never evaluated there: under
    unstable dynamics the mean is so large that its rounding alone would give the squares huge values.
    """

    def __init__(
        self,
        surface: Surface,
        hessian: Hessian,
        is_stiff: bool = False,
        is_exact: bool = True,
        root: Array | None = None,
    ) -> None:
        self._surface, self._space, self._hessian = surface, surface.space, hessian
        self.served, self.is_exact = hessian.served, np.full(len(hessian.served), is_exact)
        self.mean, self.least = surface.region.origin, np.zeros(len(self.served))
        self.is_root = root is not None
        if root is not None:
            self.served = self.served & ~self._space.any(~np.isfinite(root))[:, 0]
            self.mean = np.where(self.served[self._space.segment_ids, None], root, self.mean)
        elif self.served.any():
            self._descend(is_stiff)

    def _descend(self, is_stiff: bool) -> None:
        """Newton's steps, of which the first would be exact but for the factorisation's error. The slopes come from
        the energy as it is written, so they have none of that error, and the later steps remove it."""
        space, eps = self._space, rounding(self._space)
        count = math.ceil(math.log(eps) / math.log(min(_ERROR_MARGIN * self._hessian.error, 0.1))) + (
            2 if is_stiff else 0
        )
        for _ in range(max(count, 2)):
            check_cancelled()
            values, slopes = self._surface.values_and_slopes(self.mean)
            step = self._hessian.solve(slopes)
            self.mean = self.mean - step
        gains = space.dot(slopes, step)[:, 0] / 2
        self.least = values[:, 0] - gains
        if not (has_settled := np.abs(gains) <= eps).all():
            has_settled |= (space.dot(step, step) <= eps**0.75 * space.dot(self.mean, self.mean))[:, 0]
        self.served = self.served & has_settled
        if is_stiff:
            # Far from 0, heavy factors have steep slopes even at the rounded minimum. The rounding errors of those
            # slopes push the answer along the directions that only light factors hold.
            noise = eps * slopes * probe_signs(space)
            self.is_exact &= space.dot(noise, self._hessian.solve(noise)).max(1) <= eps**0.4 * (1 + np.abs(self.least))

    def free_energies(self) -> Array:
        """For each sample, the minimum plus the Gaussian integral's log-determinant term."""
        beta, dimensions = self._surface.beta, self._surface.region.dimensions
        logarithms = self._hessian.log_determinants() + dimensions * math.log(beta / math.tau)
        return np.asarray(self.least + logarithms / (2 * beta))

    def variances(self) -> Array:
        return self._hessian.inverse_diagonal() / self._surface.beta

    def covariance(self, sample: int) -> Array:
        return self._dense_rows[slice(*self._space.starts[sample : sample + 2]), : self._space.sizes[sample]]

    @functools.cached_property
    def _dense_rows(self) -> Array:
        """Each element's covariances with those of its sample; one solve serves a column of every sample."""
        sizes = self._space.sizes
        units = ops.ordinals(sizes)[:, None] == np.arange(ops.longest(sizes[self.served]))
        return self._hessian.solve(units / self._surface.beta)

    def offsets(self, streams: Streams, count: int) -> Array:
        noise = by_element(self._space, streams, "standard_normal", count)
        return self._hessian.correlated(noise) / math.sqrt(self._surface.beta)

    def cotangents(self, weights: Array) -> Cotangents:
        return self._hessian.cotangents(weights / self._surface.beta)
