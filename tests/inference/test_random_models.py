"""A few random models on every back end; `python -m tests.support.model_checks` runs many more."""

import pytest

from tests.support.model_checks import Case, NetCase, RealCase, check_model

pytestmark = pytest.mark.filterwarnings("ignore::ebmdsl.EbmWarning")


def seeds(**by_kind):
    return pytest.mark.parametrize(("kind", "seed"), [(kind, seed) for kind in by_kind for seed in by_kind[kind]])


@seeds(discrete=range(6), nets=range(2), real=range(2))
def test_a_random_model_on_the_host(kind, seed):
    check_model(kind, seed, ["c", "numpy"])


@seeds(discrete=[6, 9], nets=[3, 5, 6, 9, 11], real=[3, 4])
def test_a_random_model_in_generated_c(generated, kind, seed):
    check_model(kind, seed, ["c"])


@seeds(discrete=[10], nets=[17], real=[7])
def test_a_random_model_in_generated_cuda(generated_cuda, kind, seed):
    check_model(kind, seed, ["cuda"])


@pytest.mark.parametrize("kind", [Case, NetCase, RealCase])
def test_the_judge_notices_another_energy_and_another_gradient(kind):
    case = kind(0)
    case.slopes = {name: slopes + 1e-3 for name, slopes in case.slopes.items()}
    with pytest.raises(AssertionError, match="against"):
        case.check("numpy", "float64")
    case.made.source += f"factor extra: {100 * case.least_error}\n"
    with pytest.raises(AssertionError, match="free_energy"):
        case.check("numpy", "float64")
