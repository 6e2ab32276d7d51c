"""What a stencil says of its instances, against a list of them made by plain loops."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ebmdsl.inference.graph.regular import have_distinct_scopes
from ebmdsl.inference.stencils import Listing, Stencil, are_equal


def random_stencil(random, samples, slots):
    """A stencil, and its instances as rows of a sample and what it reads."""
    loops = random.integers(1, 4)
    extents = random.integers(-1, 4, (samples, loops)) if random.random() < 0.5 else np.full((samples, loops), 2)
    firsts, steps = random.integers(0, 4, (samples, slots)), random.choice([-1, 0, 1, 2, 4, 9], (samples, slots, loops))
    if random.random() < 0.8:
        steps[:] = np.abs(steps[:, :1])
    rows = [
        (n, *(firsts[n] + steps[n] @ turns))
        for n in range(samples)
        for turns in itertools.product(*map(range, extents[n]))
    ]
    return Stencil.of(extents, firsts, steps), np.array(rows, np.int64).reshape(-1, 1 + slots)


def has_distinct_scopes(rows):
    scopes = {(sample, frozenset(scope)) for sample, *scope in rows.tolist()}
    return len(scopes) == len(rows) and all(len(scope) == rows.shape[1] - 1 for _, scope in scopes)


@given(st.integers(0, 2**32), st.integers(1, 3), st.integers(1, 3))
@settings(max_examples=300)
def test_a_stencil_agrees_with_its_list(seed, samples, slots):
    random = np.random.default_rng(seed)
    (stencil, rows), (other, other_rows) = (random_stencil(random, samples, slots) for _ in range(2))
    assert stencil.count == len(rows) and np.array_equal(np.column_stack([stencil.samples, stencil.indices]), rows)
    assert stencil.is_consecutive == (np.diff(rows[:, 1]) == 1).all() or not stencil.is_consecutive
    if have_distinct_scopes([stencil, other]):
        assert has_distinct_scopes(np.concatenate([rows, other_rows]))
    if stencil.is_translation:
        entries = np.arange(-5, 80)
        assert np.array_equal(stencil.reads(0, 0, entries), np.isin(entries, rows[rows[:, 0] == 0, 1]))
    if len(rows) and len(other_rows):
        assert are_equal(stencil, Listing(rows[:, 0], rows[:, 1:]))
        assert are_equal(stencil, other) == np.array_equal(rows[:, 1:], other_rows[:, 1:])
