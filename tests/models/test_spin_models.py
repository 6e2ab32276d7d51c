"""The bundled Ising model, against the exact solution of Onsager and Yang."""

import numpy as np
import pytest

import ebmdsl
from tests.support.paths import MODELS


@pytest.mark.parametrize(("beta", "energy", "magnetisation"), [(0.3, -0.7045, 0), (0.6, -1.9091, 0.9736)])
def test_the_ising_model_has_the_known_energy_and_magnetisation(beta, energy, magnetisation):
    (draws,) = ebmdsl.compile(MODELS / "ising.ebm", consts={"L": 32}).sample([{}], 200, beta)
    # Medians, since a cold chain may be left with a stripe that winds round the torus.
    assert np.median([draw.energy for draw in draws]) / 32**2 == pytest.approx(energy, abs=0.02)
    assert np.median([abs(np.mean(draw["s"])) for draw in draws]) == pytest.approx(
        magnetisation, abs=0.01 if magnetisation else 0.1
    )
