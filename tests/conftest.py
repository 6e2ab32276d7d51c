import contextlib
import gc
import importlib
import os

import pytest
from hypothesis import HealthCheck, settings

from ebmdsl.backends.arrays import forget_copies
from ebmdsl.backends.cuda.device import the_device
from ebmdsl.compiler import driver
from ebmdsl.errors import BackendError

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
driver.VERIFY = True


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the CUDA tests on a GPU, not on the emulator")
    parser.addoption("--platforms", action="store_true", help="run only the tests that need clang, qemu or node")


def pytest_configure(config):
    config.addinivalue_line("markers", "platforms: needs clang, qemu or node, and runs only with --platforms")
    config.addinivalue_line("markers", "cuda: runs CUDA kernels; given to every test that takes the fixture `cuda`")
    if config.getoption("--gpu"):
        try:
            the_device()
        except BackendError as error:
            raise pytest.UsageError(f"--gpu needs a GPU: {error}") from None


def pytest_collection_finish():
    """Collecting has imported PyTorch and the like, whose objects every pass of the garbage collector would visit."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="module")
def _frozen_heap():
    """The same for what earlier modules left, since some code collects garbage whenever memory is full."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "cuda" in item.fixturenames:
            item.add_marker("cuda")
    others = {item for item in items if bool(item.get_closest_marker("platforms")) != config.getoption("--platforms")}
    config.hook.pytest_deselected(items=list(others))
    items[:] = [item for item in items if item not in others]
    if config.getoption("--gpu"):
        config.hook.pytest_deselected(items=[item for item in items if "emulator" in item.fixturenames])
        items[:] = [item for item in items if "emulator" not in item.fixturenames]


@pytest.fixture
def cuda(request, monkeypatch):
    """The device: emulated, or real under --gpu.

    On the emulator each model's generated kernels are a build by g++, so they run only with `generated_cuda`.
    """
    with contextlib.ExitStack() as stack:
        if not request.config.getoption("--gpu"):
            monkeypatch.setenv("EBMDSL_GENERATE", os.environ.get("EBMDSL_GENERATE", "never"))
            stack.enter_context(
                importlib.import_module("tests.support.emulator").installed()
            )  # only Linux can import it
        the_device.cache_clear()
        yield the_device()
        the_device.cache_clear()
        forget_copies()


@pytest.fixture
def generated(monkeypatch):
    """Models run generated code from their first call."""
    monkeypatch.setenv("EBMDSL_GENERATE", "always")


@pytest.fixture
def generated_cuda(cuda, monkeypatch):
    """The device, on which models run their generated kernels, as they do for users."""
    monkeypatch.delenv("EBMDSL_GENERATE", raising=False)
    return cuda


@pytest.fixture
def emulator(cuda):
    """The package tests/support/emulator, for tests that make no sense on a GPU."""
    return importlib.import_module("tests.support.emulator")


@pytest.fixture(params=["c", "numpy", pytest.param("cuda", marks=pytest.mark.cuda)])
def any_backend(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return request.param


@pytest.fixture(params=["c", "numpy"])
def backend(request):
    return request.param


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return request.param
