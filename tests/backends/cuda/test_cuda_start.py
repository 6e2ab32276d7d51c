"""Each way in which CUDA fails to start has its own message and remedy."""

import sys

import pytest

from ebmdsl.backends.cuda.start import start_cupy
from ebmdsl.errors import BackendError
from tests.support.commands import run_python
from tests.support.paths import ROOT

START = """
from ebmdsl.errors import BackendError
from ebmdsl.backends.cuda.device import the_device

def start():
    try:
        print("started", the_device().processors, flush=True)
    except BackendError as error:
        print(error, flush=True)
"""
FORK_BEFORE_AND_AFTER = """
import os
from tests.support import emulator

def in_child():
    if not os.fork():
        start()
        os._exit(0)
    os.wait()

with emulator.installed():
    in_child(), start(), in_child(), start()
"""


def raising(error):
    def fail(*arguments):
        raise error

    return fail


def refusal():
    with pytest.raises(BackendError) as caught:
        start_cupy()
    return str(caught.value)


@pytest.fixture
def runtime(emulator):
    return emulator.cupy.cuda.runtime


def test_a_sound_device_starts(cuda):
    assert start_cupy() is cuda.cupy and cuda.processors > 0 and cuda.free_bytes > 0


def test_no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert "not installed" in refusal() and 'pip install ".[cuda12]"' in refusal() and ".[cuda13]" in refusal()


def test_cupy_that_fails_to_load(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text(r"raise ImportError('====\nFailed to import CuPy.\n  no libcudart\n====\n')")
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert "fails to load (no libcudart); uninstall it" in refusal()


def test_old_cupy(emulator, monkeypatch):
    monkeypatch.setattr(emulator.cupy, "__version__", "13.6.0")
    assert "CuPy 14 or later, not 13.6.0" in refusal()


def test_missing_parts_of_cuda(emulator, runtime, monkeypatch):
    monkeypatch.setattr(runtime, "driverGetVersion", lambda: 13000)
    monkeypatch.setattr(emulator.cupy, "ones", raising(RuntimeError("Failed to find CUDA headers")))
    assert "cannot use CUDA's headers" in refusal() and ".[cuda12]" in refusal()
    monkeypatch.delattr(emulator.cupy.cuda, "cublas")
    assert "cannot use cuBLAS" in refusal()
    monkeypatch.setattr(emulator.cupy.cuda.nvrtc, "getVersion", raising(ImportError("No such file: libnvrtc.so")))
    monkeypatch.setattr(runtime, "runtimeGetVersion", lambda: 13000)
    assert "cannot use NVRTC (No such file: libnvrtc.so)" in refusal() and ".[cuda13]" in refusal()


@pytest.mark.parametrize(
    ("driver", "needed", "message"),
    [
        (0, 12090, "no NVIDIA driver; install one"),
        (11080, 12090, "driver is for CUDA 11.8, but CuPy was built for CUDA 12.9; update the driver$"),
        (12040, 13000, r"12.4, but .* 13.0; update the driver, or uninstall cupy-cuda13x .*\[cuda12\]"),
        (12000, 12090, "12.0, but .* 12.9; update the driver$"),
    ],
)
def test_a_missing_driver_is_told_from_an_old_one(runtime, monkeypatch, driver, needed, message):
    monkeypatch.setattr(runtime, "driverGetVersion", lambda: driver)
    monkeypatch.setattr(runtime, "runtimeGetVersion", lambda: needed)
    monkeypatch.setattr(runtime, "getDeviceCount", raising(runtime.CUDARuntimeError(35)))
    with pytest.raises(BackendError, match=message):
        start_cupy()


def test_a_driver_of_the_same_major_version_will_do(emulator, runtime, monkeypatch):
    monkeypatch.setattr(runtime, "driverGetVersion", lambda: 12020)
    assert start_cupy() is emulator.cupy


@pytest.mark.parametrize(
    ("status", "message"),
    [(2, "too little free memory"), (3, "spawn"), (34, "no NVIDIA driver"), (46, "46"), (100, "shows no GPU; see")],
)
def test_errors_of_the_runtime(runtime, monkeypatch, status, message):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(runtime, "getDeviceCount", raising(runtime.CUDARuntimeError(status)))
    assert message in refusal()


def test_hidden_devices(runtime, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    monkeypatch.setattr(runtime, "getDeviceCount", lambda: 0)
    assert "no GPU with CUDA_VISIBLE_DEVICES='7'" in refusal()


def test_an_old_gpu(emulator, monkeypatch):
    monkeypatch.setattr(emulator.cupy.cuda.Device, "compute_capability", "52")
    assert "sm_52, and the CUDA back end needs sm_60" in refusal()
    monkeypatch.setattr(emulator.cupy.cuda.Device, "compute_capability", "70")
    monkeypatch.setattr(emulator.cupy.cuda.nvrtc, "getSupportedArchs", lambda: (75, 80, 90))
    assert "sm_70, too old for this CUDA" in refusal()


def test_too_little_memory(emulator):
    emulator.settings.capacity = 100
    assert "too little free memory" in refusal()


def test_a_fork_is_refused_only_after_cuda_started(tmp_path):
    lines = run_python("-c", START + FORK_BEFORE_AND_AFTER, cwd=tmp_path, PYTHONPATH=str(ROOT)).stdout.splitlines()
    assert [line.startswith("started") for line in lines] == [True, True, False, True]
    assert "forked after CUDA started" in lines[2] and "spawn" in lines[2]


def test_the_real_cupy_with_no_gpu(tmp_path):
    said = run_python("-c", START + "start()", cwd=tmp_path, CUDA_VISIBLE_DEVICES="").stdout
    assert "found no NVIDIA driver" in said or "no GPU with CUDA_VISIBLE_DEVICES=''" in said
