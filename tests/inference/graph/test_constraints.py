"""Energies that are only hard constraints, which a backtracking search solves."""

import numpy as np
import pytest

import ebmdsl

SQUARE = """
const N = 9
output cell[N, N] : N
forbid twice for i in N, a in N, b in N where a != b: cell[i, a] == cell[i, b] or cell[a, i] == cell[b, i]
"""
QUEENS = """
const N = 12
output row[N] : N
forbid attack for a in N, b in a: row[a] == row[b] or row[a] - row[b] == a - b or row[b] - row[a] == a - b
"""


def test_a_latin_square_is_completed_and_marked_exact():
    random, model = np.random.default_rng(0), ebmdsl.compile(source=SQUARE)
    given = np.ma.array(
        np.add.outer(random.permutation(9), random.permutation(9)) % 9, mask=random.random((9, 9)) < 0.7
    )
    found = model.predict({"cell": given[None]}, clamp=True, arrays=True)
    (square,) = found["cell"]
    assert (square == given).all() and found.exact.all() and found.energy == 0
    assert (np.sort(square) == np.arange(9)).all() and (np.sort(square.T) == np.arange(9)).all()
    assert "over 4 elements" not in model.plan


def test_a_square_with_no_completion_is_impossible():
    given = np.ma.masked_all((1, 9, 9), int)
    given[0, range(9), range(9)] = [0] * 8 + [1]  # the last row has no place for a 0
    with pytest.raises(ebmdsl.ImpossibleError):
        ebmdsl.compile(source=SQUARE).predict({"cell": given}, clamp=True)


def test_queens_whose_pairs_forbid_several_values_each():
    (answer,) = ebmdsl.compile(source=QUEENS).predict([{}])
    rows = np.array(answer["row"])
    assert answer.exact and all(len(set(rows + slope * np.arange(12))) == 12 for slope in (-1, 0, 1))


def test_an_allowed_answer_is_not_taken_for_the_best_beside_a_soft_factor():
    (answer,) = ebmdsl.compile(source=QUEENS + "factor high: -row[0]").predict([{}])
    assert answer.energy == -answer["row"][0] and (answer["row"][0] == 11 or not answer.exact)
