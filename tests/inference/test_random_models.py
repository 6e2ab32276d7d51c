"""A few random models on every back end; `python -m tests.support.model_checks` runs many more."""

import pytest

from tests.support.model_checks import Case, check_model

pytestmark = pytest.mark.filterwarnings("ignore::ebmdsl.EbmWarning")


@pytest.mark.parametrize("seed", range(10))
def test_a_random_model_on_the_host(seed):
    check_model(seed, ["c", "numpy"])


@pytest.mark.parametrize("seed", [10, 12, 13])
def test_a_random_model_on_a_device(cuda, seed):
    check_model(seed, ["cuda"])


def test_the_judge_notices_another_energy_and_another_gradient():
    case = Case(0)
    case.slopes = {name: slopes + 1e-3 for name, slopes in case.slopes.items()}
    with pytest.raises(AssertionError, match="against"):
        case.check("numpy", "float64")
    case.made.source += "factor extra: 1e-6\n"
    with pytest.raises(AssertionError, match="free_energy"):
        case.check("numpy", "float64")
