"""Gibbs sampling runs several chains from scattered starts, and says whether they agree."""

import numpy as np
import pytest

import ebmdsl
from ebmdsl import Inference
from ebmdsl.inference.agreement import chains_agree

pytestmark = pytest.mark.filterwarnings("ignore:.*are approximate")
ISING = """
const N = 30
input field : real
domain Spin = {-1, +1}
output s[N, N] : Spin
factor pull for i in N, j in N: -field * s[i, j]
factor across for i in N, j in N: -s[i, j] * s[i, (j + 1) % N]
factor down for i in N, j in N: -s[i, j] * s[(i + 1) % N, j]
"""


def test_draws_reach_both_phases_and_say_that_the_chains_disagree():
    (draws,) = ebmdsl.compile(source=ISING).sample([{"field": 0}], 64, beta=0.6)
    assert 16 <= sum(np.mean(draw["s"]) > 0 for draw in draws) <= 48
    assert not any(draw.converged or draw.exact for draw in draws)


@pytest.mark.parametrize(("field", "beta"), [(0, 0.25), (0.5, 0.6)])
@pytest.mark.parametrize("count", [1, 10])
def test_chains_agree_where_there_is_one_phase(field, beta, count):
    (draws,) = ebmdsl.compile(source=ISING).sample([{"field": field}], count, beta)
    assert len(draws) == count and all(draw.converged and not draw.exact for draw in draws)


def test_marginals_say_for_each_sample_whether_its_chains_agree(backend):
    model = ebmdsl.compile(source=ISING, consts={"N": 3}, backend=backend, inference=Inference("gibbs", iterations=200))
    split, pulled = model.marginals([{"field": 0}, {"field": 5}], beta=2)
    assert not split.converged and 0.1 < split["s"].mean((0, 1))[1] < 0.9
    assert pulled.converged and pulled["s"][..., 1].min() > 0.99


def test_a_sample_s_draws_do_not_depend_on_its_neighbours():
    model = ebmdsl.compile(source=ISING, consts={"N": 4}, inference="gibbs")
    assert model.sample([{"field": 0}], 5, 0.3)[0] == model.sample([{"field": 0}, {"field": 1}], 5, 0.3)[0]


def test_hard_constraints_do_not_hold_all_draws_at_one_start(backend):
    source = "output y[5] : 5\nforbid same for i in 5, j in i: y[i] == y[j]"
    model = ebmdsl.compile(source=source, backend=backend, inference=Inference("gibbs", iterations=20))
    (draws,) = model.sample([{}], 12)
    assert all(sorted(draw["y"]) == list(range(5)) and not draw.converged for draw in draws)
    assert len({tuple(draw["y"]) for draw in draws}) > 6


def test_agreement_allows_for_chance_among_many_quantities_but_not_for_one_that_is_stuck():
    draws = np.random.default_rng(0).normal(size=(4, 25, 3000))
    draws[0, :, -1] += 10
    between, within = draws.mean(1).var(0, ddof=1), draws.var(1).mean(0)
    assert chains_agree(between, within, 4, np.repeat([0, 1], 1500), 2).tolist() == [True, False]
    assert not chains_agree(between, within, 1, np.repeat([0, 1], 1500), 2).any()
