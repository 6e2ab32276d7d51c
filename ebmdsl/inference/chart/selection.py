"""Sets of derivations, as the `Extras` that make a pass keep just those; passes.py has the terms.

*Masks* have, for some variables, bool [rows, values]: the values that each element may take. A derivation lies *within*
them if all its elements do. An energy of inf keeps arcs from setting a value, but cannot make them set an element whose
default is ruled out. That takes a count of such elements, which the pass carries beside the energy.
"""

from collections.abc import Mapping

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.chart.space import ChartSpace, Masks
from ebmdsl.inference.passes import Extras


class Selector:
    """Joins masks to the factors' energies: a `prior` over the settings, and `choices` for what arcs set."""

    def __init__(self, space: ChartSpace, prior: Array | float = 0, choices: Mapping[str, Array] | None = None) -> None:
        self._space, self._prior, self._choices = space, prior, choices or {}

    def selections(self, allowed: Masks, excluded: Masks | None = None) -> list[Extras]:
        """The derivations within `allowed` but not within `excluded`, in disjoint parts; in one if none is excluded.

        One that is not excluded has another setting, or else another value for some element that arcs set.
        """
        space, choices = self._space, dict(self._choices)
        for name in allowed.keys() & space.chart.assigned:
            choices[name] = np.where(allowed[name], choices.get(name, np.float32(0)), np.float32(np.inf))
        lack_defaults = {n: choices[n][space.defaults[n]] == np.inf for n in choices if n in space.default_values}
        required, met = self._required({name: rows for name, rows in lack_defaults.items() if rows.any()})
        placed = {name: space.batch.real(table) for name, table in choices.items()}
        settings = space.settings_within(allowed)

        def within(is_kept: Array) -> Extras:
            return Extras(self._prior_of(is_kept), placed, "all" if met is None else "truth", required, met)

        if excluded is None:
            return [within(settings)]
        agrees = space.settings_within(excluded)
        found = [within(settings & ~agrees)] if (settings & ~agrees).any() else []
        if names := excluded.keys() & space.chart.assigned:
            mistakes, agreed = self._mistakes({name: ~excluded[name] for name in names})
            found.append(Extras(self._prior_of(settings & agrees), placed, "wrong", mistakes, agreed, required, met))
        return found

    def _prior_of(self, is_kept: Array) -> Array | None:
        return self._space.batch.real(np.where(is_kept, self._prior, np.inf)) if self._space.lattice.variables else None

    def _required(self, rows: Mapping[str, Array]) -> tuple[dict[str, Array], Array | None]:
        """A count that is at its least just if all these elements are set, and that least; None if there are none."""
        space, counts, least = self._space, {}, np.zeros(self._space.batch.count, np.int64)
        for name, is_required in rows.items():
            counts[name] = np.repeat(-is_required[:, None].astype(np.int32), space.shape(name)[1], 1)
            least -= np.bincount(space.samples[name][is_required], minlength=len(least))
        return counts, least if counts else None

    def _mistakes(self, are_wrong: Masks) -> tuple[dict[str, Array], Array]:
        """What setting each value adds to the number of wrong elements, and the sum of that if none is wrong."""
        space, mistakes, agreed = self._space, {}, np.zeros(self._space.batch.count, np.int64)
        for name, is_wrong in are_wrong.items():
            mistakes[name] = is_wrong.astype(np.int32)
            if name in space.defaults:
                mistakes[name] -= (by_default := is_wrong[space.defaults[name]])[:, None]
                agreed -= np.bincount(space.samples[name][by_default], minlength=len(agreed))
        return mistakes, agreed
