"""Completing Latin squares, beside OR-Tools' CP-SAT."""

from pathlib import Path

import numpy as np
from ortools.sat.python import cp_model

import ebmdsl
from benchmarks.report import Row, require, side_by_side

SQUARES, ORDER, EMPTY = 20, 15, 0.42
WAYS = {
    "`latin_square`, 20 squares of order 15 with 42% of cells empty": Path(__file__).with_suffix(".ebm").read_text(),
    "`latin_square` as one rule over ordered pairs": f"""
const N = {ORDER}
output cell[N, N] : N
forbid twice for i in N, a in N, b in N where a != b: cell[i, a] == cell[i, b] or cell[a, i] == cell[b, i]
""",
}


def random_square(order, random):
    """The cyclic square, mixed by swapping cycles between two rows, two columns or two symbols."""
    square = (np.arange(order) + np.arange(order)[:, None]) % order
    for _ in range(3 * order**2):
        square = square.T if random.random() < 0.5 else square.argsort(1)
        rows, cycle = random.choice(order, 2, replace=False)[:, None], [random.integers(order)]
        following = square[rows[0, 0]].argsort()[square[rows[1, 0]]]
        while following[cycle[-1]] != cycle[0]:
            cycle.append(following[cycle[-1]])
        square[rows, cycle] = square[rows[::-1], cycle]
    return square


def puzzles(count, order=ORDER):
    """Squares in which -1 marks an empty cell."""
    random = np.random.default_rng(0)
    return np.array(
        [np.where(random.random((order, order)) < EMPTY, -1, random_square(order, random)) for _ in range(count)]
    )


def are_completions(squares, given):
    is_latin = all((np.sort(lines) == np.arange(given.shape[1])).all() for lines in (squares, squares.swapaxes(1, 2)))
    return is_latin and ((squares == given) | (given < 0)).all()


def by_cp_sat(given):
    problem, solver = cp_model.CpModel(), cp_model.CpSolver()
    cells = [[problem.new_int_var(0, len(row) - 1, "") if n < 0 else n for n in row] for row in given.tolist()]
    for line in [*cells, *zip(*cells, strict=True)]:
        problem.add_all_different(line)
    solver.parameters.num_workers = 1
    solver.solve(problem)
    return [[solver.value(cell) for cell in row] for row in cells]


def latin_square(data, threads):
    given = puzzles(SQUARES)

    def theirs():
        return np.array([by_cp_sat(square) for square in given])

    require(are_completions(theirs(), given), "the peer's squares are no completions")
    for work, source in WAYS.items():
        model = ebmdsl.compile(source=source, threads=threads)

        def ours(model=model):
            return model.predict({"cell": np.ma.masked_less(given, 0)}, clamp=True, arrays=True)["cell"]

        require(are_completions(ours(), given), "our squares are no completions")
        yield Row(work, "CP-SAT", *side_by_side(theirs, ours, 2), "all are valid completions")
